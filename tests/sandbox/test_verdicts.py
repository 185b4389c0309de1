"""Whole runs in which the host, a neighbour or the agent does harm. Only the agent's own harm may cost a verdict."""

import os
import shlex
import signal
import subprocess

import pytest

from tests.support.parts import ROOT, UNI_AGENT, program
from tests.support.runs import Workspace, command_row, processes_naming, replay, wait_for
from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.providers.host import MB, Resource
from uni_agent.sandbox.providers.local.provider import LocalProvider
from uni_agent.scripted import ScriptedModel
from uni_agent.tasks import Grade
from uni_agent.tasks.command import CommandTask

pytestmark = pytest.mark.slow
ORACLE = {"name": "command", "agent": {"name": "oracle"}}
FRESH = f"{__name__}:FreshlyGraded"


class FreshlyGraded(CommandTask):
    """The patch is the file `patch`, a script that runs in a fresh sandbox before `verify`."""

    graded_by_patch = True

    async def take_patch(self, sandbox):
        return (await sandbox.exec("cat patch")).output

    async def grade(self, sandbox, patch):
        if not (await sandbox.exec(getattr(self.metadata, "before_tests", ""))).ok:
            raise Fault(Kind.GRADING_FAILED, "cannot set up the tests")
        done = await sandbox.exec(f"{patch.decode()}\n{self.metadata.verify}")
        return Grade(done.ok, output=done.output)


class NoBashAtFirstGrading(LocalProvider):
    started = 0

    async def start(self):
        await super().start()
        NoBashAtFirstGrading.started += 1
        self.is_broken = self.started == 2

    async def spawn(self, script):
        return await super().spawn("exit 126" if self.is_broken else script)


class NoStartAtFirstGrading(NoBashAtFirstGrading):
    async def start(self):
        await super().start()
        if self.is_broken:
            raise Fault(Kind.SETUP_FAILED, "bwrap: execvp bash: Input/output error")


def fresh_space(folder, patch, verify="test -e done", **sandbox):
    row = command_row("a", task={"name": FRESH}, solution=f"echo {shlex.quote(patch)} >patch", verify=verify)
    return Workspace(folder, [row], {**ORACLE, "name": FRESH, "sandbox": sandbox})


def verdicts(done):
    return [(each["outcome"], each["attempts"], each["flags"]) for each in done.result["rollouts"]]


def sleeper():
    """A command that no other process has, and a function that waits for its id."""
    seconds = f"999.{os.getpid()}{int.from_bytes(os.urandom(3))}"
    return f"sleep {seconds}", lambda but=None: wait_for(lambda: set(processes_naming(f"sleep\0{seconds}")) - {but})


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("on_kill", ["exit 137", "exit 1"], ids=["seen in the status", "seen in the output"])
def test_tests_that_are_killed_from_outside_run_again(tmp_path, fresh, on_kill):
    sleep, find = sleeper()
    quiet = "exec 2>&-; " if on_kill == "exit 137" else ""
    verify = f"{quiet}{sleep}; [ $? != 137 ] || {on_kill}; test -e done"
    space = fresh_space(tmp_path, "touch done", verify)
    if not fresh:
        space.write([command_row("a", verify=verify)], ORACLE)
    run = space.start()
    os.kill(first := find().pop(), signal.SIGKILL)
    os.kill(find(but=first).pop(), signal.SIGUSR1)  # which lets the second run of the tests go on
    assert verdicts(space.finish(run)) == [("resolved", 1, ["grading_retried"])]


@pytest.mark.parametrize("provider", ["NoBashAtFirstGrading", "NoStartAtFirstGrading"])
def test_a_grading_sandbox_in_which_bash_does_not_start_is_replaced(tmp_path, provider):
    space = fresh_space(tmp_path, "touch done", provider=f"{__name__}:{provider}")
    assert verdicts(space.run()) == [("resolved", 1, ["grading_retried"])]


