"""A stand-in for Modal's cloud, on the tests' podman.

Each call is bound to the real SDK's signature and passes its own checks of arguments; errors, enums and the status are
the real classes. The limits are the documented ones: 64 KiB of arguments, 2 MiB of buffered input, a life of 24 hours,
and a volume that a sandbox sees as it was at its start or its last reload. It has the async forms only.
"""

import contextlib
import dataclasses
import inspect
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import modal
from modal import exception
from modal._utils.name_utils import check_tag_dict
from modal.container_process import ContainerProcess
from modal.io_streams import MAX_BUFFER_SIZE, StreamWriter
from modal.sandbox._common import _validate_exec_args
from modal.types import SandboxState, SandboxStatus, SandboxTerminationReason
from modal.volume import AbstractVolumeUploadContextManager

from uni_agent.errors import Fault
from uni_agent.sandbox.providers.docker.client import Client
from uni_agent.sandbox.providers.docker.transport import WRAPPER, SocketTransport
from uni_agent.sandbox.providers.modal.provider import ModalProvider

REAL = SimpleNamespace(**{name: getattr(modal, name) for name in ("App", "Image", "Sandbox", "Volume")})
DOCKER = Client("docker")


@dataclasses.dataclass
class Cloud:
    """What the tests set and look at."""

    created: list = dataclasses.field(default_factory=list)  # (time, arguments) of each request
    builds: list = dataclasses.field(default_factory=list)
    uploads: list = dataclasses.field(default_factory=list)
    volumes: dict = dataclasses.field(default_factory=dict)
    refusals: list = dataclasses.field(default_factory=list)  # raised by the next requests to create
    build_failures: list = dataclasses.field(default_factory=list)  # the messages of the next builds
    python_path: str = "/pkg/:/root/"  # Modal's own entries, after any of the image's
    lose_answer: bool = False
    token_is_good: bool = True
    broken: bool = False  # output streams fail at their next chunk
    reason: str = "user_terminated"
    writes: int = 0


cloud = Cloud()


def like(owner, name, *, aio=True):
    """Make a function stand for `owner.name`, and refuse what that would."""
    signature = inspect.signature(getattr(owner, name))
    signature = signature.replace(parameters=[p for p in signature.parameters.values() if p.name != "self"])
    assert hasattr(getattr(owner, name), "aio") == aio, name

    class Method:
        def __init__(self, function):
            self.function = function

        def __get__(self, instance, kind):
            def call(*args, **kwargs):
                signature.bind(*args, **kwargs)
                return self.function(*([] if instance is None else [instance]), *args, **kwargs)

            def blocking(*args, **kwargs):
                raise AssertionError(f"{name} would block the event loop: use {name}.aio")

            blocking.aio, blocking.__signature__ = call, signature
            return blocking if aio else call

    return Method


class App:
    app_id = "ap-fake"

    @like(REAL.App, "lookup")
    async def lookup(name, **_):
        if not cloud.token_is_good:
            raise exception.AuthError(f"Token {os.environ.get('MODAL_TOKEN_ID')} not found")
        return App()


class Image:
    def __init__(self, tag, folder=None):
        self.tag, self.folder = tag, folder

    @like(REAL.Image, "from_registry", aio=False)
    def from_registry(tag, secret=None):
        return Image(tag)

    @like(REAL.Image, "from_dockerfile", aio=False)
    def from_dockerfile(path, context_dir):
        return Image(f"localhost/fake-modal:{os.urandom(4).hex()}", context_dir)

    @like(REAL.Image, "entrypoint", aio=False)
    def entrypoint(self, commands):
        return self

    @like(REAL.Image, "build")
    async def build(self, app):
        cloud.builds.append(self.tag)
        if cloud.build_failures:
            raise exception.ImageBuildError(cloud.build_failures.pop(0), "im-fake")
        words = ["build", "-t", self.tag, str(self.folder)] if self.folder else ["image", "inspect", self.tag]
        if not (await DOCKER.run(*words)).ok:
            raise exception.ImageBuildError(
                "Image build for im-fake failed. See build logs for more details.", "im-fake"
            )
        return self


class Volume:
    def __init__(self, name):
        self.files = cloud.volumes.setdefault(name, {})

    @like(REAL.Volume, "from_name", aio=False)
    def from_name(name, **_):
        return Volume(name)

    @like(REAL.Volume, "with_mount_options", aio=False)
    def with_mount_options(self, read_only):
        return self

    @like(REAL.Volume, "listdir")
    async def listdir(self, path):
        return [SimpleNamespace(path=name) for name in self.files]

    @like(REAL.Volume, "batch_upload")
    def batch_upload(self, force):
        return contextlib.nullcontext(self)

    @like(AbstractVolumeUploadContextManager, "put_file", aio=False)
    def put_file(self, local_file, remote_path):
        cloud.uploads.append(remote_path)
        self.files[remote_path.lstrip("/")] = Path(local_file).read_bytes()


