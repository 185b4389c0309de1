"""Calls with a dropped or doubled tag, prose that looks like a call, and arbitrary text, for every parser."""

import functools
import itertools
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway import test_parsers
from tests.gateway.families import BAR, FAMILIES, TOOLS
from uni_agent.tools.editor import Editor
from uni_agent.tools.toolbox import schema_of

ONE, TWO = ("run", {"cmd": "ls -l", "n": 2}), ("run", {"cmd": "pwd"})
QWEN, HERMES = FAMILIES["qwen3_coder"].calls(ONE), FAMILIES["hermes"].calls(ONE)
NAMES_SOMETHING = re.compile(r"<arg_key>|=|<cmd>|<n>")  # without these tags, a call's meaning is not clear
read = functools.partial(test_parsers.read, tools=TOOLS)
families = pytest.mark.parametrize("parser", [each for each in FAMILIES if each != "poolside_v1"])
with_prose = pytest.mark.parametrize("parser", [each for each in FAMILIES if each != "openai"])
TAGGED, UNTAGGED = ["qwen3_coder", "glm45", "glm47", "minimax_m2", "deepseek_v41"], ["llama3_json", "llama4_pythonic"]


def calls_in(found):
    return [each for each in found if each[0] not in ("text", "reasoning", "unreadable")]


@families
@pytest.mark.parametrize("times", [0, 2], ids=["dropped", "doubled"])
def test_any_one_tag_may_be_dropped_or_doubled(parser, times):
    family = FAMILIES[parser]
    calls = [ONE, TWO][: 1 + family.several]
    written = family.calls(*calls)
    for tag in re.finditer(family.tag, written):
        before, after = written[: tag.start()], written[tag.end() :]
        sloppy = before + tag[0] * times + (after.removeprefix("\n") if before.endswith("\n") and not times else after)
        found = read(sloppy, parser=parser)
        if times or not NAMES_SOMETHING.search(tag[0]):
            assert found == calls, sloppy
        else:
            assert all(call in calls for call in calls_in(found)), sloppy
            assert found == calls or found[-1][0] == "unreadable", sloppy


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_coder", QWEN.replace("</parameter>", "</parameter/>")),
        ("qwen3_coder", QWEN.replace("</parameter>\n", "")),
        ("qwen3_coder", QWEN.replace("</parameter>\n", "").replace("</function>\n", "")),
        ("qwen3_coder", QWEN.replace("\n", "").replace("</parameter>", "", 1)),
        ("qwen3_coder", QWEN.replace("<tool_call>\n", "").replace("\n</tool_call>", "")),
        ("qwen3_coder", "<tool_call>\n" + QWEN + "\n</tool_call>"),
        ("qwen3_coder", QWEN.replace("</parameter>", "</cmd>", 1)),
        ("qwen3_coder", QWEN.replace("</parameter>", "</parameter", 1)),
        ("qwen3_coder", QWEN.replace("</parameter>", "</parameter=cmd>", 1)),
        ("qwen3_coder", QWEN.replace("\n</parameter>\n", "", 1)),
        *(
            ("qwen3_coder", QWEN.replace("<parameter=n>", left))
            for left in ("n>", "=n>", "<n>", "parameter=n>", "<parameter=n", "<parameter n>", '<parameter name="n">')
        ),
        ("qwen3_coder", QWEN.replace("<parameter=n>\n2\n</parameter>", "<n>\n2\n</n>")),
        ("minimax_m2", FAMILIES["minimax_m2"].calls(ONE).replace('<parameter name="n">', "<parameter=n>")),
        (
            "deepseek_v4",
            FAMILIES["deepseek_v4"].calls(ONE).replace(f'{BAR}DSML{BAR}parameter name="n"', 'parameter name="n"'),
        ),
        ("glm47", FAMILIES["glm47"].calls(ONE).replace("<arg_key>n</arg_key>", "n")),
        ("glm47", re.sub(r"</?arg_\w+>", r"\g<0>\n\g<0>", FAMILIES["glm47"].calls(ONE))),
        ("hermes", HERMES.replace('"arguments"', '"parameters"')),
        ("hermes", HERMES.replace('"arguments"', '"why": "to look", "arguments"')),
        ("llama3_json", "<|python_tag|>" + FAMILIES["llama3_json"].calls(ONE)),
        ("llama3_json", '{\n  "type": "function",\n  "name": "run",\n  "parameters": {"cmd": "ls -l", "n": 2}\n}'),
        ("mistral", '[TOOL_CALLS] [{"name": "run", "arguments": {"cmd": "ls -l", "n": 2}}]'),
        ("mistral", '[TOOL_CALLS]run[CALL_ID]abcdefghi[ARGS]{"cmd": "ls -l", "n": 2}'),
        ("openai", ' to=functions.run<|channel|>commentary json<|message|>{"cmd": "ls -l", "n": 2}'),
        ("openai", '<|channel|>analysis to=functions.run code<|message|>{"cmd": "ls -l", "n": 2}<|end|>'),
    ],
)
def test_other_forms_whose_meaning_is_clear(parser, text):
    assert read(text, parser=parser) == [ONE]


