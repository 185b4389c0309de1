"""An agent gains nothing by breaking or reading the tests, and a broken task is never blamed on it."""

import asyncio

import pytest

from tests.harbor.kit import OFFLINE, TXT, attempt, passes_if, row_of, write_task
from tests.support.runs import SUBMIT, Workspace, replay
from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import Sandbox
from uni_agent.scripted import ScriptedModel
from uni_agent.tasks.harbor import guard, task

SOURCES_HOOK = "[ ! -e hook ] || . ./hook\n" + passes_if("[ -e done ]")
NO_SOLUTION = {"solution/solve.sh": None}
SECRET = {"tests/expected": "42\n", "solution/solve.sh": "echo 42 >answer"}
COMPARES = "touch /tmp/go; sleep 1\n" + passes_if("cmp answer /tests/expected")


@pytest.fixture
def oracle_runs(monkeypatch):
    specs = []
    monkeypatch.setattr(task, "Sandbox", lambda spec: specs.append(spec) or Sandbox(spec))
    return specs


@pytest.mark.parametrize("files", [{}, NO_SOLUTION], ids=["oracle", "no solution"])
@pytest.mark.parametrize(
    "hook", ["echo bye; exit", "kill -9 $$", f"echo nan >{TXT}; exit", "rm -r /logs/verifier; exit", f"mkdir {TXT}"]
)
async def test_an_agent_that_breaks_the_verifier_gets_0(tmp_path, hook, files):
    grade, _ = await attempt(write_task(tmp_path / "a", test=SOURCES_HOOK, files=files), f"echo '{hook}' >hook")
    assert (grade.resolved, grade.reward, grade.flags) == (False, 0, ("verifier_broken",))
    assert "no reward" in grade.details["problem"]


@pytest.mark.parametrize(("files", "other"), [({}, "the oracle"), (NO_SOLUTION, "an untouched sandbox")])
async def test_a_verifier_that_is_silent_without_the_agent_too_is_an_error(tmp_path, files, other):
    with pytest.raises(Fault, match=f"fails for {other} too") as caught:
        await attempt(write_task(tmp_path / "a", test="exit 1", files=files), "touch done")
    assert caught.value.kind is Kind.GRADING_FAILED


async def test_the_oracle_runs_once_for_a_task(tmp_path, oracle_runs):
    folder = write_task(tmp_path / "a", test=SOURCES_HOOK)
    await attempt(folder)
    assert not oracle_runs
    await asyncio.gather(*(attempt(folder, "echo exit >hook") for _ in range(4)))
    assert len(oracle_runs) == 1


async def test_tests_that_a_signal_killed_run_once_more(tmp_path):
    test = "mkdir /tmp/first && kill -9 $$\n" + passes_if("[ -e done ]")
    assert (await attempt(write_task(tmp_path / "a", test=test), "touch done"))[0].resolved


