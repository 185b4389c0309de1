import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.families import FAMILIES, M3
from tests.gateway.rig import LS, TOOLS, template
from tests.support import qwen
from uni_agent.errors import BadInput
from uni_agent.gateway.parsers import Call, load_parser
from uni_agent.gateway.vocabulary import Decoder

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
LISTED = ("bash", {"command": "cd /testbed && ls"})


def read(*chunks, parser="qwen3_coder", tools=TOOLS, thinking=False, cut=False, stop=()):
    """The texts and the calls of a reply, and last how many calls were unreadable, if any were."""
    reader = load_parser(parser).reader(tools, thinking, stop)
    events = [event for chunk in chunks for event in reader.feed(chunk)] + reader.finish(cut)
    out = []
    for kind, group in itertools.groupby(events, lambda event: getattr(event, "kind", None)):
        run = list(group)
        out += [(kind, "".join(e.text for e in run))] if kind else [(e.name, e.arguments) for e in run]
    return out + [("unreadable", reader.unreadable)] * bool(reader.unreadable)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "    if x:\n", "    if x:\n"),
        ({"type": "string"}, "\n\na\n\n", "\n\na\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "None", "None"),
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "a</parameter>b</tool_call>c", "a</parameter>b</tool_call>c"),
        ({"type": "integer"}, "123", 123),
        ({"type": "integer"}, "None", None),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "number"}, "0.5", 0.5),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "[1, 'a', None]", [1, "a", None]),
        ({"type": "array"}, "[" * 999, "[" * 999),
        ({"type": "object"}, '{"a": true}', {"a": True}),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, "[1, 2]", [1, 2]),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"$ref": "#/$defs/n"}, "2", 2),
        (None, "123", "123"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_parameter_is_converted_by_its_schema(schema, text, value):
    parameters = {"properties": {"p": schema}, "$defs": {"n": {"enum": [1, 2]}}}
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    assert repr(read(qwen.call_text("qwen3_coder", "f", p=text), tools=tools)) == repr([("f", {"p": value})])


@pytest.mark.parametrize(
    ("parser", "bad"),
    [
        ("qwen3_xml", LS.replace("<parameter=command>", "")),
        ("qwen3_xml", LS.replace("<function=bash>", "")),
        ("qwen3_xml", LS.replace("</function>", "<parameter=command>\nrm\n</parameter>\n</function>")),
        ("qwen3_xml", "<tool_call>\nbash ls\n</tool_call>"),
        ("hermes", '<tool_call>\n{"name": "bash", "arguments": {"command": }\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "bash", "arguments": [1]}</tool_call>'),
    ],
)
def test_a_malformed_call_stays_text_and_spares_the_next(parser, bad):
    good = qwen.call_text("qwen3" if parser == "hermes" else "qwen3_coder", LISTED[0], **LISTED[1])
    assert read(f"So:\n{bad}\n{good}", parser=parser) == [("text", f"So:\n{bad}"), LISTED, ("unreadable", 1)]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"type": "array", "items": {"$ref": "#/$defs/n"}}}, [[1, 2], [], [2]]),
        ({"anyOf": [{"type": "array", "items": {"properties": {"a": {"type": "boolean"}}}}]}, [{"a": True, "b": "1"}]),
        ({"type": "object", "additionalProperties": {"type": "number"}}, {"item": 0.5}),
        ({"type": "array"}, ["a"]),
        ({"type": "object"}, {}),
        ({"type": "string"}, "<item>\n</item></invoke></tool_call>\n"),
        (None, {"a": ["1", " "]}),
    ],
)
def test_minimax_m3s_elements_nest_and_are_converted_by_their_schemas(schema, value):
    parameters = {"properties": {"item": schema}, "$defs": {"n": {"enum": [1, 2]}}}
    text, tools = (
        FAMILIES["minimax_m3"].calls(("f", {"item": value})),
        [{"function": {"name": "f", "parameters": parameters}}],
    )
    assert repr(read(text, parser="minimax_m3", tools=tools)) == repr([("f", {"item": value})])


def test_elements_that_nest_too_deeply_are_unreadable():
    text = FAMILIES["minimax_m3"].calls(("bash", {"a": f"{M3}<b>" * 2000 + f"{M3}</b>" * 2000}))
    assert read(text, parser="minimax_m3") == [("text", text), ("unreadable", 1)]


def test_a_reply_may_begin_by_closing_reasoning_that_it_never_opened():
    assert read(*"</mm:think>\nDone.", parser="minimax_m3") == [("text", "Done.")]


def test_half_a_call_is_dropped_only_at_a_cut_off():
    assert read(f"A\n{LS}\n{LS[:-5]}", cut=True) == [("text", "A"), LISTED]
    assert read(half := LS[: LS.index(" && ls")]) == [("text", half), ("unreadable", 1)]


def test_a_call_in_reasoning_counts_only_if_nothing_else_is_said():
    thought = ("reasoning", f"Try {LS}")
    assert read(f"<think>\nTry {LS}\n</think>\n\n") == [thought, LISTED]
    assert read(f"Try {LS}", thinking=True) == [thought, LISTED]
    assert read(f"Try {LS}</think>No need.", thinking=True) == [thought, ("text", "No need.")]
    assert read(f"Try {LS}</think>{LS}", thinking=True) == [thought, LISTED]


class Brackets:
    start, end = "[[", "]]"

    def parse(self, body, schemas):
        return [Call("bash", {"command": body})]


def test_users_can_add_a_parser():
    assert read("Run [", "[ls]", "]", parser=f"{__name__}:Brackets") == [("text", "Run"), ("bash", {"command": "ls"})]
    with pytest.raises(BadInput, match=r"--tool-parser.*hermes"):
        load_parser("hermez")


@quick
@given(st.text("ab \n<>t/", max_size=20))
def test_plain_text_is_untouched(text):
    assert "".join(said for _, said in read(*text)) == text


def test_decoding_in_steps_equals_decoding_whole():
    vocabulary = template("qwen3_coder").template.vocabulary
    runs = [vocabulary.encode(text) for text in ("🧬", "\ufffd" * 150, " word", "𠜎")] + [[172] * 40]

    @quick
    @given(st.lists(st.sampled_from(runs) | st.lists(st.integers(0, 300), max_size=4), max_size=6), st.integers(1, 5))
    def check(parts, step):
        ids, decoder = [token for part in parts for token in part], Decoder(vocabulary)
        text = "".join(decoder.feed(ids[at : at + step]) for at in range(0, len(ids), step)) + decoder.flush()
        assert text == vocabulary.decode(ids)

    check()
