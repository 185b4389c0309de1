"""The conversation and the final answer that an episode leaves, and how the `command` family grades the answer."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model.conftest import DONE, WORK, call, completion
from tests.support.parts import ROOT
from tests.support.runs import Workspace, command_row, replay
from uni_agent import BadInput, run
from uni_agent.agents import Agent, Stop
from uni_agent.results.conversation import Conversation, ConversationLog, read_answer, read_conversation
from uni_agent.scripted import Call, ScriptedModel, Turn

pytestmark = pytest.mark.slow

FINISH = {"name": "command", "agent": {"tools": ["stateful_shell", "finish"]}}


class Asker(Agent):
    """A user's agent that records no step, and runs every call that it is given."""

    async def run(self, episode):
        body = json.dumps({"messages": episode.messages}).encode()
        reply = await episode.model.post("chat/completions", body, lambda answer: answer.json())
        for each in reply["choices"][0]["message"].get("tool_calls", ()):
            await episode.sandbox.exec(json.loads(each["function"]["arguments"])["command"])
        return Stop.FINISHED


async def test_the_conversation_is_what_the_model_last_saw_and_its_reply(play, vendor, tmp_path):
    result = (await play(WORK, completion(content="Bye.", tool_calls=[call("{}", name="submit")]))).result
    assert result.messages[:-1] == vendor.bodies[-1]["messages"] and result.tools == vendor.bodies[-1]["tools"]
    assert (result.messages[-1]["content"], result.answer, read_answer(tmp_path / "log")) == ("Bye.",) * 3
    assert read_conversation(tmp_path / "log") == Conversation(result.messages, result.tools)


async def test_a_users_agent_takes_the_same_path(play):
    cut = completion("length", content="So", tool_calls=[call("touch harm")])
    done = await play(completion("abort"), cut, DONE, name=f"{__name__}:Asker")
    assert (done.files, done.result.answer, len(done.result.messages), done.record.prompt_tokens) == ([], "So", 2, 1000)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 5), max_size=8), min_size=1, max_size=6))
def test_any_series_of_conversations_reads_back_as_the_last(tmp_path_factory, series):
    log = ConversationLog(folder := tmp_path_factory.mktemp("log"))
    for numbers in series:
        last = Conversation([{"content": number} for number in numbers], [{"n": len(numbers)}])
        log.replace(last.messages, last.tools)
    assert read_conversation(folder) == log.value() == last


def test_a_step_writes_no_more_as_the_history_grows_and_is_rewritten(tmp_path):
    log, sizes = ConversationLog(tmp_path), []
    for step in range(100, 200):
        log.replace([{"system": step}, *({"turn": number} for number in range(step // 2, step))], [])
        sizes.append((tmp_path / "conversation.jsonl").stat().st_size)
    assert sizes[-1] - sizes[-3] < 400


def test_a_torn_line_is_ignored_and_a_later_format_is_named(tmp_path):
    assert read_conversation(tmp_path) is None
    path = tmp_path / "conversation.jsonl"
    path.write_text('{"format_version":1}\n{"at":0,"remove":0,"insert":[{"role":"user"}]}\n{"at":1,"rem')
    assert read_conversation(tmp_path).messages == [{"role": "user"}]
    path.write_text('{"format_version":2}\n')
    with pytest.raises(BadInput, match="format version 2"):
        read_conversation(tmp_path)


def graded(tmp_path, verify, *turns, **metadata):
    space = Workspace(tmp_path, [command_row("a", verify=verify, **metadata)], FINISH)
    with ScriptedModel(replay(*turns)) as model:
        [rollout] = run(space.data, space.config, base_url=model.base_url, log_dir=space.log_dir)["rollouts"]
    return rollout, space.log_dir / rollout["log_id"]


@pytest.mark.parametrize(
    ("turn", "answer"),
    [
        (Turn(content="So.", calls=[Call(name="finish", arguments={"answer": "it's $(id) 🌍\n"})]), "it's $(id) 🌍\n"),
        (Turn(calls=[Call(name="finish", arguments={"answer": 42})]), "42"),
        (Turn(content="So.", calls=[Call(name="finish")]), "So."),
        (Turn(content="long " * 100_000), "long " * 100_000),
        (Turn(calls=[Call(name="finish")]), ""),
    ],
    ids=range(5),
)
def test_verify_finds_the_answer_in_a_file(tmp_path, turn, answer):
    rollout, folder = graded(tmp_path, 'cat "$ANSWER_FILE"', turn)
    assert (rollout["outcome"], (folder / "test_output.txt").read_text()) == ("resolved", answer)
    assert read_answer(folder) == answer


@pytest.mark.parametrize(
    ("verify", "expected"),
    [
        ('echo 0 >$REWARD_FILE; echo 0.25 >"$REWARD_FILE"; exit 1', ("wrong_answer", 0.25, [])),
        ("""exec python3 -c 'import os; open(os.environ["REWARD_FILE"], "w").write("0.5")'""", ("resolved", 0.5, [])),
        ("true $REWARD_FILE", ("resolved", 1, [])),
        ("echo nan >$REWARD_FILE; false", ("wrong_answer", 0, ["unreadable_reward"])),
    ],
)
def test_verify_may_write_a_partial_reward(tmp_path, verify, expected):
    rollout, folder = graded(tmp_path, verify)
    assert (rollout["outcome"], rollout["reward"], rollout["flags"]) == expected
    assert (folder / "test_output.txt").read_text() == ""


@pytest.mark.parametrize(
    "start",
    ["({}) &", "sleep 999 | ({}) &", "setsid env -i bash -c '{}' &", "sleep 999 | bash -c '{}' uni-agent-ready &"],
)
def test_a_job_that_the_agent_left_running_cannot_write_the_reward(tmp_path, start):
    job = start.format("exec >/dev/null 2>&1; while :; do for f in /proc/*/fd/19; do echo 1 >$f; done; done")
    rollout, _ = graded(tmp_path, "sleep 1; false $REWARD_FILE", job)
    assert (rollout["outcome"], rollout["reward"], rollout["flags"]) == ("wrong_answer", 0, ["processes_stopped"])


SERVICE = "while sleep 0.1; do touch ran; done >/dev/null 2>&1 &"


@pytest.mark.parametrize(
    ("command", "metadata"),
    [
        ("sleep 999 &", {"setup": f"(until [ -e go ]; do sleep 0.1; done; {SERVICE} wait) &"}),
        (SERVICE, {"keep_processes": True}),
    ],
    ids=["a later child of setup's", "the agent's, if the row keeps them"],
)
def test_a_service_lives_on_beside_a_reward_file(tmp_path, command, metadata):
    wait = "rm -f ran; timeout 60 sh -c 'until [ -e ran ]; do sleep 0.1; done'"
    rollout, _ = graded(tmp_path, f"{wait} && echo 0.5 >$REWARD_FILE", f"touch go; {command} {wait}", **metadata)
    assert (rollout["outcome"], rollout["reward"], rollout["flags"]) == ("resolved", 0.5, [])


@pytest.mark.parametrize(("agent", "scores"), [("oracle", [1, 1]), ("nop", [0, 0]), ("react", [1, 0.5])])
def test_the_example(agent, scores):
    def policy(request):
        return Turn(calls=[Call(name="finish", arguments={"answer": "168" if "How many" in request.prompt else "71"})])

    folder = ROOT / "examples/answers"
    with ScriptedModel(policy) as model:
        flags = {"base_url": model.base_url, "set": [f"agent.name={agent}"], "log_dir": ""}
        assert run(folder / "rows.jsonl", folder / "task_config.yaml", **flags)["scores"] == scores
