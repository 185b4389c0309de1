"""The `local` provider: each sandbox is a bubblewrap process on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import os
import signal
import time
import weakref
from pathlib import Path

from uni_agent.errors import BadInput, Fault, Kind, Wrecked, as_fault
from uni_agent.sandbox.provider import Provider, ProviderConfig, SandboxSpec, Stream
from uni_agent.sandbox.providers import settings
from uni_agent.sandbox.providers.host import Resource, limits_of
from uni_agent.sandbox.providers.local import bwrap, network, usage
from uni_agent.sandbox.providers.local.cache import LocalImage
from uni_agent.sandbox.providers.local.cgroups import Cgroup, base_cgroup
from uni_agent.sandbox.providers.local.host_process import HostProcess
from uni_agent.sandbox.providers.local.images import Image, find_image, image_folder
from uni_agent.sandbox.providers.local.pipes import PipeStream
from uni_agent.sandbox.providers.local.scratch import Scratch, remove_abandoned, scratch_root
from uni_agent.sandbox.providers.watchdog import Watch, Watchdog
from uni_agent.sandbox.quoting import encode, quote
from uni_agent.sandbox.sharing import shared

STARTS_AT_ONCE = 4 * (os.cpu_count() or 1)  # if all started together, none would reach the model before the last
# Short of memory, the kernel kills a sandbox's commands first: before its process 1, and before the runner.
PROLOGUE = "echo 1000 >/proc/self/oom_score_adj; "
KILLED = 128 + signal.SIGKILL


class LocalProvider(Provider):
    grading_network = False
    caches_images = True
    is_self_hosted = True

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._scratch: Scratch | None = None
        self._folder: Path | None = None
        self._cgroup = Cgroup(0, {})
        self._bwrap: HostProcess | None = None  # it ends when the sandbox's process 1 does, and with the same status
        self._slirp: HostProcess | None = None
        self._init = 0  # the host's id of the sandbox's process 1
        self._watch: Watch | None = None
        self._stopped = False
        self._image_hold = contextlib.ExitStack()
        self._numbers = itertools.count()
        self._streams: weakref.WeakSet[PipeStream] = weakref.WeakSet()

    @classmethod
    def validate(cls, spec: SandboxSpec) -> None:
        settings.host_wait()
        if spec.network:
            network.find_slirp(os.environ.get("PATH"))
        if spec.image:
            image_folder(spec.image)
            settings.image_budget_gb()
            settings.pulls_missing_images()
        elif spec.build:
            raise BadInput("the local provider cannot build a Dockerfile. Use --set sandbox.provider=docker.")

    @classmethod
    async def preflight(cls, spec: SandboxSpec) -> None:
        trial = cls(dataclasses.replace(spec, image=None, kits=None))
        try:
            await trial._start(find_image(None), Watchdog.of(None))
        except (Fault, OSError) as error:
            fix = "" if isinstance(error, Fault) else ". Set UNI_AGENT_SANDBOX_DIR to a folder that you can write."
            raise BadInput(
                f"the local provider cannot create an isolated sandbox on this machine: {error}{fix}"
            ) from None
        finally:
            await trial.stop()

    @classmethod
    async def clean(cls, label: str | None, options: ProviderConfig) -> int:
        await asyncio.to_thread(lambda: base_cgroup().remove_abandoned())
        return await asyncio.to_thread(remove_abandoned, label)

    @classmethod
    async def clean_owner(cls, owner: str, label: str, options: ProviderConfig) -> int:
        return await cls.clean(label, options)  # which spares the folders that a living process has locked

    @classmethod
    async def cached_image(cls, spec: SandboxSpec) -> LocalImage | None:
        return LocalImage(spec.image) if spec.image else None

    async def start(self) -> None:
        if self.spec.image:
            await self._image_hold.enter_context(LocalImage(self.spec.image)).ensure()
        image, root, asked_at = find_image(self.spec.image), scratch_root(), time.monotonic()
        if not os.path.isdir(root):
            root.mkdir(parents=True, exist_ok=True)
        watchdog = Watchdog.of(root)
        async with shared("local starts", lambda: asyncio.Semaphore(STARTS_AT_ONCE)):
            await watchdog.wait_for_room(settings.host_wait(), asked_at)
            try:
                await self._start(image, watchdog)
            except OSError as error:
                raise _fault(error, Kind.SANDBOX_START, "cannot start a sandbox") from None

    async def _start(self, image: Image, watchdog: Watchdog) -> None:
        self.known_folder = None if image.rootfs else image.workdir
        self._scratch = Scratch.acquire(self.spec.label)
        self._folder = self._scratch.new_folder()
        limits = limits_of(self.spec.options, watchdog.levels())
        self._cgroup = self._scratch.cgroup.create_limited(self._folder.name, limits, self.spec.options.cpu)
        command = bwrap.command_line(self.spec, image, self._scratch, self._folder)
        command += bwrap.init_command(self.spec, image, self._cgroup, limits)
        self._bwrap = HostProcess(command, self._abort_streams, self._cgroup.entry_files)
        output = await self._bwrap.read_until(lambda output: output.endswith("ready\n"))
        if not output.endswith("ready\n"):
            message = output.strip() or "bubblewrap did not answer"
            kind = Kind.SETUP_FAILED if "execvp" in message else Kind.SANDBOX_START
            raise Fault(kind, f"{message}. {bwrap.explain(message)}")
        self._init = self._bwrap.child()
        if "cpu" not in self._cgroup.folders:
            usage.limit_cpu(self._init, self.spec.options.cpu)
        by_cgroup = {Resource.MEMORY: "memory", Resource.PROCESSES: "pids"}
        enforced = [resource for resource in Resource if by_cgroup.get(resource) not in self._cgroup.folders]
        self._watch = Watch(watchdog, limits, enforced, self._measure, self._kill)
        if self.spec.network:
            await self._connect()

    async def _connect(self) -> None:
        command = network.command_line(network.find_slirp(os.environ.get("PATH")), self._init)
        self._slirp = HostProcess(command, lambda: None)
        if not network.is_ready(output := await self._slirp.read_until(network.is_ready)):
            raise Fault(
                Kind.SANDBOX_START,
                f"slirp4netns could not set up the network: {' '.join(output.split())}. {network.HINT}",
            )

    async def _measure(self, resource: Resource) -> int:
        assert self._folder
        if "cpu" not in self._cgroup.folders:
            await asyncio.to_thread(usage.demote_if_greedy, self._init)
        return await asyncio.to_thread(usage.measure, resource, self._init, self._folder)

    async def _kill(self) -> None:
        """The kernel kills all processes of a namespace along with its process 1."""
        if self._init and self._bwrap and self._bwrap.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._init, signal.SIGKILL)

    def _abort_streams(self) -> None:
        for stream in self._streams:
            stream.abort()

    async def spawn(self, script: str) -> Stream:
        assert self._bwrap
        if self._stopped or self._bwrap.poll() is not None:
            await self.check()  # raises an exception that gives the reason
        try:
            return await self._spawn(self._bwrap, script)
        except OSError as error:
            if isinstance(error, ConnectionError):
                await self._bwrap.wait()
            await self.check()
            raise _fault(error, Kind.SANDBOX_DIED, "cannot start a process in the sandbox") from None

    async def _spawn(self, init: HostProcess, script: str) -> Stream:
        number = next(self._numbers)
        pipe = f"{self._folder}/pipes/{number}"
        with contextlib.ExitStack() as afterwards:
            for name in (f"{pipe}.in", f"{pipe}.out"):
                os.mkfifo(name, 0o600)
                afterwards.callback(os.unlink, name)
            # A named pipe opens for writing only while it has a reader, so we stand in for the process.
            afterwards.callback(os.close, os.open(f"{pipe}.in", os.O_RDONLY | os.O_NONBLOCK))
            stream = PipeStream(
                os.open(f"{pipe}.out", os.O_RDONLY | os.O_NONBLOCK),
                os.open(f"{pipe}.in", os.O_WRONLY | os.O_NONBLOCK),
            )
            self._streams.add(stream)
            await init.send(encode(f"{number} {quote(PROLOGUE + script)}\n"))
            await stream.skip_first_byte()
        return stream

    async def check(self) -> None:
        if self._stopped or not self._watch or not self._bwrap:
            raise Fault(Kind.SANDBOX_DIED, "the sandbox has been stopped")
        await self._watch.check(self._cgroup.counters())
        if (status := self._bwrap.poll()) is not None:
            raise _cause_of_death(status, self._watch)
        if self._slirp and self._slirp.poll() is not None:
            raise Fault(Kind.SANDBOX_DIED, "the sandbox lost its network: slirp4netns has ended")

    def limits_reached(self) -> list[str]:
        return self._watch.flags() if self._watch else []

    def describe_limits(self) -> str:
        assert self._watch
        cpu, by_cgroup = self.spec.options.cpu, "cpu" in self._cgroup.folders
        how = f"{f'{cpu:g} cores' if cpu else 'an equal share'} ({'cgroup' if by_cgroup else 'priority and affinity'})"
        system = f"cgroups v{self._cgroup.version}" if self._cgroup.folders else "no cgroups, so rlimits and a watchdog"
        return f"Limits ({system}): {self._watch.describe(how)}"

    async def share_kit(self, name: str) -> bool:
        return self.spec.kits is not None

    async def stop(self) -> None:
        if self._stopped:
            return
        self._stopped = True
        if self._watch:
            await self._watch.close()
        await self._kill()
        for process in filter(None, (self._bwrap, self._slirp)):
            await process.stop()
        self._image_hold.close()
        if self._scratch:
            await self._scratch.release(self._folder, self._cgroup)


def _cause_of_death(status: int, watch: Watch) -> Fault | Wrecked:
    """Nothing inside can send SIGKILL to process 1, or any signal to bubblewrap. Process 1 exits if it cannot fork."""
    if status == KILLED and Resource.MEMORY in watch.reached:
        return watch.wreck(Resource.MEMORY)
    if status == KILLED or status < 0:
        return Fault(Kind.SANDBOX_DIED, "the sandbox was killed from outside")
    if Resource.PROCESSES in watch.reached:
        return watch.wreck(Resource.PROCESSES)
    return Wrecked("sandbox_wrecked", f"the sandbox's init process (PID 1) was forced to exit, with status {status}")


def _fault(error: OSError, kind: Kind, doing: str) -> Fault:
    """A full disk is worth another attempt here, since that waits for room before it starts."""
    return Fault(Kind.HOST_EXHAUSTED if as_fault(error).kind is Kind.DISK_FULL else kind, f"{doing}: {error}")
