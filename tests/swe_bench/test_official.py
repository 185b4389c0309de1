"""Our commands, parsers and verdicts against those of the official package."""

import json
import random

import pytest

from tests.support.parts import shared
from tests.swe_bench.kit import official, small_row, spec_of, verified
from uni_agent.tasks.patch import diffs
from uni_agent.tasks.patch.log import END, START, EvalLog
from uni_agent.tasks.patch.metadata import swebench_image
from uni_agent.tasks.patch.parsers import PARSERS
from uni_agent.tasks.patch.parsers.base import STATUSES
from uni_agent.tasks.patch.parsers.python import HINT
from uni_agent.tasks.patch.steering import select
from uni_agent.tasks.swe_bench.specs import SPECS, parser_of

pytestmark = pytest.mark.slow


def essentials(lines):
    """What a script does but for git and rm, which reset the tests, and for repeats."""
    return list(dict.fromkeys(line for line in lines if not line.startswith(("git ", "rm "))))


def test_commands_equal_those_of_4_1_0_for_all_500_rows_and_every_known_version():
    rows = verified()
    assert len(rows) == 500
    rows += [small_row(repo=repo, version=version) for repo in SPECS for version in SPECS[repo]]
    for row, theirs in zip(rows, official("4.1.0", "commands", rows), strict=True):
        ours = spec_of(row).script.splitlines()
        assert essentials(ours) == essentials(theirs), (row["instance_id"], row["repo"], row["version"])


def test_images_and_parsers_equal_the_5_x_columns():
    for row in verified("verified_v5.parquet"):
        assert swebench_image(row["instance_id"]) + ":latest" == row["image"]
        assert parser_of(row["repo"]) == row["log_parser"]


def test_strict_grading_keeps_all_of_every_gold_patch():
    for row in verified():
        gold = diffs.from_row(row["patch"])
        selection = select(gold, diffs.paths(spec_of(row).test_patch), spec_of(row).steering, gold)
        assert b"".join(part.text for part in selection.kept) == gold, row["instance_id"]


def test_the_68_logs_get_the_official_verdicts_and_per_test_results():
    rows = {row["instance_id"]: row for row in verified("verified_v5.parquet")}
    verdicts = json.loads(shared("swe-bench/logs/verdicts.json").read_text())
    paths = {name: shared(f"swe-bench/logs/{name}.txt") for name in verdicts}
    assert len(paths) == 68
    reports = official("5.0.2", "reports", [(rows[name], str(path)) for name, path in paths.items()])
    for (name, path), report in zip(paths.items(), reports, strict=True):
        log = spec_of(rows[name]).new_log(strict=True)
        output = path.read_bytes()
        for start in range(0, len(output), 997):
            log.add(output[start : start + 997])
        verdict = log.verdict()
        assert verdict.resolved == report["resolved"] == verdicts[name], name
        assert log.statuses == report["statuses"], name
        assert not log.overturned and not log.late, name  # so strict grading takes none of them for forged
        if results := report.get("tests_status"):
            assert verdict.failed_tests == results["FAIL_TO_PASS"]["failure"] + results["PASS_TO_PASS"]["failure"], name


WORDS = [
    *STATUSES,
    *["XPASS", "FAIL", "ok", "OK", "E", "F", "...", "-", "[3]", "[100%]", "[OK]", "____", "skipped"],
    *["FAIL: x", "ERROR: y", "test_a", "test_b (m.C)", "a.py::t[/x/y]", "a.py::t[//x]", "t[/*/y]z", "t[a b]", "a.py:t"],
    *[
        "t[MouseButton.LEFT]",
        "\x1b[32mPASSED\x1b[0m",
        "\t",
        "",
        "... ok",
        "... ok",
        "--version is equivalent to version",
    ],
    "Applying sites.0002_alter_domain_unique...test_no_migrations",
]
INTERRUPTED = [
    "test_a (m.C) ... Testing against Django installed in '/x'\ninner ... ok\nfound no issues (0 silenced).\nok",
    "test_a (m.C) ... Internal Server Error: /x/\nok",
    "test_a (m.C) ... System check identified no issues (0 silenced)\nok",
]


def test_every_python_parser_equals_that_of_5_0_2_on_odd_lines():
    chance = random.Random(0)
    lines = [" ".join(chance.choices(WORDS, k=chance.randint(1, 4))) for _ in range(6000)]
    texts = ["\n".join(lines[start : start + 6]) for start in range(0, len(lines), 6)] + INTERRUPTED
    python = {name: each for name, each in PARSERS.items() if each.language == "python"}
    cases = [(name, text) for name in python for text in texts]
    for (name, text), theirs in zip(cases, official("5.0.2", "parses", cases), strict=True):
        log = EvalLog(python[name], [], [])
        log.add(f"{START}\n{text}\n{END}\n".encode())
        assert log.statuses == theirs, (name, text)
    for line in lines:
        assert HINT.search(line) or not any(list(each.make()(line)) for each in python.values()), line
