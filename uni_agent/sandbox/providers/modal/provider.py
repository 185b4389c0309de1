"""The `modal` provider: each sandbox is one `modal.Sandbox`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from uni_agent.errors import BadInput, Fault, Kind, Wrecked
from uni_agent.retries import retry
from uni_agent.sandbox.build_context import context_folder, context_hash
from uni_agent.sandbox.image_map import DEFAULT_IMAGE
from uni_agent.sandbox.ownership import RUN
from uni_agent.sandbox.provider import KITS, ProviderConfig, SandboxSpec, Stream
from uni_agent.sandbox.providers import cloud, settings
from uni_agent.sandbox.providers.container import SERIAL, ContainerProvider, LabelFilter, finish_creation, main_process
from uni_agent.sandbox.providers.modal import kits
from uni_agent.sandbox.providers.modal.config import ModalConfig, check_timeout, create_arguments, modal_options
from uni_agent.sandbox.providers.modal.sdk import TOKENS, BuildFailed, call, faults, limit_throttle_wait, sdk
from uni_agent.sandbox.providers.streams import BufferedStream
from uni_agent.sandbox.quoting import quote
from uni_agent.sandbox.sharing import once

# Modal puts its own client in /pkg and the user's code in /root, and adds both to PYTHONPATH, where they would hide a
# task's packages. Other entries stay. `cat` keeps the stream open while a background job holds it.
WRAPPER = """path=:$PYTHONPATH:
if [[ $path =~ ^(.*):/pkg/?(:/root/?)?(:.*)$ ]]; then
  path=${BASH_REMATCH[1]}${BASH_REMATCH[3]}; path=${path#:}; PYTHONPATH=${path%:}; [ "$PYTHONPATH" ] || unset PYTHONPATH
fi
cd -- "$1"; "$BASH" -c "$0" bash | cat"""
CHUNK_SIZE = 1 << 20  # the SDK's smallest input buffer holds 2 MiB
CALL_TIMEOUT = 120
BUILD_TIMEOUT = 3600

_creations = cloud.RateLimiter()


class ModalStream(BufferedStream):
    def __init__(self, process: Any) -> None:
        self._process = process
        self._writing = asyncio.Lock()
        super().__init__(self._output())

    async def _output(self) -> AsyncIterator[bytes]:
        with faults(Kind.SANDBOX_DIED, "read a process's output"):
            async for data in self._process.stdout:
                yield data
            if await self._process.wait.aio() < 0:
                raise Fault(Kind.SANDBOX_DIED, "Modal lost track of a process")

    async def write(self, data: bytes) -> None:
        async with self._writing:
            for start in range(0, len(data), CHUNK_SIZE):
                if self._buffer.ended:
                    return
                try:
                    self._process.stdin.write(data[start : start + CHUNK_SIZE])
                    await call(Kind.SANDBOX_DIED, "write to a process", self._process.stdin.drain.aio)
                except Fault as fault:
                    await asyncio.wait([self._reader], timeout=5)  # if the process has ended, that is no fault
                    self._buffer.end(fault)

    def abandon(self) -> None:
        self._buffer.end()
        self._reader.cancel()

    async def close(self) -> None:
        running = not self._buffer.ended
        self.abandon()
        if running:
            with contextlib.suppress(Fault), faults(Kind.SANDBOX_DIED, "end a process's input"):
                async with asyncio.timeout(10), self._writing:
                    self._process.stdin.write_eof()
                    await self._process.stdin.drain.aio()


class ModalProvider(ContainerProvider):
    Config = ModalConfig
    can_build = True

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._options = modal_options(spec.options)
        self._serial = os.urandom(6).hex()
        self._sandbox: Any = None
        self._creation: asyncio.Task[None] | None = None
        self._workdir: str | None = None
        self._streams: weakref.WeakSet[ModalStream] = weakref.WeakSet()

    @classmethod
    def validate(cls, spec: SandboxSpec) -> None:
        super().validate(spec)
        cloud.check_limits(spec)
        check_timeout(spec)

    @classmethod
    async def preflight(cls, spec: SandboxSpec) -> None:
        cloud.warn_of_unused_limits(spec)
        await _reach(modal_options(spec.options), create=True)

    @classmethod
    async def remove_matching(cls, label: str | None, options: ProviderConfig, matches: LabelFilter) -> int:
        app = await _reach(modal_options(options), create=False)
        removed = 0
        for sandbox in await _find(app, {RUN: label} if label else None) if app else []:
            if matches(await call(Kind.SANDBOX_START, "read tags", sandbox.get_tags.aio)):
                await _terminate(sandbox)
                removed += 1
        return removed

    async def start(self) -> None:
        app = await _app(self._options.app_name, create=True)
        arguments = {**create_arguments(self.spec, self._serial), "app": app, "image": await self._image(app)}
        arguments["tags"] |= {**self.labels, SERIAL: self._serial}
        if self.spec.kits:
            arguments["volumes"][kits.MOUNT] = kits.volume().with_mount_options(read_only=True)

        async def attempt() -> None:
            await _creations.wait(self._options.creates_per_second)
            self._creation = asyncio.create_task(self._create(arguments))
            await asyncio.shield(self._creation)

        async with cloud.startup_slot():
            await cloud.while_throttled(attempt)
            try:
                async with asyncio.timeout(settings.startup_timeout()):
                    self._workdir = await self.output_of("pwd") or "/"
            except TimeoutError:
                raise Fault(
                    Kind.SANDBOX_START, "Modal did not start a process within SANDBOX_STARTUP_TIMEOUT"
                ) from None

    async def _create(self, arguments: dict[str, Any]) -> None:
        command = main_process(arguments["timeout"] + settings.startup_timeout())  # Modal's own clock ends it
        with faults(Kind.SANDBOX_START, "create a sandbox"):
            self._sandbox = await sdk().Sandbox.create.aio(*command, **arguments)

    async def _image(self, app: Any) -> Any:
        """Built before the sandbox is asked for, so that this long wait can be cancelled and leave none behind."""
        modal, secret_name = sdk(), self._options.registry_secret
        reference = self.spec.image or DEFAULT_IMAGE
        files = None if self.spec.image else self.spec.build

        async def build() -> Any:
            with contextlib.ExitStack() as stack:
                if files:
                    folder = stack.enter_context(context_folder(files))
                    image = modal.Image.from_dockerfile(folder / "Dockerfile", context_dir=folder)
                else:
                    image = modal.Image.from_registry(reference, secret_name and modal.Secret.from_name(secret_name))
                async with asyncio.timeout(BUILD_TIMEOUT):
                    return await image.entrypoint([]).build.aio(app)

        doing = "build the task's Dockerfile" if files else f"get image '{reference}'"
        kind = Kind.SETUP_FAILED if files else Kind.IMAGE_MISSING
        key = ("modal image", self._options.app_name, context_hash(files) if files else reference)
        return await once(key, lambda: _build_with_retries(lambda: call(Kind.SANDBOX_START, doing, build, build=kind)))

    async def spawn(self, script: str) -> Stream:
        sandbox = self._running()
        options = {"text": False, "stderr": sdk().stream_type.StreamType.DEVNULL}
        options |= {"workdir": "/"} if self._workdir else {}  # the image's folder may have been deleted
        command = ["bash", "-c", WRAPPER, script, self._workdir or "."]
        try:
            process = await call(Kind.SANDBOX_DIED, "start a process", lambda: sandbox.exec.aio(*command, **options))
        except Fault:
            await self.check()  # raises a fault that gives the reason
            raise
        stream = ModalStream(process)
        self._streams.add(stream)
        return stream

    def _running(self) -> Any:
        if not self._sandbox:
            raise Fault(Kind.SANDBOX_DIED, "the sandbox has been stopped")
        return self._sandbox

    async def check(self) -> None:
        sandbox = self._running()
        if await call(Kind.SANDBOX_DIED, "look at the sandbox", sandbox.poll.aio) is None:
            return
        status = await call(Kind.SANDBOX_DIED, "say why the sandbox ended", sandbox.status.aio)
        reason = status.termination_reason and status.termination_reason.value
        if reason in ("memory_limit", "memory_thrashing"):
            raise Wrecked("out_of_memory", "the sandbox ran out of memory")
        if reason == "spend_limit":
            raise Fault(Kind.SANDBOX_BUDGET, "Modal ended the sandbox: the workspace has reached its spend limit")
        if reason == "failed" and status.exit_code == 137:
            raise Wrecked("sandbox_wrecked", "the sandbox's main process was killed from inside the sandbox")
        raise Fault(Kind.SANDBOX_DIED, f"Modal ended the sandbox: {reason or status.state_name} {status.message or ''}")

    async def share_kit(self, name: str) -> bool:
        if not self.spec.kits:
            return False
        archive, target = quote(await kits.publish(self.spec.kits / name)), quote(f"{KITS}/{name}")
        unpack = f"[ -f {archive} ] && mkdir -p {target} && tar -xof {archive} -C {target}"
        if await self.succeeds(unpack):
            return True
        # A sandbox sees a volume as it was when it started.
        await call(Kind.SANDBOX_DIED, "reload the volume that holds agent CLIs", self._running().reload_volumes.aio)
        return await self.succeeds(unpack)

    async def stop(self) -> None:
        creation, self._creation = self._creation, None
        await finish_creation(creation, CALL_TIMEOUT)
        for stream in list(self._streams):
            stream.abandon()
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await _terminate(sandbox)
        elif creation:
            for sandbox in await _find(await _app(self._options.app_name, create=True), {SERIAL: self._serial}):
                await _terminate(sandbox)


async def _build_with_retries(build: Callable[[], Awaitable[Any]]) -> Any:
    """Any failure gets a second try, since the SDK reports an evicted builder just as it does a broken Dockerfile."""
    failures = itertools.count(1)

    def is_worth_retrying(error: Exception) -> bool:
        return isinstance(error, BuildFailed) and (next(failures) == 1 or error.policy.retry)

    return await retry(build, tries=4, when=is_worth_retrying, first=1)


async def _app(name: str, *, create: bool) -> Any:
    limit_throttle_wait()

    async def look_up() -> Any:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                return await sdk().App.lookup.aio(name, create_if_missing=create)
        except sdk().exception.NotFoundError:
            if create:
                raise
            return None

    find = functools.partial(call, Kind.SANDBOX_START, f"look up app '{name}'", look_up)
    return await (once(("modal app", name), find) if create else find())


async def _reach(options: ModalConfig, *, create: bool) -> Any:
    for name in TOKENS:
        cloud.credential(name)
    try:
        return await _app(options.app_name, create=create)
    except Fault as fault:
        if fault.kind is Kind.SANDBOX_BUDGET:
            raise BadInput(f"{fault.message.rstrip('.')}. {fault.policy.fix}") from None
        raise BadInput(
            f"{fault.message.rstrip('.')}. Set {' and '.join(TOKENS)} or run `modal token new`, check the network, "
            "or use --set sandbox.provider=local."
        ) from None


async def _find(app: Any, tags: Mapping[str, str] | None) -> list[Any]:
    async def listing() -> list[Any]:
        async with asyncio.timeout(CALL_TIMEOUT):
            return [sandbox async for sandbox in sdk().Sandbox.list.aio(app_id=app.app_id, tags=tags)]

    return await call(Kind.SANDBOX_START, "list sandboxes", listing)


async def _terminate(sandbox: Any) -> None:
    async def end() -> None:
        with contextlib.suppress(sdk().exception.NotFoundError):
            async with asyncio.timeout(CALL_TIMEOUT):
                await sandbox.terminate.aio()
        await sandbox.detach.aio()

    # It is billed for as long as it runs, so a failure is worth a second try.
    await retry(lambda: call(Kind.SANDBOX_DIED, "stop a sandbox", end), tries=2, first=1)
