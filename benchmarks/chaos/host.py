"""The faults on the host: real signals to the driver, and to the sandboxes and tests that it started.

A command waits at a checkpoint, which is a `sleep` whose argument no other process has, until the host has struck. So
no fault depends on timing.
"""

import asyncio
import contextlib
import os
import secrets
import signal
from collections import Counter
from pathlib import Path

from benchmarks.chaos import plan
from tests.support.runs import processes_naming
from uni_agent.sandbox.providers.local.provider import LocalProvider

SIGNALS = dict(zip(plan.KILL_TESTS, (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP), strict=False))
GO_ON = signal.SIGUSR1


class Provider(LocalProvider):
    """`local`, but bash does not start in the next sandbox of an image that has been given a file `no-bash`."""

    has_bash = True

    async def start(self):
        with contextlib.suppress(FileNotFoundError):
            Path(os.environ["UNI_AGENT_IMAGES"], self.spec.image or "", "no-bash").unlink()
            self.has_bash = False
        await super().start()

    async def spawn(self, script):
        return await super().spawn(script if self.has_bash else "exit 126")


class Host:
    def __init__(self, cases, images, wait, is_calm):
        self._cases, self._images, self._wait, self.is_calm = cases, images, wait, is_calm
        self._seconds = f"9999.{secrets.randbelow(10**12):012}"  # followed by the case's number
        self._faults = {} if is_calm else {case.number: case.host_fault for case in cases}
        self.struck = Counter()
        self.launches = 0
        self.interrupted_at = {}  # by the name of the case whose grading was cut off, the number of that launch

    def checkpoint(self, case, in_command):
        """Bash that waits for the host. As a test runner does, it fails if killed, and has a line of dots open."""
        if case.host_fault in (None, plan.NO_BASH) or in_command != (case.host_fault in plan.IN_COMMAND):
            return ":"
        return f"printf ...; sleep {self._seconds}{case.number}; [ $? = {128 + GO_ON} ] || exit 1"

    def before_grading(self, case):
        if self._faults.get(case.number) == plan.NO_BASH:
            self.struck[self._faults.pop(case.number)] += 1
            (self._images / case.name / "no-bash").touch()

    async def attend(self, driver):
        """Serve one launch's checkpoints until it ends. Returns whether it was interrupted."""
        self.launches += 1
        for unused in self._images.glob("*/no-bash"):  # it would now hit an agent's sandbox
            unused.unlink()
        served, interrupted = set(), False
        while driver.poll() is None:
            waiting = set(await asyncio.to_thread(processes_naming, f"sleep\0{self._seconds}"))
            for pid in waiting - served:
                with contextlib.suppress(OSError, ValueError):  # its sandbox has ended meanwhile
                    # After a Ctrl-C the other checkpoints keep their faults for the next launch.
                    interrupted = interrupted or await self._strike(pid, driver) == plan.INTERRUPT
            served = waiting  # and no earlier ones, since ids are used again
            await asyncio.sleep(0.1)
        return interrupted

    async def _strike(self, pid, driver):
        number = int(Path(f"/proc/{pid}/cmdline").read_text().partition(self._seconds)[2].rstrip("\0"))
        if fault := self._faults.pop(number, None):
            self.struck[fault] += 1
        if fault in SIGNALS:
            os.kill(pid, SIGNALS[fault])
            if signal.getsignal(SIGNALS[fault]) == signal.SIG_IGN:  # as under nohup, which sandboxes inherit
                os.kill(pid, signal.SIGKILL)
        elif fault in plan.KILL_TESTS:
            os.kill(int(_status(pid, "PPid")), signal.SIGKILL)
        elif fault == plan.KILL_TESTS_AND_SANDBOX:
            self._faults[number] = plan.KILL_GRADING_SANDBOX
            os.kill(pid, signal.SIGKILL)
        elif fault in (plan.KILL_AGENTS_SANDBOX, plan.KILL_GRADING_SANDBOX):
            while _status(pid, "NSpid") != "1":
                pid = int(_status(pid, "PPid"))
            os.kill(pid, signal.SIGKILL)
        elif fault == plan.INTERRUPT:
            self.interrupted_at[self._cases[number].name] = self.launches
            driver.send_signal(signal.SIGINT)
        else:
            if fault:
                await self._freeze(driver)
            os.kill(pid, GO_ON)
        return fault

    async def _freeze(self, driver):
        driver.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(self._wait)
        finally:
            driver.send_signal(signal.SIGCONT)
        await asyncio.sleep(self._wait / 6)  # time for a driver that wrongly finds a limit passed to act on it


def _status(pid, key):
    """The last value of a line of /proc/PID/status."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith(f"{key}:")).split()[-1]
