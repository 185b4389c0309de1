"""Prices, `--max-cost`, `status`, `stop` and `--metrics-port`."""

import json
import re
import socket
import urllib.request
from pathlib import Path

import pytest

from tests.after_a_run.kit import of_run, uni_agent
from tests.support.runs import SUBMIT, Workspace, command_row, replay, wait_for
from uni_agent.scripted import Call, ScriptedModel, Turn, chat
from uni_agent.service.options import ServiceOptions
from uni_agent.usage import Prices, Usage

pytestmark = pytest.mark.slow

SOLVE = replay("touch done", "true", SUBMIT)


def test_cached_tokens_have_their_own_price():
    assert Prices(3, 0.5, 15).applied_to(Usage(3_000_000, 2_000_000, 100_000, cost=99)).cost == 3 + 1 + 1.5


def test_a_cost_cap_stops_the_run_and_counts_earlier_launches(tmp_path):
    space, asked = Workspace(tmp_path, [command_row(f"t{number}") for number in range(4)]), []
    flags = ["--run-id", "r", "--concurrency", 1, "--price-input", 0, "--price-output", 1e6]  # a dollar a token
    with ScriptedModel(lambda request: asked.append(request) or SOLVE(request)) as model:
        one = space.run(*flags, "--limit", 1, model=model).result["usage"]["cost"]
        capped = space.run(*flags, "--max-cost", one + 1, model=model)
        assert (capped.status, capped.outcomes, len(asked)) == (1, ["resolved", *["pending"] * 3], 4)
        cut_off = capped.result["rollouts"][1]["usage"]["cost"]
        assert "--max-cost" in capped.result["stopped"] and capped.result["usage"]["cost"] == one + cut_off > one
        assert space.run(*flags, "--max-cost", one + 1, model=model).status == 1 and len(asked) == 4
        done = space.run(*flags, "--max-cost", 1e9, model=model)
    assert [each["usage"]["cost"] for each in done.result["rollouts"]] == [one, one + cut_off, one, one]
    total = f"${4 * one + cut_off:,.2f}"
    assert done.result["usage"]["cost"] == 4 * one + cut_off and total in done.out
    assert total in uni_agent(space, "report", *of_run(space))
    assert uni_agent(space, "compare", space.result, space.result).count(total) == 2


def test_no_request_follows_the_cap_when_a_tool_answers_at_once(tmp_path):
    asked, turn = [], Turn(calls=[Call(name="no_such_tool", arguments={})])
    with ScriptedModel(lambda request: asked.append(request) or turn) as model:
        run = Workspace(tmp_path).run("--price-input", 0, "--price-output", 1e6, "--max-cost", 1, model=model)
    assert (run.outcomes, len(asked)) == (["pending"], 1)


def test_a_cap_is_not_ignored_when_no_cost_is_known(tmp_path):
    with ScriptedModel(SOLVE) as model:
        run = Workspace(tmp_path).run("--max-cost", 5, model=model)
        half = Workspace(tmp_path).run("--price-input", 1, model=model)
    assert (
        run.outcomes == ["pending"] and "--price-input" in run.result["stopped"] and run.result["usage"]["cost"] is None
    )
    assert half.status == 2 and "--price-output" in half.err


def test_a_cap_counts_a_launch_that_had_no_prices(tmp_path):
    space = Workspace(tmp_path, [command_row("a"), command_row("b")])
    with ScriptedModel(SOLVE) as model:
        tokens = space.run("--run-id", "r", "--limit", 1, model=model).result["usage"]["completion_tokens"]
        run = space.run("--run-id", "r", "--price-input", 0, "--price-output", 1e6, "--max-cost", tokens, model=model)
    assert run.outcomes == ["resolved", "pending"] and run.result["usage"]["cost"] == tokens


def test_a_resume_without_prices_keeps_the_earlier_ones(tmp_path):
    space = Workspace(tmp_path, [command_row("a"), command_row("b")])
    with ScriptedModel(SOLVE) as model:
        space.run("--run-id", "r", "--limit", 1, "--price-input", 0, "--price-output", 1e6, model=model)
        result = space.run("--run-id", "r", model=model).result
    assert result["complete"] and result["usage"]["cost"] == result["usage"]["completion_tokens"]
    assert result["prices"] == {"input": 0, "cached": 0, "output": 1e6}


def test_a_cap_is_not_ignored_when_the_endpoint_counts_no_tokens(tmp_path, monkeypatch):
    def without_usage(*arguments, answer=chat.answer):
        response = answer(*arguments)
        response.body = re.sub(rb'"usage":{[^}]*},', b"", response.body)
        return response

    monkeypatch.setattr(chat, "answer", without_usage)
    space = Workspace(tmp_path, [command_row("a"), command_row("b")])
    flags = ["--concurrency", 1, "--price-input", 1, "--price-output", 1, "--max-cost", 5]
    with ScriptedModel(SOLVE) as model:
        run = space.run(*flags, model=model)
    assert run.outcomes == ["resolved", "pending"] and "neither tokens nor a cost" in run.result["stopped"]
    assert run.result["usage"]["cost"] is None


def test_a_stuck_rollout_is_seen_and_stopped_and_the_run_goes_on(tmp_path):
    space = Workspace(tmp_path, [command_row("stuck"), command_row("next")])
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def running():
        return json.loads(uni_agent(space, "status", *of_run(space), "--json"))["running"]

    with ScriptedModel(lambda request: (replay("sleep 999") if "stuck" in request.prompt else SOLVE)(request)) as model:
        driver = space.start("--run-id", "r", "--concurrency", 1, "--metrics-port", port, model=model)
        try:
            wait_for((space.log_dir / "r.status.json").exists)
            (stuck,) = wait_for(lambda: [each for each in running() if each["phase"] == "tools"])
            assert (stuck["instance_id"], stuck["rollout_index"], stuck["steps"]) == ("stuck", 0, 1)
            assert "stuck     tools" in uni_agent(space, "status", *of_run(space))
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
                assert b'uni_agent_running{phase="tools"} 1.0' in page.read()
            assert "Did you mean 'stuck'" in uni_agent(
                space, "stop", *of_run(space), "--instance-ids", "stuk", status=2
            )
            assert uni_agent(space, "stop", *of_run(space), "--instance-ids", "stuck") == "stuck: stopped\n"
        finally:
            run = space.finish(driver, 120)
    assert run.outcomes == ["error", "resolved"] and not list(space.sandboxes.iterdir())
    assert [run.result["rollouts"][0][key] for key in ("error_kind", "attempts")] == ["stopped", 1]
    assert running() == [] and not list(space.log_dir.glob("r.st*"))
    assert "not running" in uni_agent(space, "stop", *of_run(space), "--instance-ids", "stuck", status=2)


@pytest.mark.parametrize("command", ["status", "stop --instance-ids a"])
def test_an_unknown_run_is_named(tmp_path, command):
    assert "has no run 'r'" in uni_agent(
        Workspace(tmp_path), *command.split(), "--log-dir", tmp_path, "--run-id", "r", status=2
    )


def test_a_tilde_that_names_no_user_is_part_of_the_folders_name(tmp_path):
    assert "~no-such-user" in uni_agent(Workspace(tmp_path), "report", "--log-dir", "~no-such-user/logs", status=2)
    assert ServiceOptions(log_dir="~no-such-user/logs").log_folder == Path.cwd() / "~no-such-user/logs"
