"""The limits of a local sandbox. Each greedy command stops by itself at a small size, should a limit not hold."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import processes_naming, wait_for
from uni_agent.errors import Fault, Kind, Wrecked
from uni_agent.sandbox import ProviderConfig, Sandbox, SandboxSpec
from uni_agent.sandbox.providers import watchdog
from uni_agent.sandbox.providers.cgroups import Counters
from uni_agent.sandbox.providers.host import GB, MB, Level, Resource, limits_of
from uni_agent.sandbox.shell import Shell

HOLD_20_MB = "python3 -c 'import time; x = b\"x\" * (20 << 20); time.sleep(99)'"
HOLD_DELETED = "for n in {1..8}; do exec {f}>x; rm x; head -c 4M /dev/zero >&$f; done; sleep 99 &"
FILL_PROCESSES = """import contextlib, subprocess, time
started = []
while len(started) < 99:
    with contextlib.suppress(OSError):
        started.append(subprocess.Popen(['sleep', '999']))
    time.sleep(0.001)"""
GREEDY = {
    "one large process": ({"memory_gb": 0.06}, "out_of_memory", "head -c 200M /dev/zero | tail -n 1 | sleep 99 &"),
    "many small ones": ({"memory_gb": 0.06}, "out_of_memory", f"for _ in {{1..8}}; do {HOLD_20_MB} & done"),
    "shared memory": ({"memory_gb": 0.06}, "out_of_memory", "head -c 99M /dev/zero >/dev/x"),
    "processes": ({"pids": 30}, "too_many_processes", "sh -c 'for _ in $(seq 99); do sleep 99 & done'"),
    "files": ({"disk_gb": 0.01}, "out_of_disk", "for n in {1..8}; do head -c 4M /dev/zero >/tmp/$n; done"),
    "empty files": ({"disk_gb": 0.004}, "out_of_disk", "touch {1..2000}"),
    "deleted files": ({"disk_gb": 0.01}, "out_of_disk", HOLD_DELETED),
}  # fmt: skip


def spec(**limits):
    return SandboxSpec(options=ProviderConfig(**limits))


async def limits_reached(sandbox):
    """Wait until the sandbox has reached a limit. A fault would fail the test."""
    async with asyncio.timeout(120):
        while not sandbox.provider.limits_reached():
            await asyncio.sleep(0.05)
            with contextlib.suppress(Wrecked):
                await sandbox.provider.check()
    return sandbox.provider.limits_reached()


@pytest.mark.slow
@pytest.mark.parametrize("name", GREEDY)
async def test_a_greedy_sandbox_reaches_its_own_limit_and_spares_its_neighbour(name, enforcement):
    limits, flag, command = GREEDY[name]
    if (name, enforcement) == ("one large process", "watchdog"):  # an rlimit refuses the memory at once
        async with Sandbox(spec(**limits)) as sandbox:
            assert "MemoryError" in (await sandbox.exec("ulimit -d unlimited; python3 -c 'bytearray(200 << 20)'")).text
        return
    async with Sandbox(spec(**limits)) as greedy, Sandbox(spec(**limits)) as neighbour:
        with contextlib.suppress(Wrecked):
            await greedy.exec(command)
        assert await limits_reached(greedy) == [flag]
        assert (await neighbour.exec("head -c 1M /dev/zero >x")).ok
        await neighbour.check()
        assert neighbour.provider.limits_reached() == []


async def test_an_agent_sees_that_it_reached_a_limit_and_can_go_on(cgroups):
    async with Sandbox(spec(memory_gb=0.05, disk_gb=0.01)) as sandbox:
        shell = Shell(sandbox)
        for command, status in (("python3 -c 'b\"x\" * (99 << 20)'", 137), ("head -c 30M /dev/zero >x", 153)):
            assert (await shell.run(command, timeout=120, limit=999)).status == status
        assert (await shell.run("rm x; echo fine", timeout=120, limit=999)).output == b"fine\n"
        await sandbox.check()


@pytest.mark.slow
async def test_a_sandbox_far_over_its_disk_limit_is_ended_in_mid_command():
    async with Sandbox(spec(disk_gb=0.01)) as sandbox:
        with pytest.raises(Wrecked, match=r"its limit is 0.01 GB \(sandbox_kwargs.disk_gb\)"):
            await Shell(sandbox).run(f"{GREEDY['files'][2]}; sleep 999", timeout=120, limit=999)


@pytest.mark.slow
async def test_a_sandbox_that_can_start_no_process_is_wrecked(cgroups):
    async with Sandbox(spec(pids=20)) as sandbox:
        await sandbox.exec(f'python3 -c "{FILL_PROCESSES}" &')
        await limits_reached(sandbox)
        with pytest.raises(Wrecked) as wreck:
            await sandbox.exec("true")
    assert wreck.value.flag == "too_many_processes"


def cgroup_of(sandbox, controller):
    return sandbox.provider._cgroup.folders[controller]


async def test_a_process_killed_for_the_hosts_memory_is_a_fault(cgroups):
    async with Sandbox(spec(memory_gb=1)) as sandbox:
        limit = "memory.limit_in_bytes" if cgroups.version == 1 else "memory.max"
        (cgroup_of(sandbox, "memory").parent / limit).write_text(str(50 * MB))  # our own group stands for the host
        assert (await sandbox.exec("python3 -c 'b\"x\" * (99 << 20)'")).status == 137
        with pytest.raises(Fault, match="the host ran out of memory") as fault:
            await sandbox.provider.check()
    assert fault.value.policy.retry


async def test_the_cpu_is_shared_by_sandbox_and_the_cgroups_go_with_it(cgroups):
    async with Sandbox(spec(cpu=0.5)) as one, Sandbox(spec()) as other:
        mine, theirs = cgroup_of(one, "cpu"), cgroup_of(other, "cpu")
        quota, weight = ("cpu.cfs_quota_us", "cpu.shares") if cgroups.version == 1 else ("cpu.max", "cpu.weight")
        assert mine.parent == theirs.parent and mine.parent.parent == cgroups.folders["cpu"]
        assert (mine / weight).read_text() == (theirs / weight).read_text()
        assert (mine / quota).read_text().split()[0] == "50000"
        inside = (await one.exec("cat /proc/self/cgroup /proc/self/oom_score_adj")).text
        assert f"{mine.parent.name}/{mine.name}\n" in inside and inside.endswith("\n1000\n")
    assert not mine.parent.exists()


@pytest.mark.slow
async def test_without_cgroups_a_sandbox_that_spins_gets_the_lowest_priority(monkeypatch):
    monkeypatch.setenv("UNI_AGENT_CGROUPS", "off")
    async with Sandbox(spec(cpu=1)) as sandbox:
        assert (await sandbox.exec("nproc")).text == "1\n"
        script = f"""for _ in {{0..{os.cpu_count()}}}; do while :; do :; done & done
        until [ $(cut -d' ' -f19 /proc/$!/stat) = 19 ]; do sleep 0.1; done"""
        assert (await sandbox.exec(script, timeout=120)).ok


def test_the_cgroups_of_a_killed_process_are_cleaned(cgroups, tmp_path):
    code = """import asyncio, os