@pytest.mark.parametrize("parser", ["qwen3_coder", "glm47", "minimax_m2", "deepseek_v41", "hermes", "gemma4", "olmo3"])
def test_a_value_may_hold_tags_fences_and_whole_calls(parser):
    family = FAMILIES[parser]
    example = family.calls(TWO).replace('<|"|>', "")  # nothing can quote Gemma's quotation mark
    tags = [f"grep '{tag}' file" for tag in re.findall(family.tag, example)]
    for value in [*tags, "```sh\nls\n```", "```", f"cat <<END\n{example}\n{example}\nEND"]:
        call = ("run", {"cmd": value, "n": 2})
        assert read(f"So.\n{family.calls(call, TWO)}", parser=parser) == [("text", "So."), call, TWO]


@pytest.mark.parametrize(
    ("parser", "prose"),
    [
        ("qwen3_coder", "Calls go between <tool_call> and </tool_call>, with <function=run> inside."),
        ("qwen3_coder", "Calls go between <tool_call> and </tool_call>"),
        ("qwen3_coder", "Write <tool_call><function=NAME>...</function></tool_call> to call."),
        ("qwen3_coder", "<tool_call> opens a call.\n<function=run> names the tool."),
        ("qwen3_coder", "Write `<tool_call><function=run></function></tool_call>` to call."),
        ("qwen3_coder", QWEN.replace("<tool_call>\n", "").replace("=run", "=other")),
        ("hermes", 'I would send {"name": "run", "arguments": {"cmd": "ls"}} for that.'),
        ("hermes", '{"name": "run", "arguments": {"cmd": "ls"}}'),
        ("glm47", "Calls go between <tool_call> and </tool_call>."),
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3_json", 'I would send {"name": "run", "parameters": {"cmd": "ls"}} for that.'),
        ("mistral", "Calls follow [TOOL_CALLS] in my format."),
        ("olmo3", 'It ends in:\nrun(cmd="ls")'),
        ("llama4_pythonic", "The list [run(x) for x in jobs] is built first."),
        ("deepseek_v4", f"Calls follow <{BAR}DSML{BAR}tool_calls> in my format."),
    ],
)
def test_prose_stays_prose(parser, prose):
    assert read(prose, parser=parser) == [("text", prose)]


@with_prose
def test_a_call_in_a_code_fence_is_text_but_a_fence_that_is_never_closed_hides_none(parser):
    call = FAMILIES[parser].calls(ONE).strip()
    shown = f"Like this:\n````xml\n{call}\n````"
    assert read(shown, parser=parser) == [("text", shown)]
    assert read(f"{shown}\n{call}", parser=parser) == [("text", shown), ONE]
    assert read(f"```sh\nls\n{call}", parser=parser) == [("text", "```sh\nls"), ONE]


@with_prose
def test_a_fence_that_the_model_left_open_is_not_closed_by_a_later_one(parser):
    family, fenced = FAMILIES[parser], ("run", {"cmd": "cat <<END\n```\nEND"})
    call = family.calls(ONE).strip()
    for before in ("```sh\nls\n", "```sh\nls```\n", "~~~\nls\n", "```\nls\n```sh\npwd\n```\n"):
        assert calls_in(read(f"{before}{call}\n{family.calls(fenced)}", parser=parser)) == [ONE, fenced]
        later = read(f"{before}{call}\nThen:\n```sh\npwd\n```", parser=parser)
        assert calls_in(later) == [ONE] or (parser in UNTAGGED and later[-1] == ("unreadable", 1))


def test_a_call_that_a_fence_may_hide_is_never_taken_for_a_final_answer():
    broken = QWEN.replace("<parameter=cmd>", "```")
    for text in (f"```sh\nls\n{QWEN}\nThen:\n```\npwd\n```", f"```sh\nls\n{broken}"):
        assert read(text) == [("text", text), ("unreadable", 1)]


