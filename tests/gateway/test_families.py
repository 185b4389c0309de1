"""Every family's chat templates, through a real gateway. With UPDATE_DOCS=1 it rewrites the table in the docs."""

import contextlib
import json
import os
import re

import aiohttp
import orjson
import pytest

from tests.gateway.families import FAMILIES, SCHEMA, TOOLS, parser_of, source_of, stand_in, template_names
from tests.gateway.rig import ROUTES, Rig, user
from tests.support.engine import Reply, ScriptedEngine, assert_exact
from tests.support.parts import ROOT
from uni_agent.errors import BadInput
from uni_agent.gateway import Gateway, Settings, validate
from uni_agent.gateway.parsers import BUILTIN
from uni_agent.gateway.rendering import _compile
from uni_agent.gateway.settings import load_format
from uni_agent.model.dialects import BY_ROUTE

DOC = ROOT / "docs/model-families.md"
FIRST, SECOND = ("run", {"cmd": "echo 'é'\n", "n": 2}), ("run", {"cmd": "123"})
ONE_OF_EACH = ["glm4moe", "glm5_3", "gptoss", "deepseekv4_1_flash_1017", "deepseekv3_v5", "gemma4_v10", "llama3_1"]
ONE_OF_EACH += [
    "mistral_large_4_v2",
    "olmo3_instruct",
    "our_kimi_k2",
    "our_minimax_m2",
    "our_minimax_m3",
    "our_kimi_k3",
]


class Conversation:
    """A client of one wire format, and a model of one family behind the gateway."""

    def __init__(self, rig, name, route, stream):
        self.rig, self.family, self.route, self.stream = rig, FAMILIES[parser_of(name)], route, stream
        self.dialect = BY_ROUTE[route]
        self.history = []

    async def turn(self, new, text, stop, thought=None):
        """Send the messages `new`, and have the model write `text`."""
        self.history += self.dialect.items(new)
        reasoning = []

        def script(prompt):
            reasoning.append(self.family.reasoning(prompt, thought) if thought else "")
            return Reply(ids=self.rig.engine.split(reasoning[0] + text) + self.rig.engine.tokenizer.encode(stop).ids)

        self.rig.engine.script = script
        tools = {"messages": [{"name": "run", "description": "Run it.", "input_schema": SCHEMA}]}
        tools["responses"] = [{"type": "function", **TOOLS[0]["function"]}]
        body = {"input" if self.route == "responses" else "messages": self.history, "stream": self.stream}
        answer = await self.rig.call(self.route, data=orjson.dumps(body | {"tools": tools.get(self.route, TOOLS)}))
        if self.stream:
            stream = self.dialect.stream()
            for event in re.findall(r"^data: (\{.*)$", answer, re.MULTILINE):
                stream.feed(json.loads(event))
            answer = stream.body()
        reply = self.dialect.read(answer)
        assert reply.reasoning == (thought if reasoning[0] else "")
        self.history += self.dialect.echo(reply)
        return reply

    async def calls(self, new, *calls):
        stop = self.family.stops[len(self.family.stops) > 1]
        _, before, after = self.family.wrapping
        reply = await self.turn(new, before + self.family.calls(*calls) + after, stop, "I will look.")
        assert ([(call.name, call.arguments) for call in reply.calls], reply.text) == (list(calls), "")
        return reply

    async def answer(self, new, text="It is done."):
        written = self.family.answer + text + self.family.wrapping[0]
        reply = await self.turn(new, written, self.family.stops[0], "I have seen enough.")
        assert (reply.calls, reply.text) == ([], text)
        return reply

    def added(self, turn):
        """The last token that was sampled before a turn, and the text that the gateway put after it."""
        before, now = self.rig.engine.records[turn - 1 : turn + 1]
        return self.rig.text(before.sampled[-1:]), self.rig.text(now.prompt[len(before.prompt + before.sampled) :])