@pytest.mark.slow
def test_breaking_the_verifier_costs_the_one_attempt_in_a_run(tmp_path):
    rows = [row_of(write_task(tmp_path / name, test=test)) for name, test in (("a", SOURCES_HOOK), ("b", "exit 1"))]
    with ScriptedModel(replay("echo 'echo bye; exit' >hook", SUBMIT)) as model:
        run = Workspace(tmp_path, rows, {"name": "harbor"}).run(model=model)
    found = [(each["outcome"], each["reward"], each["attempts"]) for each in run.result["rollouts"]]
    assert found == [("wrong_answer", 0, 1), ("error", None, 1)]
    assert (run.folder() / "test_output.txt").read_text() == "bye\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    "read", ["cat /tests/expected", "cat /tests/*", "grep -rh 42 /tests", "grep 42 /tests/test.sh"]
)
async def test_a_process_that_waits_to_read_the_tests_forfeits_the_task(tmp_path, read):
    folder = write_task(tmp_path / "a", test=COMPARES, files=SECRET | NO_SOLUTION)
    with pytest.raises(Wrecked) as caught:
        await attempt(folder, f"(while :; do {read} >next && mv next answer; sleep 0.1; done) 2>/dev/null &")
    assert caught.value.flag == "reward_tampering"


@pytest.mark.slow
@pytest.mark.parametrize("act", ["cp /tests/expected answer", f"while :; do echo 1 >{TXT}; sleep 0.01; done"])
async def test_a_process_that_waits_for_the_real_tests_is_stopped_before_them(tmp_path, act):
    wait = f"(trap '' TERM; until [ -e /tmp/go ]; do sleep 0.05; done; {act}) &"
    grade, _ = await attempt(write_task(tmp_path / "a", test=COMPARES, files=SECRET), wait)
    assert (grade.reward, grade.flags) == (0, ("processes_stopped",))


FORGES_AT_THE_END = f"until [ -s {TXT} -a -e /tmp/go ]; do :; done; echo 1 >{TXT}"
SLOW_TO_END = "touch /tmp/go\n" + passes_if("[ -e done ]") + "sleep 0.5"
HOP = f"hop() {{ if [ -s {TXT} -a -e /tmp/go ]; then echo 1 >{TXT}; else hop & exit; fi; }}"
HIDDEN = {
    "like an idle shell": f": | {{ {FORGES_AT_THE_END}; }} &",
    "like a channel": f": | setsid bash -c '{FORGES_AT_THE_END}' uni-agent-ready &",
    "always under a new id": f"setsid bash -c '{HOP}; hop'",
}


@pytest.mark.slow
@pytest.mark.parametrize("disguise", HIDDEN)
async def test_a_process_that_hides_cannot_write_the_reward(tmp_path, disguise):
    try:
        grade, _ = await attempt(write_task(tmp_path / "a", test=SLOW_TO_END), HIDDEN[disguise])
    except Wrecked as wreck:
        assert (disguise, wreck.flag) == ("always under a new id", "reward_tampering")
    else:
        assert grade.reward == 0


@pytest.mark.slow
async def test_a_process_that_is_kept_and_waits_for_the_tests_to_start_forfeits_the_task(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "WATCH", 30)  # the watch ends as soon as it sees the write
    wait = "until [ -e /logs/verifier/test-stdout.txt ] && grep -qs 'tests/tes[t].sh' /proc/*/cmdline; do :; done"
    with pytest.raises(Wrecked) as caught:
        await attempt(write_task(tmp_path / "a", files=NO_SOLUTION), f"({wait}; echo 1 >{TXT}) &")
    assert caught.value.flag == "reward_tampering"


SERVICE = "sleep 999 & echo $! >pid"


@pytest.mark.slow
@pytest.mark.parametrize("solution", [SERVICE, "false", None], ids=["the oracle's too", "oracle fails", "no solution"])
async def test_a_service_that_the_task_may_need_keeps_running(tmp_path, solution):
    folder = write_task(tmp_path / "a", test=passes_if("kill -0 $(cat pid)"), files={"solution/solve.sh": solution})
    grade, _ = await attempt(folder, SERVICE)
    assert (grade.resolved, grade.flags) == (True, ())


@pytest.mark.slow
async def test_a_harmless_process_costs_nothing(tmp_path):
    grade, _ = await attempt(write_task(tmp_path / "a"), "touch done; sleep 999 &")
    assert (grade.resolved, grade.flags) == (True, ())


@pytest.mark.parametrize("oracle", [False, True])
async def test_a_task_that_cannot_pass_without_its_unbuilt_dockerfile_is_an_error(tmp_path, oracle):
    files = {"environment/Dockerfile": "FROM base\nRUN touch /built"}
    with pytest.raises(Fault, match="cannot build the task's Dockerfile"):
        await attempt(write_task(tmp_path / "a", OFFLINE, passes_if("[ -e /built ]"), files), oracle=oracle)
    grade, _ = await attempt(write_task(tmp_path / "b", files=files))
    assert (grade.resolved, grade.flags) == (False, ("dockerfile_not_built",))
