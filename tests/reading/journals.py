"""Runs of any shape, written with the real journal writer, and the commands that read them."""

from uni_agent.cli.main import main
from uni_agent.results import layout
from uni_agent.results.journal import Journal, Run
from uni_agent.results.record import Outcome, Record
from uni_agent.results.result import build_result, write_result

OUTCOMES = {"R": Outcome.RESOLVED, "W": Outcome.WRONG_ANSWER, "T": Outcome.TIMEOUT, "E": Outcome.ERROR}
START = 1_800_000_000


def write_run(log_dir, run_id, tasks, *, manifest=None, fields=lambda uid, index: {}):
    """`tasks` gives each uid a letter of OUTCOMES for each rollout, or "." for a pending one. Returns the result file.

    What comes before "__" in a uid is its repository. `fields` gives more of a rollout's record.
    """
    log_dir.mkdir(exist_ok=True)
    rows = [[uid, uid.removesuffix("#2"), uid.partition("__")[0] if "__" in uid else None] for uid in tasks]
    about = {"served_model_name": "scripted", "manifest": manifest or {"model": "scripted"}}
    journal = Journal(Run(run_id), layout.journal_path(log_dir, run_id))
    journal.append({"type": "start", "time": START, "rows": rows, "n": len(tasks[rows[0][0]]), "about": about})
    for uid, instance_id, repo in rows:
        for index, letter in enumerate(tasks[uid]):
            if letter != ".":
                record = Record(uid, instance_id, index, layout.log_id(run_id, uid, index), repo=repo)
                journal.append({"type": "record", **record.to_json(), **ending(letter), **fields(uid, index)})
    journal.close()
    write_result(build_result(journal.run), log_dir / f"{run_id}.json")
    return log_dir / f"{run_id}.json"


def ending(letter):
    seconds = {"sandbox_start": 1, "model": 5, "tools": 2, "grading": 1.5, "total": 10}
    used = {"attempts": 1, "steps": 3, "prompt_tokens": 100, "completion_tokens": 10, "seconds": seconds}
    verdict = {"reward": float(letter == "R"), "stop_reason": "run_timeout" if letter == "T" else "submitted"}
    fault = {"error_kind": "model_server", "error": "HTTP 500"}
    return {"outcome": OUTCOMES[letter], "finished_at": START + 60, **used, **(fault if letter == "E" else verdict)}


def put(log_dir, run_id, uid, name, data, index=0):
    path = log_dir / layout.log_id(run_id, uid, index) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def command(capsys, *words, status=0):
    assert main([str(word) for word in words]) == status
    return capsys.readouterr()