class Process:
    def __init__(self, stream):
        self.stream, self.stdin, self.stdout = stream, self, self._output()
        self.buffer, self.closed, self.ended = b"", False, False

    async def _output(self):
        try:
            while data := await self.stream.read():
                if cloud.broken:
                    raise exception.ConnectionError("Connection lost")
                yield data
        except Fault:
            raise exception.NotFoundError("Task not found") from None
        finally:
            self.ended = True
            await self.stream.close()

    @like(ContainerProcess, "wait")
    async def wait(self):
        return 0

    @like(StreamWriter, "write", aio=False)
    def write(self, data):
        if self.closed:
            raise ValueError("Stdin is closed. Cannot write to it.")
        if len(self.buffer) + len(data) > MAX_BUFFER_SIZE:
            raise BufferError("Buffer size exceed limit. Call drain to flush the buffer.")
        self.buffer += data

    @like(StreamWriter, "write_eof", aio=False)
    def write_eof(self):
        self.closed = True

    @like(StreamWriter, "drain")
    async def drain(self):
        if self.ended:
            raise exception.ConflictError("Exec has finished")
        cloud.writes += 1
        data, self.buffer = self.buffer, b""
        await self.stream.write(data)
        if self.closed:
            await self.stream.close()


class Sandbox:
    def __init__(self, name, volumes=None):
        self.name, self.volumes, self.streams = name, volumes or {}, []
        self.link = SocketTransport(os.environ["DOCKER_HOST"].removeprefix("unix://"), name)

    @like(REAL.Sandbox, "create")
    async def create(*args, **given):
        cloud.created.append((time.monotonic(), given))
        _validate_exec_args(args)
        check_tag_dict(given["tags"])
        if not isinstance(given["timeout"], int) or given["timeout"] > 86400:
            raise exception.InvalidError("timeout must be whole seconds, and 24 hours at most")
        if cloud.refusals:
            raise cloud.refusals.pop(0)
        flags = [f"--label={key}={value}" for key, value in {**given["tags"], "fake-modal": "1"}.items()]
        flags.append(f"--env=PYTHONPATH={cloud.python_path}")
        made = await DOCKER.run("run", "-d", "--stop-signal=KILL", "--network=none", *flags, given["image"].tag, *args)
        assert made.ok, made.stderr
        if cloud.lose_answer:
            raise exception.ConnectionError("Connection lost")
        sandbox = Sandbox(made.text, given.get("volumes"))
        await sandbox.reload_volumes.aio()
        return sandbox

    @like(REAL.Sandbox, "list")
    async def list(app_id, tags):
        filters = [f"--filter=label={key}={value}" for key, value in {**(tags or {}), "fake-modal": "1"}.items()]
        for name in (await DOCKER.run("ps", "-q", *filters)).text.split():
            yield Sandbox(name)

    @like(REAL.Sandbox, "get_tags")
    async def get_tags(self):
        return (await self.link.inspect())["Config"]["Labels"]

    @like(REAL.Sandbox, "reload_volumes")
    async def reload_volumes(self):
        for mount, volume in self.volumes.items():
            for name, data in volume.files.items():
                script = f"mkdir -p {mount}; head -c {len(data)} >{mount}/{name}"
                stream = await self.link.execute(["bash", "-c", WRAPPER, script, "/"])
                await stream.write(data)
                await stream.read()
                await stream.close()

    @like(REAL.Sandbox, "exec")
    async def exec(self, *args, text, stderr, workdir=None):
        _validate_exec_args(args)
        assert text is False, "text=True fails on bytes that are not UTF-8"
        words = " ".join(f'"${{{index}}}"' for index in range(1, len(args) + 1))
        try:
            folder = workdir or (await self.link.inspect())["Config"]["WorkingDir"]
            script = f"cd {json.dumps(folder)} && {words} 2>/dev/null; echo uni-agent-ended >&2"
            self.streams.append(stream := await self.link.execute(["bash", "-c", script, "exec", *args]))
            return Process(stream)
        except Fault:
            raise exception.NotFoundError("Sandbox has already finished") from None

    @like(REAL.Sandbox, "poll")
    async def poll(self):
        with contextlib.suppress(Fault):
            if (await self.link.inspect())["State"]["Running"]:
                return None
        return 137

    @like(REAL.Sandbox, "status")
    async def status(self):
        reason = SandboxTerminationReason(cloud.reason)
        return SandboxStatus(
            SandboxState.TERMINATED, "terminated", reason, reason.value, 137, None, None, None, False, True
        )

    @like(REAL.Sandbox, "terminate")
    async def terminate(self):
        for stream in self.streams:  # podman cannot end a process whose output nobody reads
            await stream.close()
        for _ in range(3):  # on a busy machine, it may give up before the container has died
            if (removed := await DOCKER.run("rm", "-f", self.name)).ok:
                return
        raise exception.InternalError(removed.stderr)

    @like(REAL.Sandbox, "detach")
    async def detach(self):
        await self.link.close()


def install(set_attribute=setattr):
    for fake in (App, Image, Sandbox, Volume):
        set_attribute(modal, fake.__name__, fake)
    vars(cloud).update(vars(Cloud()))
    return cloud


def _install_once():
    if modal.Sandbox is not Sandbox:
        install()


class OnTheFake(ModalProvider):
    """For a process that a test starts: naming this provider is enough."""

    def __init__(self, spec):
        _install_once()
        super().__init__(spec)

    @classmethod
    async def preflight(cls, spec):
        _install_once()
        await super().preflight(spec)