from uni_agent.sandbox import Sandbox, SandboxSpec
async def main():
    sandbox = await Sandbox(SandboxSpec()).__aenter__()
    print(sandbox.provider._cgroup.folders["pids"], flush=True)
    os.kill(os.getpid(), 9)
asyncio.run(main())"""
    env = {**os.environ, "UNI_AGENT_SANDBOX_DIR": str(tmp_path)}
    left = Path(subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True).stdout.strip())
    assert left.parent.name.startswith("uni-agent.")
    wait_for(lambda: cgroups.remove_abandoned() or not left.parent.exists())


async def test_only_a_kill_from_outside_makes_a_sandboxs_death_a_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("UNI_AGENT_SANDBOX_DIR", str(tmp_path))
    async with Sandbox(spec()) as sandbox:
        with contextlib.suppress(Wrecked):
            await sandbox.exec("for name in INT TERM HUP KILL SEGV; do kill -$name 1; done")
            await sandbox.check()
    async with Sandbox(spec()) as sandbox:
        os.kill(*processes_naming(str(tmp_path)), signal.SIGKILL)
        with pytest.raises(Fault, match="killed from outside"):
            await sandbox.exec("sleep 999")


@pytest.mark.slow
async def test_bash_that_never_started_is_a_fault(monkeypatch):
    async with Sandbox(spec()) as sandbox:
        spawn = sandbox.provider.spawn
        monkeypatch.setattr(sandbox.provider, "spawn", lambda script: spawn("exit 126"))
        with pytest.raises(Fault) as fault:
            await sandbox.exec("true")
    assert fault.value.kind is Kind.SANDBOX_START


@pytest.mark.parametrize(
    ("memory", "disk_free", "disk", "wanted"),
    [(512, 900, 2000, (8, 16)), (16, 20, 500, (4, 5)), (4, 0.5, 500, (2, 1)), (1, 1, 1, (0.5, 0.25))],
)
def test_the_default_limits_follow_the_hosts_size(memory, disk_free, disk, wanted):
    levels = [Level(Resource.MEMORY, 0, memory * GB), Level(Resource.DISK, int(disk_free * GB), disk * GB)]
    limits = limits_of(ProviderConfig(), {level.resource: level for level in levels})
    assert (limits[Resource.MEMORY] / GB, limits[Resource.DISK] / GB) == wanted


@pytest.mark.parametrize(("ooms", "is_own"), [(0, False), (2, True)])
def test_cgroups_v2_say_whose_memory_ran_out(ooms, is_own):
    events = f"low 0\nhigh 0\nmax 9\noom {ooms}\noom_kill 1\noom_group_kill 0\n"
    counters = Counters.parse({"memory.events": events, "memory.max": "max\n", "pids.events": "max 0\n"})
    assert counters == Counters(oom_kills=1, reached_memory_limit=is_own)


@pytest.mark.slow
async def test_a_fast_writer_is_measured_because_the_disk_loses_space(monkeypatch):
    monkeypatch.setattr(watchdog, "ROUTINE_AFTER", 999)
    async with Sandbox(spec(disk_gb=0.01)) as sandbox:
        with pytest.raises(Wrecked, match="out of disk"):
            await sandbox.exec("for n in {1..25}; do head -c 4M /dev/zero >$n; sleep 0.1; done; sleep 999", timeout=120)
