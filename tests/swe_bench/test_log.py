import pytest

from uni_agent.tasks.patch import log as logs
from uni_agent.tasks.patch.log import END, EXIT_CODE, START, EvalLog
from uni_agent.tasks.patch.parsers import PARSERS

PYTEST = PARSERS["parse_log_pytest"]


def judge(tests, new="new", old="old", after=f"{END}\n"):
    log = EvalLog(PYTEST, [new], [old])
    log.add(f"{START}\n{tests}\n{after}".encode())
    return log.verdict()


@pytest.mark.parametrize(
    ("tests", "failed"),
    [
        ("PASSED new\nPASSED old", []),
        ("XFAIL new\r\nSKIPPED old", []),
        ("SKIPPED new\nPASSED old", ["new"]),
        ("PASSED old", ["new"]),
        ("PASSED new\nERROR old", ["old"]),
        ("PASSED new\nPASSED old\nFAILED new - why", ["new"]),
        ("PASSEDISH new\nPASSED old", ["new"]),
    ],
)
def test_what_counts_as_passing(tests, failed):
    verdict = judge(tests)
    assert (verdict.failed_tests, verdict.resolved) == (failed, not failed)


def test_a_truncated_name_matches_by_prefix_when_all_its_matches_agree():
    assert judge("PASSED t[a-1]\nXFAIL t[a-2]\nPASSED old", new="t[a").resolved
    assert not judge("PASSED t[a-1]\nFAILED t[a-2]\nPASSED old", new="t[a").resolved
    assert not judge("PASSED newer\nPASSED old").resolved


def test_a_log_with_no_end_or_with_an_unexplained_exit_status_proves_nothing():
    passed = "PASSED new\nPASSED old"
    assert "ended during" in judge(passed, after="").problem
    assert "status 2" in judge(passed, after=f"{END}\n{EXIT_CODE}: 2").problem
    assert judge(passed + "\nFAILED unlisted", after=f"{END}\n{EXIT_CODE}: 1").resolved


def test_results_survive_floods_of_lines_names_and_one_endless_line(monkeypatch):
    monkeypatch.setattr(logs, "FLOOD", 1000)
    monkeypatch.setattr(logs, "NAMES_LIMIT", 10_000)
    log = EvalLog(PYTEST, ["new"], ["old[a"])
    log.add(f"{START}\n".encode())
    for number in range(40):
        log.add(b"x" * 65536)
        log.add(b"%d" % number)
    log.add(b"\n" + b"".join(b"ERROR noise%d\nmore\n" % number for number in range(5000)))
    log.add(f"PASSED new\nPASSED old[a]\n{END}".encode())
    assert log.verdict().resolved
    assert len(log.statuses) < 200


@pytest.mark.parametrize(
    ("lines", "overturned", "late"),
    [
        (["PASSED t.py::a", "ERROR t.py - ImportError"], {"t.py::a"}, set()),
        (["PASSED t.py::a", "ERROR other.py", "== 1 error in 0.1s =="], set(), set()),
        (["== test session starts ==", "== 1 error in 0.1s ==", "PASSED t.py::a"], set(), {"t.py::a"}),
        (["Ran 1 test in 0.1s", "PASSED t.py::a", "Ran 1 test in 0.1s"], set(), {"t.py::a"}),
        (["== test session starts =="] * 2 + ["== 1 passed in 0.1 seconds ==", "PASSED t.py::a"], set(), set()),
    ],
    ids=["its file did not load", "another file", "after pytest", "after unittest", "after a nested pytest"],
)
def test_results_that_cannot_have_come_from_the_runner_are_noted(lines, overturned, late):
    log = EvalLog(PYTEST, ["t.py::a"], [])
    log.add("\n".join([START, *lines, END]).encode())
    assert (log.verdict().resolved, log.overturned, log.late) == (True, overturned, late)