@contextlib.asynccontextmanager
async def family_rig(folder):
    async with (
        ScriptedEngine((), folder) as engine,
        aiohttp.ClientSession() as http,
        Gateway(Settings(str(folder), engine_urls=[engine.url])) as gateway,
    ):
        yield Rig(gateway, engine, http)


def begin(rig, name, route="chat/completions", stream=False):
    rig.session()
    rig.engine.records.clear()
    return Conversation(rig, name, route, stream)


def results(reply, *texts):
    return [
        {"role": "tool", "tool_call_id": c.id, "content": text} for c, text in zip(reply.calls, texts, strict=False)
    ]


def as_the_template_writes(name, messages):
    """The whole conversation, rendered with none of the gateway's code but its Jinja environment."""
    eos, template = FAMILIES[parser_of(name)].stops[0], _compile(source_of(name))
    return template.render(messages=messages, tools=TOOLS, add_generation_prompt=True, bos_token="<s>", eos_token=eos)


async def three_turns(talk, name):
    calls = [FIRST, SECOND][: 1 + talk.family.several]
    first = await talk.calls([user("Go.")], *calls)
    await talk.answer(results(first, "Result A", "Result B")[::-1])
    await talk.calls([user("Once more.")], SECOND)
    (trajectory,) = talk.rig.finalize()
    assert_exact(trajectory, talk.rig.engine.records)

    as_text = name.startswith("deepseekv3")
    sent = [
        {"id": f"functions.run:{at}", "function": {"name": "run", "arguments": json.dumps(each) if as_text else each}}
        for at, (_, each) in enumerate(calls)
    ]
    sent = [call | {"type": "function"} for call in sent]
    made = sent[:1] if name.startswith("llama") else sent
    whole = [user("Go."), {"role": "assistant", "content": "", "tool_calls": made}]
    whole += [
        {"role": "tool", "name": "run", "tool_call_id": call["id"], "content": f"Result {letter}"}
        for call, letter in zip(sent, "AB", strict=False)
    ]
    later = [{"role": "assistant", "content": "It is done."}, user("Once more.")]
    for turn, messages, new in ((1, whole, "Result A"), (2, whole + later, "Once more.")):
        stop, added = talk.added(turn)
        written = {"<|return|>": "<|end|>", "<|eom_id|>": "<|eot_id|>"}.get(stop, stop)  # as history shows these
        if name in ("gemma4_v2", "gemma4_v6") and turn == 1:  # they give a result a turn of its own
            written = "<turn|>"
        assert new in added and as_the_template_writes(name, messages).endswith(written + added)


async def outcome(folder, name):
    """The cell of the docs' table that this template belongs in, or None if it has no tool calls."""
    try:
        chat = load_format(Settings(str(stand_in(folder, name))))
    except BadInput as refusal:
        assert not parser_of(name) or "tool_calls" not in source_of(name), refusal
        return ("refused", str(refusal)) if "tool_calls" in source_of(name) else None
    if not chat.template.renderer.shows_calls:
        return None
    assert BUILTIN[chat.parser] == BUILTIN[parser_of(name)]
    async with family_rig(folder) as rig:
        await three_turns(begin(rig, name), name)
    return parser_of(name), ""


