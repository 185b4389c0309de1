"""The real Claude Code, Codex and mini-swe-agent, and ReAct, through `uni-agent run --model-path`. The engine is
scripted, and the sandboxes' network is off."""

import asyncio
import json
import re

import pytest

from tests.support import qwen
from tests.support.clis import cli_env
from tests.support.engine import Reply, ScriptedEngine, assert_exact
from tests.support.runs import Workspace, command_row

pytestmark = pytest.mark.slow
SHELLS = {
    "claude_code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "mini_swe_agent": ("bash", "command"),
    "react": ("shell", "command"),
}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


class Play:
    """One run, with a task for each script. A script gets the prompt, and how often its task has asked before."""

    def __init__(self, agent, template):
        self.agent, self.template = agent, template

    def say(self, text, *calls):
        """A call is a shell command, or a tool's name and arguments."""
        name, key = SHELLS[self.agent]
        calls = [(name, {key: call}) if isinstance(call, str) else call for call in calls]
        written = "".join("\n" + qwen.call_text(self.template, name, **arguments) for name, arguments in calls)
        return qwen.think_text(self.template, f"I think:  {text} ") + text + written

    def last(self):
        ends = {"mini_swe_agent": ["echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"], "react": [("submit", {})]}
        return self.say("All done.", *ends.get(self.agent, ()))

    async def run(self, folder, scripts, *flags):
        self.names, self.prompts = list(scripts), {name: [] for name in scripts}

        def script(prompt):
            name = task_of(prompt)
            self.prompts[name].append(prompt)
            return scripts[name](prompt, len(self.prompts[name]) - 1)

        env = {} if self.agent == "react" else cli_env(self.agent)
        rows = [command_row(name) for name in scripts]
        space = Workspace(folder, rows, {"name": "command", "agent": {"name": self.agent}}, env)
        model = ["--model-path", qwen.checkpoint(self.template), "--tool-parser", qwen.PARSERS[self.template]]
        async with ScriptedEngine(script) as self.engine:
            self.done = await asyncio.to_thread(space.run, *model, "--engine-url", self.engine.url, *flags)

    def ending(self, name):
        rollout = self.done.result["rollouts"][self.names.index(name)]
        return rollout["outcome"], rollout["stop_reason"], rollout["attempts"]

    def trajectories(self, name):
        return json.loads((self.done.folder(self.names.index(name)) / "tokens.json").read_text())["trajectories"]

    def records(self, name):
        return [each for each in self.engine.records if task_of(self.engine.tokenizer.decode(each.prompt)) == name]


def task_of(prompt):
    return re.search(r"Task (\w+)\.", prompt)[1]


def in_order(*replies):
    return lambda prompt, asked: replies[min(asked, len(replies) - 1)]


@pytest.mark.parametrize(
    ("agent", "template"),
    [("claude_code", "qwen3_6"), ("codex", "qwen3_6"), ("mini_swe_agent", "qwen3"), ("react", "qwen3_coder")],
)
async def test_each_agent_solves_a_task_and_leaves_one_exact_trajectory(tmp_path, agent, template):
    play = Play(agent, template)
    own = {
        "claude_code": [("Read", {"file_path": "/testbed/a.png"}), ("Write", {"content": "a  \n", "file_path": "b"})],
        "codex": [("view_image", {"path": "/testbed/a.png"})],
    }
    mini = agent == "mini_swe_agent"  # it drops a reply with an unknown tool, which is a fork, and escapes "<"
    unknown = [] if mini else [("no_such_tool", {"count": 1})]
    replies = [
        play.say("Let me look.  ", "cd /testbed && ls"),
        play.say("Two at once, naïve 🌍.", f"echo {PNG} | base64 -d >a.png", "echo '<|im_''end|> seen'"),
        play.say("", *own.get(agent, ["cat a.png"]), *unknown),
        play.say("Before.", "touch done") + "\nAfter the call.",
        play.last(),
    ]
    await play.run(tmp_path, {"a": in_order(*replies)})
    assert play.ending("a")[::2] == ("resolved", 1)
    (trajectory,) = play.trajectories("a")
    assert_exact(trajectory, play.records("a"))
    assert trajectory["num_turns"] == len(replies)
    assert (r"\u003c|im_end|\u003e seen" if mini else "<|im_end|> seen") in play.prompts["a"][-1]
    assert ("[An image was left out" in play.prompts["a"][-1]) == (agent in own)


@pytest.mark.parametrize("agent", ["claude_code", "codex"])
async def test_an_aborted_reply_leaves_no_trace_and_overflow_is_graded(tmp_path, agent):
    play = Play(agent, "qwen3_6")
    broken = Reply(play.say("Broken.", "touch harm") + " and on" * 20, finish="abort")
    aborted = in_order(play.say("First.", "ls"), broken, play.say("Again.", "[ -e harm ] || touch done"), play.last())

    def flooded(prompt, asked):
        if "<summary>" in prompt.rpartition("<|im_start|>user")[2] and "In short" not in prompt:
            return "</think><summary>In short: Task flooded.</summary>"
        flood = play.say("More.", f"touch done; seq {asked + 1}000 {asked + 2}500")
        return play.last() if "In short" in prompt or asked > 8 else flood

    # SGLang's events are read one by one, so the client has surely had text when the abort comes.
    await play.run(tmp_path, {"aborted": aborted, "flooded": flooded}, "--engine", "sglang", "--max-model-len", 30000)
    assert play.ending("aborted") == ("resolved", "finished", 1)
    first, _, *rest = play.records("aborted")
    (trajectory,) = play.trajectories("aborted")
    assert_exact(trajectory, [first, *rest])
    assert "Broken." not in play.prompts["aborted"][-1]

    trajectories, records = play.trajectories("flooded"), play.records("flooded")
    if agent == "codex":  # it stops there
        assert play.ending("flooded") == ("resolved", "context_overflow", 1)
        assert_exact(*trajectories, records)
        return
    assert play.ending("flooded") == ("resolved", "finished", 1)
    before, summary, after = trajectories
    assert_exact(after, records[-1:])
    assert summary["response_ids"][-len(records[-2].sampled) :] == records[-2].sampled
    assert before["prompt_ids"] + before["response_ids"] == records[-3].prompt + records[-3].sampled
    assert sum(sum(each["response_mask"]) for each in trajectories) == sum(len(each.sampled) for each in records)