@with_prose
def test_a_whole_call_that_is_quoted_is_text(parser):
    one, two = (FAMILIES[parser].calls(*calls).strip() for calls in ([ONE], [ONE, TWO]))
    quoted = [f"Write `{one}` for it.", f"`{two}`", f"``\n{one}\n``", f"So: ```xml\n{one}\n```", f"```\n{one}```"]
    quoted += [
        f'I could send "{one}".',
        f"I could send {two}, but will not.",
        f"So, e.g. {one} lists.",
        f"> {one}\nSo.",
    ]
    for text in quoted:
        assert read(text, parser=parser) == [("text", text)]
        assert read(f"{text}\n{one}", parser=parser) == [("text", text), ONE]


@pytest.mark.parametrize(
    ("before", "after"),
    [("I will run ", ""), ("I look. ", " and wait"), ("Run: ", " Done."), ("Fix `a\n", "\nand `b`"), ("Fix `a ", "")],
)
def test_a_call_beside_prose_is_still_a_call(before, after):
    assert calls_in(read(before + QWEN + after)) == [ONE]


@families
def test_a_call_that_stops_in_a_value_is_unreadable_unless_it_was_cut_off(parser):
    half = FAMILIES[parser].calls(ONE).partition(" -l")[0]
    found = read(half, parser=parser)
    assert [kind for kind, _ in found] == ["text", "unreadable"] and found[1][1] == 1
    assert read(half, parser=parser, cut=True) == []


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_coder", "Let me look.\n<tool_call>"),
        ("qwen3_coder", HERMES),
        ("glm47", "Let me look.<tool_call>other</tool_call>"),
        ("llama3_json", FAMILIES["llama3_json"].calls(ONE) + "\nThat would list them."),
    ],
)
def test_what_may_be_meant_as_a_call_is_never_taken_for_a_final_answer(parser, text):
    assert read(text, parser=parser) == [("text", text), ("unreadable", 1)]


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_coder", QWEN.replace("<parameter=n>", "</tool_call>\n<parameter=n>")),
        ("qwen3_coder", QWEN.replace("<parameter=n>", "</function>\n<parameter=n>").removesuffix("</tool_call>")),
        ("qwen3_coder", QWEN.replace("<parameter=n>", "<parameter>")),
        ("qwen3_coder", QWEN.replace("<parameter=n>\n2\n</parameter>", "2")),
        ("qwen3_coder", QWEN.replace("<parameter=n>", "And then:\n<parameter=n>")),
        ("qwen3_coder", QWEN.replace("<parameter=n>", "").replace("\n", "")),
        ("qwen3_coder", QWEN.removeprefix("<tool_call>\n<function=run>\n")),
        ("glm47", FAMILIES["glm47"].calls(ONE).replace("<arg_key>n</arg_key>", "")),
        ("glm47", FAMILIES["glm47"].calls(ONE).replace("<arg_key>n</arg_key><arg_value>", "")),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"cmd": "ls"}, "n": 2}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "args": {"cmd": "ls"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "run", "arguments": {"cmd": "ls", "cmd": "pwd"}}</tool_call>'),
        ("llama3_json", '{"name": "run", "cmd": "ls"}'),
        ("mistral", '[TOOL_CALLS]run[ARGS]{"cmd": "ls"}, "n": 2}'),
        ("gemma4", "<|tool_call>call:run{n:1,n:2}<tool_call|>"),
        ("olmo3", '<function_calls>run(cmd="ls", cmd="pwd")</function_calls>'),
    ],
)
def test_a_call_never_runs_without_an_argument_that_the_model_wrote(parser, text):
    assert read(text, parser=parser) == [("text", text), ("unreadable", 1)]


@pytest.mark.parametrize("parser", TAGGED)
def test_the_editors_text_is_not_taken_for_the_rest_of_the_value_before_it(parser):
    def written(**more):
        return FAMILIES[parser].calls(("str_replace_editor", {"command": "str_replace", "path": "/a", **more}))

    tools = [schema_of(Editor)]
    for key in ("path", "old_str", "new_str"):
        opener = rf"<[^<>]*{key}[^<>]*>|<arg_key>{key}</arg_key>"
        text = re.sub(opener, "", written(old_str="x = 1", new_str="x = 2"))
        assert read(text, parser=parser, tools=tools) == [("text", text), ("unreadable", 1)]
    for kept in ("<parameter>\n</parameter>\n<b>", "a\n  </parameter>\n  <parameter>\nb", "'</parameter></arg_value>'"):
        assert read(written(file_text=kept), parser=parser, tools=tools)[0][1]["file_text"] == kept