@pytest.mark.parametrize(
    ("script", "expected"), [("setup", ("resolved", 2, [])), ("before_tests", ("resolved", 1, ["grading_retried"]))]
)
def test_a_tasks_own_script_that_is_killed_from_outside_is_no_error(tmp_path, script, expected):
    sleep, find = sleeper()
    scripts = {"solution": "echo touch done >patch", script: f"{sleep} || exit $(($? == 138 ? 0 : 137))"}
    space = Workspace(tmp_path, [command_row("a", task={"name": FRESH}, **scripts)], {**ORACLE, "name": FRESH})
    run = space.start()
    os.kill(first := find().pop(), signal.SIGKILL)
    os.kill(find(but=first).pop(), signal.SIGUSR1)
    assert verdicts(space.finish(run)) == [expected]


@pytest.mark.parametrize(
    ("patch", "flag"),
    [
        ("kill -9 $$ $BASHPID", "tests_killed"),
        ("echo Killed", "tests_killed"),
        ("python3 -c 'b\"x\" * (300 << 20)'", "out_of_memory"),
        ("rm -f /usr/bin/bash; kill -9 $$", "sandbox_wrecked"),
    ],
)
def test_a_patch_that_harms_its_own_tests_keeps_its_verdict(tmp_path, cgroups, patch, flag):
    space = fresh_space(tmp_path, patch, sandbox_kwargs={"memory_gb": 0.1})
    assert verdicts(space.run()) == [("wrong_answer", 1, [flag])]


def test_a_grading_that_is_resumed_keeps_the_flags_of_the_agents_sandbox(tmp_path, cgroups):
    sleep, find = sleeper()
    solution = "head -c 300M /dev/zero | tail -n 1; echo : >patch"
    row = command_row("a", task={"name": FRESH}, solution=solution, verify=f"{sleep}; false")
    space = Workspace(tmp_path, [row], {**ORACLE, "name": FRESH, "sandbox": {"sandbox_kwargs": {"memory_gb": 0.1}}})
    run, first = space.start("--run-id", "r"), find().pop()
    run.send_signal(signal.SIGINT)
    assert space.finish(run).outcomes == ["pending"]
    run = space.start("--run-id", "r")
    os.kill(find(but=first).pop(), signal.SIGUSR1)
    assert verdicts(space.finish(run)) == [("wrong_answer", 1, ["out_of_memory"])]


def test_an_agent_that_harms_its_own_sandbox_gets_one_attempt(tmp_path, cgroups):
    agents = {
        "kill -9 $$": ["process_killed"],
        "echo 'kill -9 -1 $$' >helper": ["tests_killed"],
        "python3 -c 'b\"x\" * (300 << 20)'": ["out_of_memory"],
        "sh -c 'for _ in $(seq 99); do sleep 2 & done'": ["too_many_processes"],
        "for n in {1..8}; do head -c 4M /dev/zero >$n; done; sleep 999": ["out_of_disk"],
        "echo 'No space left on device. The host ran out of memory.'": [],
    }
    rows = [command_row(f"t{n}", prompt=each, verify=". ./helper; test -e done") for n, each in enumerate(agents)]
    limits = {"memory_gb": 0.1, "pids": 40, "disk_gb": 0.01}
    space = Workspace(tmp_path, rows, {"name": "command", "sandbox": {"sandbox_kwargs": limits}})
    with ScriptedModel(lambda request: replay(request.prompt)(request)) as model:
        assert verdicts(space.run(model=model)) == [("wrong_answer", 1, flags) for flags in agents.values()]


@pytest.fixture
def small_host(cgroups):
    """The command that starts a run as if on a machine with 800 MB of memory."""
    parent = cgroups.create_parent()
    host = parent.create_limited("host", {Resource.MEMORY: 800 * MB, Resource.PROCESSES: 4000}, None)
    enter = "".join(f"echo 0 >{file}; " for file in host.entry_files)
    yield ["sh", "-c", enter + 'exec "$@"', "sh", *UNI_AGENT, "run"]
    for folder in set(parent.folders.values()):
        for path, _, _ in os.walk(folder, topdown=False):
            os.rmdir(path)


