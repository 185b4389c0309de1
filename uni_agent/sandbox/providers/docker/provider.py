"""The `docker` provider: each sandbox is one container."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import Awaitable, Callable
from typing import Annotated, Literal

from pydantic import Field, field_validator

from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.retries import retry
from uni_agent.sandbox.ownership import OWNER, RUN
from uni_agent.sandbox.provider import KITS, ProviderConfig, SandboxSpec, Stream
from uni_agent.sandbox.providers import settings
from uni_agent.sandbox.providers.cgroups import Counters
from uni_agent.sandbox.providers.container import (
    ContainerProvider,
    LabelFilter,
    finish_creation,
    main_process,
    read_all,
)
from uni_agent.sandbox.providers.docker import images
from uni_agent.sandbox.providers.docker.client import Client, has_flag
from uni_agent.sandbox.providers.docker.limits import ContainerLimits
from uni_agent.sandbox.providers.docker.transport import ENDED, WRAPPER, ProgramTransport, SocketTransport
from uni_agent.sandbox.providers.host import Resource
from uni_agent.sandbox.providers.programs import TIMEOUT
from uni_agent.sandbox.providers.watchdog import Watchdog
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sharing import shared
from uni_agent.schema import Text

STARTS_AT_ONCE = 16  # a run that is stopped must wait for these
CANNOT_FORK = (126, 254)  # how bash exits then, by its version
HOST_KITS = "/.uni-agent/host-kits"
Word = Annotated[Text, Field(pattern=r"^[^\x00]*$")]


class DockerConfig(ProviderConfig):
    pull_policy: Literal["missing", "always", "never"] = "missing"
    """When to pull an image. `always` pulls it once in each process of a run."""
    run_args: tuple[Word, ...] = ()
    """Further arguments for `docker run`. A `--network` or `--user` here replaces ours. To pass a secret, use `[-e,
    NAME]` with no value."""
    entrypoint: Word | None = None
    """A program to start in the background. The image's own entrypoint does not run."""
    command: tuple[Word, ...] | None = None
    """The arguments of `entrypoint`, or a whole command to start in the background."""
    docker_binary: Word = "docker"
    """The client program, such as `podman`."""
    container_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")] | None = None
    """The prefix of each container's name. If unset, it is `uni-agent`."""
    platform: Annotated[str, Field(pattern=r"^[a-z0-9_/]+$")] | None = None
    """Docker's `--platform`. If unset, it is `linux/amd64` for x86_64 SWE-bench images."""

    @field_validator("run_args")
    @classmethod
    def _leave_our_flags(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        for flag, key in (("--name", "container_name"), ("--entrypoint", "entrypoint"), ("--pull", "pull_policy")):
            if has_flag(words, flag):
                raise ValueError(f"may not hold {flag}. Set sandbox_kwargs.{key} instead.")
        return words


def _options(options: ProviderConfig) -> DockerConfig:
    return options if isinstance(options, DockerConfig) else DockerConfig(**options.model_dump())


class _CheckedStream:
    """An engine reports a process that the container's own limits kept from running as a broken link. This ends it."""

    def __init__(self, stream: Stream, is_own_doing: Callable[[], Awaitable[bool]]) -> None:
        self._stream, self._is_own_doing = stream, is_own_doing

    async def read(self) -> bytes:
        try:
            return await self._stream.read()
        except Fault:
            if await self._is_own_doing():
                return b""
            raise

    async def write(self, data: bytes) -> None:
        await self._stream.write(data)

    async def close(self) -> None:
        await self._stream.close()


class DockerProvider(ContainerProvider):
    Config = DockerConfig
    can_build = True
    caches_images = True
    is_self_hosted = True

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._options = _options(spec.options)
        self._client = Client(self._options.docker_binary)
        self.name = f"{self._options.container_name or 'uni-agent'}-{os.urandom(6).hex()}"
        self._transport: ProgramTransport | SocketTransport = ProgramTransport(self._client, self.name)
        self._creation: asyncio.Task[None] | None = None
        self._image_hold = contextlib.ExitStack()
        self._workdir = "/"
        self._limits: ContainerLimits | None = None
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()

    @classmethod
    def validate(cls, spec: SandboxSpec) -> None:
        super().validate(spec)
        settings.image_budget_gb()
        settings.host_wait()

    @classmethod
    async def preflight(cls, spec: SandboxSpec) -> None:
        options = _options(spec.options)
        client = await _reach(options)
        if options.run_args and not (answer := await client.run("run", "--help", *options.run_args)).ok:
            raise BadInput(f"sandbox.sandbox_kwargs.run_args: {answer.stderr.splitlines()[0]}. Correct or remove it.")

    @classmethod
    async def remove_matching(cls, label: str | None, options: ProviderConfig, matches: LabelFilter) -> int:
        client = await _reach(_options(options))
        listed = await client.run("ps", "--all", "--quiet", "--filter", f"label={RUN}" + (f"={label}" if label else ""))
        if not listed.ok:
            raise Fault(Kind.SANDBOX_START, f"cannot list containers: {listed.stderr}")
        if not listed.text:
            return 0
        row = "{{.Id}} " + " ".join(f'{{{{index .Config.Labels "{key}"}}}}' for key in (RUN, OWNER))
        found = await client.run("container", "inspect", "--format", row, *listed.text.split())
        rows = [words for line in found.text.splitlines() if len(words := line.split()) == 3]
        dead = [name for name, run, owner in rows if matches({RUN: run, OWNER: owner})]
        await asyncio.gather(*(_remove(client, name) for name in dead))
        return len(dead)

    @classmethod
    async def cached_image(cls, spec: SandboxSpec) -> images.DockerImage:
        options = _options(spec.options)
        client = Client(options.docker_binary)
        cache = images.DockerCache(client, await client.address())
        return images.DockerImage(cache, spec, options.platform, options.pull_policy)

    async def start(self) -> None:
        image = self._image_hold.enter_context(await self.cached_image(self.spec))
        if image.cache.address.startswith("unix://"):
            self._transport = SocketTransport(image.cache.address.removeprefix("unix://"), self.name)
        try:
            limits = await self._run_container(image)
        except Fault as fault:
            if not images.NO_SUCH_IMAGE.search(fault.message):
                raise
            limits = await self._run_container(image)  # it was removed since we looked, so this pulls it again
        found = await self._transport.inspect()
        if not found["State"]["Running"]:
            said = await self._client.run("logs", "--tail", "5", self.name)
            raise Fault(Kind.SETUP_FAILED, f"the container of '{image.name}' ended at once: {said.stderr or said.text}")
        self._workdir = found["Config"].get("WorkingDir") or "/"
        self._limits = limits
        await limits.start(self._kill)

    async def _run_container(self, image: images.DockerImage) -> ContainerLimits:
        await image.ensure()
        engine, is_local = await image.cache.engine(), images.is_local(image.cache.address)
        watchdog, options, asked_at = Watchdog.of(engine.folder), self._options, time.monotonic()
        async with shared("docker starts", lambda: asyncio.Semaphore(STARTS_AT_ONCE)):
            await watchdog.wait_for_room(settings.host_wait(), asked_at)
            limits = ContainerLimits(self._client, self.name, engine, options, options.run_args, self._run_builtins)
            self._creation = asyncio.create_task(self._create(image, self._flags(limits, is_local)))
            await asyncio.shield(self._creation)
        return limits

    def _flags(self, limits: ContainerLimits, is_local: bool) -> list[str]:
        spec, options = self.spec, self._options
        # With no init before it, the main process is process 1, which nothing in the container can kill.
        words = ["--name", self.name, "--user", "0", "--init=false", "--no-healthcheck", "--stop-signal", "SIGKILL"]
        words += [f"--label={key}={value}" for key, value in self.labels.items()]
        if not spec.network and not has_flag(options.run_args, "--network", "--net"):
            words += ["--network", "none"]
        words += limits.flags()
        if spec.kits and is_local and ":" not in str(kits := spec.kits.resolve()):
            kits.mkdir(parents=True, exist_ok=True)
            words += ["--volume", f"{kits}:{HOST_KITS}:ro"]
        return [*words, *options.run_args]

    async def _create(self, image: images.DockerImage, flags: list[str]) -> None:
        program, *arguments = main_process(self.spec.lifetime)
        arguments += [*filter(None, [self._options.entrypoint]), *(self._options.command or ())]
        words = ["run", "--detach", "--pull", "never", *image.platform_flags, *flags, "--entrypoint", program]
        answer = await self._client.run(*words, image.name, *arguments)
        if "executable file" in answer.stderr and not answer.ok:
            raise Fault(Kind.SETUP_FAILED, f"image '{image.name}' needs bash and coreutils: {answer.stderr}")
        if not answer.ok:
            image.forget()  # the image may have been pruned since we looked
            raise Fault(images.start_kind(answer.stderr), f"the container did not start: {answer.stderr}")

    async def spawn(self, script: str) -> Stream:
        assert self._limits
        command = self._limits.command(["bash", "-c", WRAPPER, self._limits.prologue() + script, self._workdir])
        try:
            stream = await self._transport.execute(command)
        except Fault:
            await self.check()  # raises an exception that gives the reason
            if self._limits.watch and Resource.PROCESSES in self._limits.watch.reached:
                raise self._limits.watch.wreck(Resource.PROCESSES) from None
            raise
        self._streams.add(stream)
        return _CheckedStream(stream, self._is_own_doing)

    async def _run_builtins(self, script: str) -> str:
        """Run a script as one process, without the pipeline that `spawn` puts around it."""
        return await read_all(await self._transport.execute(["bash", "-c", f"{script}\necho {ENDED.decode()} >&2"]))

    async def _is_own_doing(self) -> bool:
        """Whether a stream broke because the container is out of processes, or was ended for passing a limit."""
        try:
            await self.check()
        except Wrecked:
            return True
        return Resource.PROCESSES.flag in self.limits_reached()

    async def _kill(self) -> None:
        await self._client.run("kill", self.name)

    async def check(self) -> None:
        state = (await self._transport.inspect())["State"]
        is_running = state["Running"] and not state.get("Paused")
        if self._limits and self._limits.watch:
            await self._limits.watch.check(await self._limits.counters() if is_running else Counters())
        if is_running:
            return
        if state.get("OOMKilled") and state["ExitCode"] == 137:
            raise Wrecked("out_of_memory", "the container ran out of memory")
        if state["ExitCode"] in CANNOT_FORK:
            raise Wrecked(Resource.PROCESSES.flag, "the container's main process could not start another process")
        if state["Status"] == "exited" and state["ExitCode"] == 0:
            raise Fault(Kind.SANDBOX_DIED, f"the container's lifetime of {self.spec.lifetime:.0f} s is over")
        raise Fault(Kind.SANDBOX_DIED, f"the container was stopped from outside: it is {state['Status']}")

    def limits_reached(self) -> list[str]:
        return self._limits.watch.flags() if self._limits and self._limits.watch else []

    def describe_limits(self) -> str:
        return self._limits.describe() if self._limits else ""

    async def share_kit(self, name: str) -> bool:
        """A daemon in a virtual machine, or outside our own container, may have mounted an empty folder."""
        source, target = quote(f"{HOST_KITS}/{name}"), quote(f"{KITS}/{name}")
        return await self.succeeds(f"ls {source}/ && mkdir -p {KITS} && ln -sfn {source} {target}")

    async def stop(self) -> None:
        with self._image_hold:
            creation, self._creation = self._creation, None
            await finish_creation(creation, 2 * TIMEOUT)
            if self._limits and self._limits.watch:
                await self._limits.watch.close()
            await asyncio.gather(*(stream.close() for stream in list(self._streams)))
            await self._transport.close()
            if creation:
                await _remove(self._client, self.name)


async def _reach(options: DockerConfig) -> Client:
    client = Client(options.docker_binary)
    client.require()
    if not (answer := await client.run("version", timeout=60)).ok:
        raise BadInput(
            f"`{client.program}` cannot reach its daemon: {answer.stderr} Start Docker or Podman's service, "
            "check DOCKER_HOST and that you may use its socket, or use --set sandbox.provider=local."
        )
    return client


async def _remove(client: Client, container: str) -> None:
    async def remove() -> None:
        answer = await client.run("rm", "--force", "--volumes", container)
        if not answer.ok and "no such container" not in answer.stderr.lower():
            raise Fault(Kind.SANDBOX_DIED, f"cannot remove container {container}: {answer.stderr}")

    await retry(remove, tries=3, first=1)