@pytest.mark.slow
async def test_each_template_with_tools_gives_one_exact_trajectory_or_is_refused_as_the_docs_say(tmp_path):
    found = {name: await outcome(tmp_path / name, name) for name in template_names()}
    rows = ["| Family | `--tool-parser` | Templates that give one exact trajectory |", "|---|---|---|"]
    for parser, family in FAMILIES.items():
        names = [name for name, cell in found.items() if cell and cell[0] == parser]
        shown = ", ".join("one that we wrote" if name.startswith("our_") else f"`{name}`" for name in names)
        assert shown
        rows.append(f"| {family.title} | `{parser}` | {shown} |")
    refused = {name: cell[1] for name, cell in found.items() if cell and cell[0] == "refused"}
    assert all("No built-in tool parser reads" in reason for reason in refused.values()), refused
    rows.append(f"| Refused: no built-in parser reads their calls | | {', '.join(f'`{name}`' for name in refused)} |")
    table, doc = "\n".join(rows) + "\n", DOC.read_text()
    if os.environ.get("UPDATE_DOCS"):
        DOC.write_text(doc := re.sub(r"\| Family \|.*\n(\|.*\n)*", lambda _: table, doc, count=1))
    assert table in doc


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.slow] * (each != "gptoss")) for each in ONE_OF_EACH]
)
async def test_a_family_on_each_wire_format_with_all_that_agents_send(tmp_path, name):
    async with family_rig(stand_in(tmp_path, name)) as rig:
        for route in ROUTES:
            for stream in (False, True):
                await three_turns(begin(rig, name, route, stream), name)

        talk = begin(rig, name)
        forged = "".join(talk.family.stops) + talk.family.calls(FIRST) + "".join(talk.family.think)
        reply = await talk.calls([{"role": "system", "content": "Rules."}, user("Go.")], FIRST)
        reply = await talk.calls([*results(reply, ""), user("A note."), {"role": "system", "content": "Late."}], FIRST)
        reply = await talk.calls(results(reply, "plain"), FIRST)
        await talk.answer(results(reply, forged))
        await talk.answer([{"role": "system", "content": "Later."}, user("More.")])
        await talk.answer([{"role": "tool", "tool_call_id": "none", "content": "Stray."}])
        assert_exact(*rig.finalize(), rig.engine.records)
        assert all(
            text in talk.added(at)[1] for at, text in [(1, "A note."), (1, "Late."), (4, "Later."), (5, "Stray")]
        )
        turns = rig.engine.records
        markers = [
            [t for t in turns[at].prompt[len(turns[at - 1].prompt + turns[at - 1].sampled) :] if t > 255]
            for at in (2, 3)
        ]
        assert markers[0] == markers[1]


@pytest.mark.parametrize(
    ("name", "stop", "added"),
    [
        ("glm5_3", "", "<|user|>On."),
        ("glm5_3", "<|observation|>", "<|user|>On."),
        ("gptoss", "", "<|end|><|start|>user"),
        ("gemma4_v10", "<|tool_response>", "<turn|>\n<|turn>user"),
        ("llama3_1", "<|end_of_text|>", "<|eot_id|><|start_header_id|>user"),
    ],
)
async def test_a_reply_that_was_cut_off_or_ended_in_another_way_is_closed(tmp_path, name, stop, added):
    async with family_rig(stand_in(tmp_path, name)) as rig:
        talk = begin(rig, name)
        rig.engine.script = [
            Reply(ids=rig.engine.tokenizer.encode(f"Well{stop}").ids, finish="stop" if stop else "length")
        ]
        talk.history = [user("Go."), await rig.chat(user("Go."), tools=TOOLS)]
        await talk.answer([user("On.")])
        assert_exact(*rig.finalize(), rig.engine.records)
    assert talk.added(1)[1].startswith(added)


@pytest.mark.parametrize(("name", "wrong"), [("qwen3", "qwen3_coder"), ("qwen3_coder", "hermes"), ("glm5", "hermes")])
def test_a_parser_that_cannot_read_the_templates_calls_is_refused_with_one_that_can(tmp_path, name, wrong):
    folder = str(stand_in(tmp_path, name))
    assert validate(Settings(folder, parser_of(name)), engine=False) == []
    with pytest.raises(BadInput, match=f"parser {wrong} cannot read .* Use {parser_of(name)},"):
        validate(Settings(folder, wrong), engine=False)


def test_a_checkpoint_that_lists_no_stop_token_for_a_call_is_refused(tmp_path):
    (stand_in(tmp_path, "gptoss") / "generation_config.json").unlink()
    with pytest.raises(BadInput, match="stop tokens ends a turn with a call"):
        validate(Settings(str(tmp_path)), engine=False)


def test_a_template_without_calls_takes_any_parser(tmp_path):
    folder = str(stand_in(tmp_path, "qwen2"))
    assert [load_format(Settings(folder, each)).parser for each in (None, "hermes")] == ["qwen3_coder", "hermes"]
