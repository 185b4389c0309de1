"""`uni-agent run --model-path`: real gateway processes and sandboxes, on a scripted engine."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

import uni_agent
from tests.support.cluster import offline
from tests.support.engine import Reply, ScriptedEngine, assert_exact, by_turn
from tests.support.qwen import call_text, checkpoint, load_tokenizer
from tests.support.runs import Workspace, command_row
from uni_agent.batch.job import Job

TOUCH = "Touching it. " + call_text("qwen3_coder", "shell", command="touch done")
SOLVE = by_turn([TOUCH, call_text("qwen3_coder", "submit")])
IMPATIENT = {"name": "command", "agent": {"model": {"max_retries": 0}}}


def gateway_flags(engine):
    return ["--model-path", checkpoint(), "--engine-url", engine.url]


def gateways_of(process):
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    return [int(pid) for pid in children if b"gateways.process" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def read(run, name, index=0):
    return json.loads((run.folder(index) / name).read_text())


def only_trajectory(run, index=0):
    (trajectory,) = read(run, "tokens.json", index)["trajectories"]
    return trajectory


@pytest.mark.slow
async def test_each_rollout_leaves_its_exact_tokens_and_its_reward(tmp_path):
    model = {"temperature": 0.3, "top_p": 0.5, "max_tokens_per_turn": 200, "extra_body": {"min_p": 0.1}}
    rows = [command_row("a"), command_row("b", verify="false")]
    space = Workspace(tmp_path, rows, {"name": "command", "agent": {"model": model}}, {"BASE_URL": "http://unused"})
    seen = []

    def script(prompt):
        seen.extend(gateways_of(process))
        return SOLVE(prompt)

    async with ScriptedEngine(script) as engine:
        engine.cached_tokens = 32
        process = space.start(*gateway_flags(engine), "--gateway-count", 2, "--engine", "sglang")
        run = await asyncio.to_thread(space.finish, process)
    assert (run.status, run.outcomes) == (0, ["resolved", "wrong_answer"])
    assert run.result["model_path"] == str(checkpoint())
    assert len(set(seen)) == 2 and not any(Path(f"/proc/{pid}").exists() for pid in seen)
    for index, (name, reward) in enumerate([("a", 1), ("b", 0)]):
        trajectory = only_trajectory(run, index)
        assert_exact(
            trajectory, [each for each in engine.records if f"Task {name}." in load_tokenizer().decode(each.prompt)]
        )
        assert read(run, "record.json", index)["reward"] == reward
        assert read(run, "record.json", index)["usage"]["cached_tokens"] == 2 * 32
        texts = read(run, "token_texts.json", index)
        assert texts["format_version"] == read(run, "tokens.json", index)["format_version"] == 1
        ids = trajectory["prompt_ids"] + trajectory["response_ids"]
        assert "".join(texts["texts"][str(each)] for each in ids) == load_tokenizer().decode(ids, False)
    sent = {"temperature": 0.3, "top_p": 0.5, "min_p": 0.1, "max_new_tokens": 200}
    assert all(sent.items() <= record.params["sampling_params"].items() for record in engine.records)


@pytest.mark.slow
async def test_a_failed_attempts_tokens_do_not_reach_the_retry_and_python_starts_gateways_too(tmp_path, monkeypatch):
    space = Workspace(tmp_path, config=IMPATIENT)
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", str(space.sandboxes))
    script = ["First try. " + TOUCH, Reply("half a", finish="abort"), TOUCH, "Done."]
    async with ScriptedEngine(script) as engine:
        options = {"model_path": checkpoint(), "engine_url": engine.url, "log_dir": space.log_dir}
        result = await asyncio.to_thread(uni_agent.run, space.data, space.config, **options)
    (rollout,) = result["rollouts"]
    assert (rollout["outcome"], rollout["attempts"]) == ("resolved", 2)
    folder = space.log_dir / rollout["log_id"]
    (trajectory,) = json.loads((folder / "tokens.json").read_text())["trajectories"]
    assert_exact(trajectory, engine.records[2:])
    assert not (folder / "attempts/1/tokens.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("wire", ["chat", "responses", "messages"])
async def test_an_unreadable_call_is_counted_and_flagged_and_the_model_is_told(tmp_path, wire):
    broken = TOUCH.replace("<parameter=command>", "")
    submit = call_text("qwen3_coder", "submit")
    script = by_turn([broken, f"{broken}\n{submit}", f"{broken}\n{TOUCH}", submit.removeprefix("<tool_call>")])
    space = Workspace(tmp_path, config={"name": "command", "agent": {"wire": wire}})
    async with ScriptedEngine(script) as engine:
        run = await asyncio.to_thread(space.finish, space.start(*gateway_flags(engine)))
    record = read(run, "record.json")
    assert (run.outcomes, record["flags"], record["unreadable_calls"]) == (["resolved"], ["unreadable_call"], 3)
    assert_exact(only_trajectory(run), engine.records)
    told = load_tokenizer().decode(engine.records[-1].prompt)
    assert "so nothing was run" in told and "so only the others were run" in told and "has not ended" in told


@pytest.mark.slow
async def test_a_dead_gateway_costs_one_retry(tmp_path):
    space, killed = Workspace(tmp_path, config=IMPATIENT), []

    def script(prompt):
        if "<tool_response>" in prompt.rpartition("Task a.")[2] and not killed:
            killed.extend(gateways_of(process))
            os.kill(killed[0], signal.SIGKILL)
        return SOLVE(prompt)

    async with ScriptedEngine(script) as engine:
        process = space.start(*gateway_flags(engine))
        run = await asyncio.to_thread(space.finish, process)
    assert (run.outcomes, run.result["rollouts"][0]["attempts"]) == (["resolved"], 2)
    assert "Gateway 1" in run.err and "died" in run.err
    assert_exact(only_trajectory(run), engine.records[-2:])


@pytest.mark.slow
async def test_an_engine_outage_holds_the_run_back_and_costs_no_attempt(tmp_path):
    space, asked_again = Workspace(tmp_path, config=IMPATIENT), asyncio.Event()

    async def script(prompt):
        if "<tool_response>" in prompt.rpartition("Task a.")[2]:
            asked_again.set()
            await asyncio.Event().wait()
        return TOUCH

    async with ScriptedEngine(script) as first:
        process = space.start(*gateway_flags(first))
        await asked_again.wait()
    while "the endpoint is down" not in (line := await asyncio.to_thread(process.stderr.readline)):
        assert line
    async with ScriptedEngine(SOLVE, port=first.port) as second:
        run = await asyncio.to_thread(space.finish, process)
    assert (run.outcomes, run.result["rollouts"][0]["attempts"]) == (["resolved"], 1)
    assert_exact(only_trajectory(run), first.records + second.records)


@pytest.mark.slow
def test_ray_workers_get_sessions_too(tmp_path):
    space = Workspace(tmp_path, [command_row("a"), command_row("b")])

    async def run_on_ray(network):
        space.env |= network.env
        async with ScriptedEngine(SOLVE) as engine:
            process = space.start(*gateway_flags(engine), "--workers", 2)
            return await asyncio.to_thread(space.finish, process), engine.records

    with offline() as network:
        run, records = asyncio.run(run_on_ray(network))
    assert run.outcomes == ["resolved"] * 2 and "Ray: 2 workers" in run.err
    assert_exact(
        only_trajectory(run, 1), [each for each in records if "Task b." in load_tokenizer().decode(each.prompt)]
    )
    assert read(run, "token_texts.json")["texts"]


@pytest.mark.slow
async def test_an_engine_that_is_not_there_is_bad_input(tmp_path):
    async with ScriptedEngine() as engine:
        pass
    run = await asyncio.to_thread(Workspace(tmp_path).run, *gateway_flags(engine))
    assert run.status == 2 and f"no engine answers at {engine.url}" in run.err


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model_path": "m", "base_url": "http://127.0.0.1:1/v1"}, "Give one of them"),
        ({"engine_url": "http://127.0.0.1:1"}, "--model-path: is missing"),
        ({"model_path": "m", "gateway_count": 0}, "--gateway-count"),
    ],
)
def test_flags_that_do_not_go_together(options, said):
    with pytest.raises(uni_agent.BadInput, match=said):
        Job.of({"data_path": "d", "task_config": "c", **options})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"engine_url": None}, "needs --engine-url"),
        ({"engine": "vlm"}, "Did you mean 'vllm'"),
        ({"tool_parser": "hermez"}, "Did you mean 'hermes'"),
        ({}, "is not a folder"),
    ],
)
def test_what_no_gateway_could_start_with(tmp_path, monkeypatch, options, said):
    space = Workspace(tmp_path)
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", str(space.sandboxes))
    options = {"model_path": tmp_path / "absent", "engine_url": "http://127.0.0.1:1", "log_dir": "", **options}
    with pytest.raises(uni_agent.BadInput, match=said):
        uni_agent.run(space.data, space.config, **options)
