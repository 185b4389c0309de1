"""Our verdicts, parsers and tables against the recorded logs, and against the packages of the sets' makers."""

import json
import random
import re

import pytest

from tests.support.parts import ROOT, shared
from tests.swe_bench.kit import GOLD, official
from tests.task_sets.kit import FAMILIES, preprocessed_spec, published, spec_of
from uni_agent.tasks.patch.log import END, START, EvalLog
from uni_agent.tasks.patch.parsers import PARSERS
from uni_agent.tasks.patch.steering import select
from uni_agent.tasks.swe_smith import parsers as smith

slow = pytest.mark.slow


def spec_for_log(family, entry, grading):
    """Some logs are of instances whose rows we do not have."""
    name, lists = entry["instance_id"], {key: entry[key] or [] for key in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    if family == "r2e_gym":
        return spec_of(family, {"instance_id": name, "expected_output_json": entry["expected"]}, grading)
    if family == "swe_smith":
        repo = "swesmith/" + name.rpartition(".")[0]
        return spec_of(family, {"instance_id": name, "repo": repo, "patch": GOLD, **lists}, grading)
    return preprocessed_spec(family, {**published(family, name)[0], **lists}, grading)


@pytest.mark.parametrize("grading", ["official", "strict"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_log_gives_its_recorded_verdict(family, grading):
    entries = json.loads(shared(f"task-sets/logs/{family}/verdicts.json").read_text())
    assert entries
    for entry in entries:
        output = shared(f"task-sets/logs/{family}/{entry['file']}").read_bytes()
        output = output if START.encode() in output else f"{START}\n".encode() + output + f"\n{END}\n".encode()
        log = spec_for_log(family, entry, grading).new_log(strict=grading == "strict")
        for start in range(0, len(output), 997):
            log.add(output[start : start + 997])
        verdict = log.verdict(output)
        if entry["resolved"] is None:
            failed = [name for name, status in log.statuses.items() if status in ("FAILED", "ERROR")]
            assert sorted(failed) == sorted(entry["not_passed"]), entry["file"]
            continue
        assert verdict.resolved == entry["resolved"], entry["file"]
        assert sorted(verdict.failed_tests) == sorted(entry["not_passed"]), entry["file"]
        assert set(verdict.failed_tests) <= {*verdict.fail_to_pass, *verdict.pass_to_pass}
        assert not log.overturned and not log.late and not (verdict.resolved and log.unfinished_runner), entry["file"]


def judge(spec, text, strict):
    log = spec.new_log(strict=strict)
    log.add(text.encode())
    return log.verdict(text.encode())


def test_a_skipped_target_test_passes_only_under_the_official_rules_of_the_older_harnesses():
    row = {"instance_id": "a", "repo": "a/b", "patch": GOLD.replace(".sh", ".go"), "PASS_TO_PASS": []}
    spec = spec_of("swe_smith", {**row, "FAIL_TO_PASS": ["TestA"]})
    text = f"{START}\n--- SKIP: TestA (0.00s)\n{END}"
    assert (judge(spec, text, strict=False).resolved, judge(spec, text, strict=True).resolved) == (True, False)


def test_results_outside_the_markers_count_only_under_official_rules():
    spec = preprocessed_spec("swe_bench_multilingual", published("swe_bench_multilingual", "gin-3227")[0])
    text = f"{START}\n{END}\n--- PASS: TestRedirectTrailingSlash (0.00s)\n"
    assert (judge(spec, text, strict=False).resolved, judge(spec, text, strict=True).resolved) == (True, False)


def test_a_java_target_test_that_throws_passes_only_under_official_rules():
    row = {"instance_id": "a", "repo": "swesmith/chinabugotech__hutool.44836454", "patch": GOLD}
    row |= {"FAIL_TO_PASS": ["a.B.c"], "PASS_TO_PASS": []}
    text = f"{START}\n[ERROR] a.B.c -- Time elapsed: 0.1 s <<< ERROR!\n{END}"
    assert judge(spec_of("swe_smith", row), text, strict=False).resolved
    assert not judge(spec_of("swe_smith", row, "strict"), text, strict=True).resolved


@slow
def test_the_tables_are_what_the_script_derives_from_the_makers_packages(tmp_path):
    official("4.1.0", "derived_tables", [str(ROOT / "scripts/derive-task-tables"), str(tmp_path)], smith=True)
    for family in ("swe_bench_multilingual", "swe_smith"):
        path = f"{family}/commands.json"
        assert (tmp_path / path).read_text() == (ROOT / "uni_agent/tasks" / path).read_text()


def commands_in(script):
    """From the line after the one that applies the tests, up to the end of the tests."""
    text = re.split(r'^EOF_\d+$|test\.patch"$', script[: script.rindex(END)], flags=re.MULTILINE)[-1]
    lines = re.sub(r"2>/tmp/swebench\S+", "2>/dev/null", text).splitlines()[:-1]
    return [line for line in lines if START not in line and "set +x" not in line]


@slow
def test_all_300_multilingual_rows_get_the_published_commands_and_parser_without_those_columns():
    rows = published("swe_bench_multilingual")
    assert len(rows) == 300
    for row in rows:
        bare = {key: value for key, value in row.items() if key not in ("eval_script", "log_parser", "image")}
        ours, theirs = (preprocessed_spec("swe_bench_multilingual", each) for each in (bare, row))
        assert theirs.script == row["eval_script"]
        assert commands_in(ours.script) == commands_in(theirs.script) != [], row["instance_id"]
        assert ours.log_format is theirs.log_format
        taken_for_tests = select(ours.gold, set(), ours.steering).tests
        assert not [path for path in taken_for_tests if not path.endswith(".feature")], row["instance_id"]


@slow
def test_smith_commands_equal_the_makers():
    rows = [{**row, "problem_statement": "."} for row in published("swe_smith")]
    moto = "getmoto__moto.694ce1f4"
    rows.append({**rows[0], "repo": f"swesmith/{moto}", "instance_id": f"{moto}.x"})
    for row, theirs in zip(rows, official("4.1.0", "smith_commands", rows, smith=True), strict=True):
        ours = preprocessed_spec("swe_smith", row).script.splitlines()[-2]
        assert ours.split(" tests/")[0] == theirs.split(" tests/")[0] and set(ours.split()) == set(theirs.split())


# What each runner prints, with N for a test's name. Random logs are made of these lines, whole and damaged.
LINES = """PASSED N|FAILED N - why|ERROR N|N PASSED|N FAILED [ 50%]|N SKIPPED (why)|N XFAIL|[gw1] PASSED N
\x1b[32mPASSED\x1b[0m N
N ... ok|N ... FAIL|N ... ERROR|N ... skipped 'why'|FAIL: N|ERROR: N (a.B)|PASS: N|pass  N|FAIL  N|skip  N
--- PASS: N (0.00s)|    --- FAIL: N (1.5s)|--- SKIP: N (0s)|FAIL\tN\t0.1s|FAIL|test N ... ok|test N ... FAILED
test N ... ignored|[ok]: N (3 ms)|[err]: N in tests/a.tcl|[skip]: N|[ignore]: N|1: [       OK ] N (0 ms)
[  FAILED  ] N (1 ms)|[  FAILED  ] N|[       OK ] N (2 ms)|[  PASSED  ] 3 tests.|[  SKIPPED ] N|  [junit] [PASS] N
[junit] [ERR] N|+ mvnd test -Dtest=N|[INFO] BUILD SUCCESS|[INFO] BUILD FAILURE|a.B > N PASSED|a.B > N|> Task N FAILED
PASSED|FAILED|  ✓ N (5 ms)|  ✓ N|  ✕ N (1 s)|  ○ N|  ✔ N (4ms)|    ✔ N|    ✖ N|  - N
  3) N| \u00d7 N 3ms| ↓ N [skipped]
 \u276f N (2 tests)| ✗ N|[PASSED] N|[FAILED] N|ok 1 N|not ok 2 N|Round (Tests\\Round)| ✘ N| ↩ N|N ....|N ..F.
A#N. = 0.01 s = .|A#N.  = 0.00 s = F|N - passed|N - failed|N - pending|  test: N:\t.: (0.1)|N: E|N:  O|N: F
[INFO] N -- Time elapsed: 0.1 s|[ERROR] N -- Time elapsed: 1 s <<< FAILURE!
a(b.C)  Time elapsed: 0 sec|  Passed N [1 ms]
  Failed N [2 ms]|1/2 Test #1: N ....   Passed  0.1 sec|2/2 Test #2: N ...   Failed|  N|    N|      N"""
NAMES = ["a", "test_b", "B.c/d", "t[x y]", "with two  spaces", "a.py::t", "x (y)", "é - z", "it. = 1", "n 5 ms "]
DOCUMENTS = [
    '<doctest>\n<TestCase name="a"><SubCase name="b">\n<Expression success="true"/></SubCase>\n'
    '<SubCase name="c"><Expression success="false"/></SubCase></TestCase></doctest>',
    '<?xml version="1.0"?>\n<testsuite name="S"><testcase name="a"/>\n<testcase classname="C" name="b"><failure/>'
    '</testcase></testsuite><?xml version="1.0"?><testsuite><testcase name="c"><skipped/></testcase></testsuite>',
    "1/2 Test #1: a .... Passed\n2/2 Test #2: b ...***Timeout\nThe following tests FAILED:\n\t 2 - b (Timeout)\nErrors",
]


def random_logs(count=700):
    chance, forms = random.Random(0), re.split(r"[|\n]", LINES)

    def line():
        text = re.sub(r"\bN\b", lambda _: chance.choice(NAMES), chance.choice(forms))
        return chance.choice([text] * 6 + [text + " ", "x " + text, text[: len(text) // 2], text + " x"])

    return [*("\n".join(line() for _ in range(20)) for _ in range(count)), *DOCUMENTS]


def compare(formats, version, question, texts, **packages):
    cases = [(name, text) for name in formats for text in texts]
    found = set()
    for (name, text), theirs in zip(cases, official(version, question, cases, **packages), strict=True):
        if theirs is not None:
            log = EvalLog(formats[name], [], [])
            log.add(f"{START}\n{text}\n{END}\n".encode())
            log.verdict()
            assert {**log.statuses, "": None} == {**theirs, "": None}, (name, text)
            found |= {name} if theirs else set()
    assert found == set(formats)


@slow
def test_the_parsers_of_other_languages_equal_those_of_swebench_5_0_2():
    formats = {name: each for name, each in PARSERS.items() if each.language != "python"}
    compare(formats, "5.0.2", "parses", [f"Starting browser\n{text}" for text in random_logs()])


@slow
def test_rebench_parsers_equal_those_of_swebench_4_1_0():
    (row,) = published("swe_rebench", "wcmatch-45")
    names = ("parse_log_pytest", "parse_log_pytest_v2", "parse_log_pytest_options")
    rows = {name: {**row, "install_config": {**row["install_config"], "log_parser": name}} for name in names}
    formats = {name: preprocessed_spec("swe_rebench", rows[name]).log_format for name in names}
    compare(formats, "4.1.0", "old_parses", random_logs(), smith=True)


@slow
def test_smith_parsers_equal_those_of_swesmith():
    table = json.loads((ROOT / "uni_agent/tasks/swe_smith/commands.json").read_text())
    repos = {entry["parser"]: repo for repo, entry in table.items() if entry["parser"]}
    assert set(repos) == set(smith.PARSERS)
    repos["mocha"] = next(repo for repo, entry in table.items() if entry["parser"] == "mocha")  # Bit's also counts
    counting = {"jasmine", "karma", "turbo", "catch2", "mocha_or_count", "node", "vitest_timed"}
    for parsers, logs in ((set(repos) - counting, random_logs()), (counting, random_summaries())):
        compare({repos[name]: smith.PARSERS[name] for name in parsers}, "4.1.0", "smith_parses", logs, smith=True)


SUMMARIES = """# specs, # failures;# spec, # failure, # pending specs;Chrome: Executed # of # SUCCESS (0.1 secs)
Executed # of # (# FAILED) (0 secs);Executed # of # (# skipped) SUCCESS;  # passing (2s);  # failing;  ✔ N (#ms);  #) N
All tests passed (# assertions in # test cases);test cases: # | # passed | # failed; Tasks:    # successful, # total
N:test:types: cache miss;N:test:types: ERROR: command finished with error;N-tests:test: ERROR: failed;✖ N (#.#ms)
 ✓ N > N #ms; ✓ N; ✗ N #ms; ✗ N; ✖ N; \u00d7 N #ms"""


def random_summaries():
    chance, forms = random.Random(0), re.split(r"[;\n]", SUMMARIES)

    def line():
        text = re.sub("#", lambda _: str(chance.choice([0, 1, 2, 12])), chance.choice(forms))
        text = re.sub(r"\bN\b", lambda _: chance.choice(NAMES), text)
        return chance.choice([text] * 6 + [text + " ", "x " + text, text + " x"])

    return ["\n".join(line() for _ in range(chance.randint(1, 8))) for _ in range(1000)]


def test_a_count_that_the_code_under_test_prints_cannot_exhaust_the_runner():
    log = EvalLog(smith.PARSERS["jasmine"], ["jasmine_spec_1"], [])
    log.add(f"{START}\n{'9' * 4000} specs, 0 failures\n{END}".encode())
    assert log.verdict().resolved and len(log.statuses) < 100_000
