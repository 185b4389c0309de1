"""The `docker` provider: each sandbox is one container."""

from __future__ import annotations

import asyncio
import functools
import os
import weakref
from collections.abc import Hashable
from typing import Annotated, Literal

from pydantic import Field, field_validator

from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.retries import retry
from uni_agent.sandbox.image_map import DEFAULT_IMAGE, platform_of
from uni_agent.sandbox.ownership import OWNER, RUN
from uni_agent.sandbox.provider import KITS, ProviderConfig, SandboxSpec, Stream
from uni_agent.sandbox.providers.container import ContainerProvider, LabelFilter, finish_creation, main_process
from uni_agent.sandbox.providers.docker import images
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.docker.transport import WRAPPER, ProgramTransport, SocketTransport
from uni_agent.sandbox.providers.programs import TIMEOUT
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sharing import forget, once, shared
from uni_agent.schema import Text

STARTS_AT_ONCE = 16  # a run that is stopped must wait for these
HOST_KITS = "/.uni-agent/host-kits"
Word = Annotated[Text, Field(pattern=r"^[^\x00]*$")]


class DockerConfig(ProviderConfig):
    pull_policy: Literal["missing", "always", "never"] = "missing"
    run_args: tuple[Word, ...] = ()
    entrypoint: Word | None = None
    command: tuple[Word, ...] | None = None
    docker_binary: Word = "docker"
    container_name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")] | None = None
    platform: Annotated[str, Field(pattern=r"^[a-z0-9_/]+$")] | None = None

    @field_validator("run_args")
    @classmethod
    def _leave_our_flags(cls, words: tuple[str, ...]) -> tuple[str, ...]:
        for flag, key in (("--name", "container_name"), ("--entrypoint", "entrypoint"), ("--pull", "pull_policy")):
            if _has_flag(words, flag):
                raise ValueError(f"may not hold {flag}. Set sandbox_kwargs.{key} instead.")
        return words


def _has_flag(words: tuple[str, ...], *flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in words)


def _options(options: ProviderConfig) -> DockerConfig:
    return options if isinstance(options, DockerConfig) else DockerConfig(**options.model_dump())


class DockerProvider(ContainerProvider):
    Config = DockerConfig
    can_build = True

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._options = _options(spec.options)
        self._client = Client(self._options.docker_binary)
        self.name = f"{self._options.container_name or 'uni-agent'}-{os.urandom(6).hex()}"
        self._transport: ProgramTransport | SocketTransport = ProgramTransport(self._client, self.name)
        self._creation: asyncio.Task[None] | None = None
        self._image_key: Hashable = None
        self._workdir = "/"
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()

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

    async def start(self) -> None:
        address = await self._client.address()
        if address.startswith("unix://"):
            self._transport = SocketTransport(address.removeprefix("unix://"), self.name)
        is_local = address.startswith("unix://") or not (address or os.environ.get("CONTAINER_HOST"))
        image, platform = await self._image(address)
        async with shared("docker starts", lambda: asyncio.Semaphore(STARTS_AT_ONCE)):
            self._creation = asyncio.create_task(self._create(image, [*platform, *self._flags(is_local)]))
            await asyncio.shield(self._creation)
        found = await self._transport.inspect()
        if not found["State"]["Running"]:
            said = await self._client.run("logs", "--tail", "5", self.name)
            raise Fault(Kind.SETUP_FAILED, f"the container of '{image}' ended at once: {said.stderr or said.text}")
        self._workdir = found["Config"].get("WorkingDir") or "/"

    async def _image(self, address: str) -> tuple[str, list[str]]:
        """Pull or build the image unless the daemon has it. Returns its name and the flags for its platform."""
        image, files = self.spec.image or DEFAULT_IMAGE, None if self.spec.image else self.spec.build
        wanted = self._options.platform or platform_of(image)
        platform = ["--platform", wanted] if wanted else []
        if files:
            image = images.build_tag(files, platform)
            fetch = functools.partial(images.build, self._client, files, platform)
        else:
            fetch = functools.partial(images.pull, self._client, image, platform, self._options.pull_policy)
        self._image_key = "docker image", address, self.spec.label, image, wanted
        await once(self._image_key, fetch)
        return image, platform

    def _flags(self, is_local: bool) -> list[str]:
        spec, options = self.spec, self._options
        # With no init before it, the main process is process 1, which nothing in the container can kill.
        words = ["--name", self.name, "--user", "0", "--init=false", "--no-healthcheck", "--stop-signal", "SIGKILL"]
        words += [f"--label={key}={value}" for key, value in self.labels.items()]
        if not spec.network and not _has_flag(options.run_args, "--network", "--net"):
            words += ["--network", "none"]
        if options.memory_gb:
            words += [f"--{flag}={int(options.memory_gb * (1 << 30))}" for flag in ("memory", "memory-swap")]
        if options.cpu:
            words += [f"--cpus={options.cpu:g}"]
        if spec.kits and is_local and ":" not in str(kits := spec.kits.resolve()):
            kits.mkdir(parents=True, exist_ok=True)
            words += ["--volume", f"{kits}:{HOST_KITS}:ro"]
        return [*words, *options.run_args]

    async def _create(self, image: str, flags: list[str]) -> None:
        program, *arguments = main_process(self.spec.lifetime)
        arguments += [*filter(None, [self._options.entrypoint]), *(self._options.command or ())]
        words = ["run", "--detach", "--pull", "never", *flags, "--entrypoint", program, image, *arguments]
        answer = await self._client.run(*words)
        if "executable file" in answer.stderr and not answer.ok:
            raise Fault(Kind.SETUP_FAILED, f"image '{image}' needs bash and coreutils: {answer.stderr}")
        if not answer.ok:
            forget(self._image_key)  # the image may have been pruned since we looked
            raise Fault(images.start_kind(answer.stderr), f"the container did not start: {answer.stderr}")

    async def spawn(self, script: str) -> Stream:
        try:
            stream = await self._transport.execute(["bash", "-c", WRAPPER, script, self._workdir])
        except Fault:
            await self.check()  # raises a fault that gives the reason
            raise
        self._streams.add(stream)
        return stream

    async def check(self) -> None:
        state = (await self._transport.inspect())["State"]
        if state["Running"] and not state.get("Paused"):
            return
        if state.get("OOMKilled") and state["ExitCode"] == 137:
            raise Wrecked("out_of_memory", "the container ran out of memory")
        if state["Status"] == "exited" and state["ExitCode"] == 0:
            raise Fault(Kind.SANDBOX_DIED, f"the container's lifetime of {self.spec.lifetime:.0f} s is over")
        raise Fault(Kind.SANDBOX_DIED, f"the container was stopped from outside: it is {state['Status']}")

    async def share_kit(self, name: str) -> bool:
        """A daemon in a virtual machine, or outside our own container, may have mounted an empty folder."""
        source, target = quote(f"{HOST_KITS}/{name}"), quote(f"{KITS}/{name}")
        return await self.succeeds(f"ls {source}/ && mkdir -p {KITS} && ln -sfn {source} {target}")

    async def stop(self) -> None:
        creation, self._creation = self._creation, None
        await finish_creation(creation, 2 * TIMEOUT)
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
