"""A log disk that fills up, and a log folder that is deleted during a run."""

import json
import queue
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.parts import ROOT, program
from tests.support.runs import Workspace, command_row, replay
from uni_agent.results import claim
from uni_agent.results.journal import read_run
from uni_agent.scripted import ScriptedModel

WRITE_TO_A_FULL_DISK = """
import errno, sys
from pathlib import Path
from uni_agent.results.journal import Journal, Run
from uni_agent.results.record import Record
from uni_agent.results.recorder import Recorder
from uni_agent.results.result import write_result

def fails(write, *arguments):
    try:
        write(*arguments)
    except OSError as error:
        assert error.errno == errno.ENOSPC
    else:
        sys.exit(f"{write} found room")

disk, large = Path(sys.argv[1]), "x" * 20000
journal, recorder = Journal(Run("r"), disk / "r.journal.jsonl"), Recorder(disk / "a", Record("a", "a", 0, "a"))
late = Recorder(disk / "b", Record("b", "b", 0, "b"))
recorder._log = late._log = open("/dev/null", "wb")  # or task.log would meet the full disk first
journal.append({"type": "stop", "reason": "old"})
recorder.step("old")
recorder.conversation.extend([b'"old"'])
recorder.save("tokens.json", b'"old"')
write_result({"old": 1}, disk / "result.json")
with open(disk / "filler", "wb", buffering=0) as filler:
    filler.write(bytes(1 << 20))
fails(late.step, large)
fails(journal.append, {"type": "stop", "reason": large})
fails(recorder.step, large)
fails(recorder.conversation.extend, [f'"{large}"'.encode()])
fails(recorder.save, "tokens.json", f'"{large}"'.encode())
fails(recorder.save, "grade.json", b"{}")
fails(write_result, {"new": large}, disk / "result.json")
recorder.close(), late.close()
(disk / "filler").unlink()
journal.append({"type": "stop", "reason": "later"})
"""


def test_a_full_disk_leaves_the_old_file_or_none(tmp_path):
    disk, kept = tmp_path / "disk", tmp_path / "kept"
    disk.mkdir()
    script = 'mount -t tmpfs -o size=64k x "$1" && "$3" -c "$4" "$1" && cp -r "$1" "$2"'
    words = [program("unshare"), "-rm", "sh", "-c", script, "-", disk, kept, sys.executable, WRITE_TO_A_FULL_DISK]
    subprocess.run(words, check=True, cwd=ROOT)
    files = {str(path.relative_to(kept)): path.read_text() for path in kept.rglob("*json*")}
    assert [json.loads(line)["reason"] for line in files.pop("r.journal.jsonl").splitlines()] == ["old", "later"]
    assert [step["message"] for step in json.loads(files.pop("a/trajectory.json"))["steps"]] == ["old"]
    assert json.loads(files.pop("a/conversation.jsonl").splitlines()[-1])["insert"] == ["old"]
    assert {name: json.loads(text) for name, text in files.items()} == {
        "a/tokens.json": "old",
        "result.json": {"old": 1},
    }


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "the log folder .* was deleted"),
        (lambda logs: (shutil.rmtree(logs), logs.mkdir()), "the log folder .* was deleted"),
        (lambda logs: (logs / "r.lock").unlink(), "lock file .* was deleted"),
        (lambda logs: (logs / "r.lock").write_text("other-node 1\n"), "^another driver"),
    ],
)
def test_a_lost_claim_names_its_cause(tmp_path, monkeypatch, damage, cause):
    monkeypatch.setattr(claim, "HEARTBEAT", 0.3)
    logs, causes = tmp_path / "logs", queue.Queue()
    logs.mkdir()
    (logs / "r.journal.jsonl").touch()
    with claim.Claim(logs, "r", causes.put) as held:
        assert held.why_lost() is None
        damage(logs)
        assert re.search(cause, held.why_lost())
        assert causes.get(timeout=60)


def run_and_damage_the_journal(tmp_path, damage):
    space = Workspace(tmp_path, [command_row("a"), command_row("b")])

    def policy(request):
        if request.turn and "Task b." in request.prompt:
            damage(space.log_dir / "r.journal.jsonl")
        return replay("touch done")(request)

    with ScriptedModel(policy) as model:
        return space.run("--run-id", "r", "--concurrency", "1", model=model)


def test_a_deleted_journal_is_written_back_with_every_verdict(tmp_path):
    run = run_and_damage_the_journal(tmp_path, Path.unlink)
    assert run.status == 0 and "has been written back" in run.err
    assert [record.outcome for record in read_run(run.log_dir, "r").rollouts()] == ["resolved"] * 2


def test_an_emptied_journal_stops_the_run(tmp_path):
    run = run_and_damage_the_journal(tmp_path, lambda path: path.write_bytes(b""))
    assert (run.status, run.outcomes[0]) == (1, "resolved") and "was emptied or replaced" in run.err


def test_a_run_whose_log_folder_is_deleted_says_so_and_keeps_its_verdict(tmp_path):
    space = Workspace(tmp_path)

    def policy(request):
        if request.turn:
            shutil.rmtree(space.log_dir)
        return replay("touch done")(request)

    with ScriptedModel(policy) as model:
        run = space.run(model=model)
    assert (run.status, run.outcomes) == (1, ["resolved"])
    assert f"the log folder {space.log_dir} was deleted" in run.result["stopped"]
    assert "was deleted" in run.err and "another driver" not in run.err
