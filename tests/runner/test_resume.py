"""The journal, the claim on a run, and resuming."""

import os
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.support.parts import UNI_AGENT, program
from tests.support.runs import Workspace, command_row, processes_naming, replay, wait_for
from uni_agent.errors import BadInput
from uni_agent.results.claim import EXPIRY, Claim, is_live
from uni_agent.results.journal import Journal, Run, read_run
from uni_agent.results.record import Outcome, Record
from uni_agent.scripted import ScriptedModel, Turn

SOLVE = replay("touch done")
ROWS = [command_row(name) for name in "abcd"]


def stuck_at_c(request):
    return Turn(shell="sleep 999") if request.prompt >= "Task c" else SOLVE(request)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_resumes_with_what_has_no_verdict(tmp_path, number):
    space = Workspace(tmp_path, ROWS)
    with ScriptedModel(stuck_at_c) as model:
        process = space.start("--run-id", "r", "--concurrency", 2, model=model)
        wait_for(lambda: len(list(space.log_dir.glob("*/trajectory.json"))) == 4)
        second = space.run("--run-id", "r", model=model)
        assert second.status == 2 and f"in use by process {process.pid}" in second.err
        process.send_signal(number)
        stopped = space.finish(process)
    wait_for(lambda: not processes_naming(str(space.sandboxes)))
    command = [*UNI_AGENT, "run", *space.flags(model), "--run-id", "r"]
    if number != signal.SIGKILL:
        assert (stopped.status, stopped.outcomes) == (130, ["resolved", "resolved", "pending", "pending"])
        assert not list(space.sandboxes.iterdir())
        command = shlex.split(stopped.err.splitlines()[-1])
    asked = set()
    with ScriptedModel(lambda request: asked.add(request.prompt) or SOLVE(request), port=model.port):
        assert subprocess.run(command, env=space.env).returncode == 0
    assert asked == {"Task c.", "Task d."} and not list(space.sandboxes.iterdir())
    assert (space.log_dir / "r@c.0/attempts/1/task.log").exists()


@pytest.mark.slow
def test_what_may_change_and_what_may_not(tmp_path):
    space, run = Workspace(tmp_path, ROWS), ("--run-id", "r", "--limit", 2)
    with ScriptedModel(lambda request: Turn(status=400) if "b" in request.prompt else Turn()) as model:
        assert space.run(*run, model=model).outcomes == ["wrong_answer", "error"]
    with ScriptedModel(SOLVE) as model:
        for flags, said in [
            (["--set", "agent.model.temperature=0.5"], "command.agent.model.temperature was not set, and is now 0.5"),
            (["--model", "other"], "the model was 'scripted', and is now 'other'"),
            (["--limit", 1], "leaves out 1 of its rows"),
        ]:
            refused = space.run(*run, *flags, model=model)
            assert refused.status == 2 and said in refused.err
        grown = space.run(*run, "--limit", 3, "--n", 2, "--api-key", "new", "--concurrency", 1, model=model)
        assert grown.outcomes == ["wrong_answer"] + ["resolved"] * 5
        assert grown.result["rollouts"][2]["attempts"] == 2
        space.write(ROWS[::-1])
        assert "the data has changed" in space.run(*run, "--n", 2, model=model).err


def entry(uid, outcome=Outcome.RESOLVED):
    return {"type": "record", **Record(uid, uid, 0, uid, outcome).to_json()}


START = {"type": "start", "format_version": 1, "time": 1, "n": 1, "about": {}, "rows": [[n, n, None] for n in "abé"]}


def write(tmp_path, run, *entries):
    journal = Journal(run, tmp_path / "r.journal.jsonl")
    for each in entries:
        journal.append(each)
    os.close(journal._fd)


def test_a_kill_at_any_byte(tmp_path):
    path = tmp_path / "r.journal.jsonl"
    write(tmp_path, Run("r"), START, entry("a"), entry("é"))
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        run = read_run(tmp_path, "r")
        kept = set(run.records)
        assert len(kept) == max(whole[:size].count(b"\n") - 1, 0)
        write(tmp_path, run, START, entry("b"))
        assert set(read_run(tmp_path, "r").records) == kept | {("b", 0)}
        assert path.read_bytes().startswith(whole[:size])


def test_a_verdict_stands_and_a_newer_format_is_refused(tmp_path):
    write(tmp_path, Run("r"), START, entry("a", Outcome.WRONG_ANSWER), entry("a"))
    assert read_run(tmp_path, "r").records["a", 0].outcome is Outcome.WRONG_ANSWER
    write(tmp_path, read_run(tmp_path, "r"), {**START, "format_version": 2})
    with pytest.raises(BadInput, match="Upgrade"):
        read_run(tmp_path, "r")


@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_loses_nothing(tmp_path):
    space = Workspace(
        tmp_path, [command_row(f"t{n}") for n in range(30)], {"name": "command", "agent": {"name": "oracle"}}
    )
    space.log_dir.mkdir()
    run = shlex.join([*UNI_AGENT, "run", *space.flags(), "--run-id", "r", "--concurrency", "2"])
    script = f"""mount -t tmpfs -o size=160k x {space.log_dir}
    {run}; echo status $?; grep -c '"outcome": "pending"' {space.result}
    mount -o remount,size=9m {space.log_dir}
    {run}; echo status $?; grep -c '"outcome":"resolved".*}}$' {space.log_dir}/r.journal.jsonl"""
    user = ["--map-root-user"] if os.geteuid() else []
    done = subprocess.run(
        [program("unshare"), "--mount", *user, "sh", "-c", script], env=space.env, capture_output=True, text=True
    )
    lines = done.stdout.splitlines()
    assert "disk is full" in done.stderr and "Traceback" not in done.stderr
    assert int(lines[lines.index("status 1") + 1]) > 0 and lines[-2:] == ["status 0", "30"]


def test_another_machines_claim_ends_by_expiry(tmp_path):
    lock = tmp_path / "r.lock"
    lock.write_text("other-node 4242\n")
    assert is_live(tmp_path, "r")
    with pytest.raises(BadInput, match="process 4242 on other-node"), Claim(tmp_path, "r"):
        pass
    os.utime(lock, (0, time.time() - EXPIRY - 1))
    with Claim(tmp_path, "r"):
        assert is_live(tmp_path, "r")
    assert not is_live(tmp_path, "r")


def test_too_few_open_files_is_said_before_the_run(tmp_path):
    space = Workspace(tmp_path, config={"name": "command", "agent": {"name": "nop"}})
    done = space.run("--n", 100, command=[program("prlimit"), "--nofile=256", sys.executable, "-m", "uni_agent", "run"])
    assert done.status == 2 and "ulimit -n" in done.err