@pytest.mark.parametrize("parser", [*TAGGED, "minimax_m3"])
def test_a_reply_that_ends_after_a_value_is_a_call_only_if_it_is_not_cut_off_and_has_what_is_required(parser):
    def until_its_value_ends(**arguments):
        return re.match(r"(?s).*(parameter|arg_value|/cmd|/n)>", FAMILIES[parser].calls(("run", arguments)))[0]

    assert read(until_its_value_ends(cmd="pwd"), parser=parser) == [TWO]
    assert read(until_its_value_ends(cmd="pwd"), parser=parser, cut=True) == []
    assert read(half := until_its_value_ends(n=2), parser=parser) == [("text", half), ("unreadable", 1)]
    assert calls_in(read(FAMILIES[parser].calls(("run", {"n": 2})), parser=parser)) == [("run", {"n": 2})]


def test_a_reply_that_stops_in_a_value_is_not_ended_by_a_tag_in_that_value():
    half = QWEN.partition("ls -l")[0] + "grep '</tool_call>' fi"
    assert read(half) == [("text", half), ("unreadable", 1)]


def test_a_value_with_no_closing_tag_keeps_its_own_last_element():
    call = ("run", {"cmd": "<parameters>\n</parameters>"})
    assert read(FAMILIES["qwen3_coder"].calls(call).replace("</parameter>\n", "")) == [call]


def test_a_tag_of_kimi_k3_that_lacks_one_of_its_tokens_is_in_no_value():
    family = FAMILIES["kimi_k3"]
    written = family.calls(ONE)
    for token in re.finditer(r"<\|\w+\|>", written):
        text = family.wrapping[1] + written[: token.start()] + written[token.end() :] + family.wrapping[2]
        found = read(text, parser="kimi_k3")
        assert calls_in(found) == [ONE] or (not calls_in(found) and found[-1][0] == "unreadable"), text


def test_a_stop_text_counts_outside_a_call_and_not_inside():
    assert read(f"{QWEN} then ls more", stop=["ls"]) == [ONE, ("text", " then ")]


def pieces_of(parser):
    family = FAMILIES[parser]
    whole = family.calls(ONE)
    parts = [part for part in re.split(f"({family.tag}|<[^<>]+>)", whole) if part]
    return [
        whole,
        *parts,
        *family.think,
        family.answer,
        *family.wrapping,
        "\n",
        " ",
        "<",
        "END",
        "{",
        "[",
        "(",
        '"',
        "`",
        "```",
        "run",
    ]


@families
def test_no_text_crashes_a_parser_and_chunk_boundaries_change_nothing(parser):
    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(st.sampled_from(pieces_of(parser)) | st.text(max_size=3), max_size=14).map("".join),
        st.lists(st.integers(0, 300), max_size=6),
        st.fixed_dictionaries({"thinking": st.booleans(), "cut": st.booleans()}),
        st.sampled_from([(), ("END", "\n\n")]),
    )
    def check(text, cuts, options, stop):
        options |= {"parser": parser, "stop": stop}
        chunks = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
        assert read(*chunks, **options) == read(text, **options) == read(*text, **options)

    check()


def seconds(parser, text):
    began = time.process_time()
    read(*(text[at : at + 256] for at in range(0, len(text), 256)), parser=parser)
    return time.process_time() - began


@pytest.mark.slow
@families
def test_the_time_is_linear_in_a_reply_that_repeats_itself(parser):
    """In processor time. If it were quadratic, ten times the text would take a hundred times as long."""
    whole = FAMILIES[parser].calls(ONE)
    ends = sorted({0, whole.index("ls -l"), *(tag.end() for tag in re.finditer(FAMILIES[parser].tag, whole))})
    cases = [("", whole[:end] + "\n") for end in ends] + [("", whole + "\n")]
    cases += [(whole[:a], whole[a:b]) for a, b in itertools.pairwise(ends)]
    cases += [(start, each) for start in ("", whole.partition("ls -l")[0]) for each in (" ", "\n", "[", "`", "a")]
    if parser == "qwen3_coder":  # prose is read in one way for all
        cases += [(f"`a {whole}", each) for each in ("```a\n", "``` ", "~~~ ", f"a {whole} a", f"`{whole}`", whole)]
    for start, repeated in cases:
        short, long = (start + repeated * (size // len(repeated)) for size in (10_000, 100_000))
        assert any(seconds(parser, long) < 30 * seconds(parser, short) + 0.01 for _ in range(3)), (start, repeated)