@pytest.mark.parametrize(("count", "size"), [(2, 500), (40, 25)])
def test_with_default_limits_a_neighbour_cannot_take_the_hosts_memory(tmp_path, small_host, count, size):
    sleep, find = sleeper()
    greedy = f"for _ in {{1..{count}}}; do head -c {size}M /dev/zero | tail -n 1 | sleep 3 & done; wait; {sleep}; true"
    modest = f"head -c 40M /dev/zero | tail -n 1 | {{ {sleep}; [ $(wc -c) = {40 * MB} ] && touch done; }}"
    space = Workspace(tmp_path, [command_row("a", solution=greedy), command_row("b", solution=modest)], ORACLE)
    run = space.start(command=small_host)
    for pid in wait_for(lambda: len(found := find()) == 2 and found):
        os.kill(pid, signal.SIGUSR1)
    assert verdicts(space.finish(run)) == [("wrong_answer", 1, ["out_of_memory"]), ("resolved", 1, [])]


class SmallDisk:
    """A file system of 64 MB for the sandboxes, which is mounted only in the run's own namespace."""

    def __init__(self, space):
        space.sandboxes.mkdir()
        user = ["--map-root-user"] if os.geteuid() else []
        script = f"mount -t tmpfs -o size=64m x {space.sandboxes} && echo && read _"
        self.holder = subprocess.Popen([program("unshare"), "--mount", *user, "sh", "-c", script], stdin=-1, stdout=-1)
        assert self.holder.stdout.readline()
        self.filler = f"/proc/{self.holder.pid}/root{space.sandboxes}/filler"
        user = ["--user", "--preserve-credentials"] if user else []
        self.run = ["nsenter", f"--target={self.holder.pid}", "--mount", f"--wd={ROOT}", *user, *UNI_AGENT, "run"]

    def fill(self):
        subprocess.run(f"head -c 99M /dev/zero >{self.filler}", shell=True, capture_output=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.holder.communicate()


def test_with_default_limits_a_neighbour_cannot_fill_the_disk(tmp_path):
    greedy = "head -c 99M /dev/zero >large; for n in {1..99}; do head -c 1M /dev/zero >$n; sleep 0.2; done"
    modest = "for n in {1..20}; do head -c 2M /dev/zero >x || exit 0; sleep 0.1; done; touch done"
    space = Workspace(tmp_path, [command_row("a", solution=greedy), command_row("b", solution=modest)], ORACLE)
    with SmallDisk(space) as disk:
        done = space.run(command=disk.run)
    assert verdicts(done)[0] == ("wrong_answer", 1, ["out_of_disk"]) and done.outcomes[1] == "resolved"


def test_a_disk_that_others_fill_costs_an_attempt_and_holds_the_next_back(tmp_path):
    sleep, find = sleeper()
    row = command_row("a", solution=f"{sleep}; head -c 1M /dev/zero >done; true", verify="test -s done")
    space = Workspace(tmp_path, [row], ORACLE)
    with SmallDisk(space) as disk:
        run = space.start(command=disk.run)
        first = find().pop()
        disk.fill()
        os.kill(first, signal.SIGUSR1)
        assert any("New sandboxes wait" in line and "out of disk" in line for line in run.stderr)
        os.unlink(disk.filler)
        os.kill(find(but=first).pop(), signal.SIGUSR1)
        assert verdicts(space.finish(run)) == [("resolved", 2, [])]


def test_the_wait_for_room_has_a_limit(tmp_path):
    space = Workspace(tmp_path, config=ORACLE, env={"UNI_AGENT_HOST_WAIT": "1"})
    with SmallDisk(space) as disk:
        subprocess.run(["fallocate", "--length=59M", disk.filler], check=True)
        done = space.run(command=disk.run)
    assert (done.status, done.outcomes) == (1, ["pending"]) and "still after 1 s (UNI_AGENT_HOST_WAIT)" in done.err


def test_doctor_says_what_enforces_the_limits(tmp_path, enforcement):
    space = Workspace(tmp_path, config={**ORACLE, "sandbox": {"sandbox_kwargs": {"memory_gb": 2, "pids": 99}}})
    out = space.run(command=[*UNI_AGENT, "doctor"]).out
    by = {"cgroups": "cgroup", "watchdog": "watchdog"}[enforcement]
    assert f"memory 2 GB ({by}), processes 99 ({by}), disk " in out
    assert ("Limits (cgroups v" if by == "cgroup" else "Limits (no cgroups") in out
