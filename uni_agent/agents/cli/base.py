"""What all CLI agents share: installing, connecting, reading events, and telling a failure from a result."""

from __future__ import annotations

import dataclasses
import re
import shlex
from abc import abstractmethod
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from uni_agent.agents.base import Agent, AgentConfig, Episode
from uni_agent.agents.cli import install
from uni_agent.agents.cli.transcript import Transcript
from uni_agent.errors import Fault, Kind, Wrecked, http_kind
from uni_agent.jsontext import loads_or_none
from uni_agent.model import Endpoint, Refused
from uni_agent.model.dialects import DIALECTS, Json
from uni_agent.model.refusals import says_context_is_full
from uni_agent.model.server import Server
from uni_agent.results.atif import text_of
from uni_agent.results.record import Stop
from uni_agent.sandbox import FileError, Process, Sandbox, SandboxSpec, kits, load_provider
from uni_agent.sandbox.quoting import encode, exports
from uni_agent.sandbox.tunnel import Tunnel
from uni_agent.schema import EnvVars, KeyProblem, Text

MAX_EVENT = 64 << 20
SIGNALLED = 128  # an exit status above this is that of a process which a signal has ended
MODEL_FAULTS = ("model_", "rate_limited")  # the start of their kinds
A_WEEK = 7 * 24 * 3600

LOOPBACK_URL = re.compile(r"\w+://([^/@]*@)?(localhost|127[.\d]+|0\.0\.0\.0|\[::1?\])(:|/|$)", re.IGNORECASE)


class CliConfig(AgentConfig):
    """The keys that all agent CLIs share. Declare a CLI's own keys in a subclass, and set it as the agent's
    `Config`."""

    executable: str | None = None
    """A program on this machine to put into the sandbox, in place of the pinned version. A row may not set it."""
    connection: Literal["tunnel", "direct"] | None = None
    """How the CLI reaches the model. If unset, it uses the tunnel where the provider supports one. A row may not choose
    `direct`."""
    verbose: bool = False
    """Also write the CLI's raw events to `task.log`."""
    extra_args: list[Text] = []
    """Further arguments for the CLI's command line."""
    extra_env: EnvVars = {}
    """Further environment variables for the CLI."""


@dataclass(frozen=True)
class Job:
    """What a CLI is started with. The paths and the URL are as the sandbox sees them."""

    program: str
    home: str  # an empty folder outside the task's
    endpoint: Endpoint
    messages: list[dict[str, Any]]
    retries: int  # of a request, by the CLI itself. The tunnel has its own, so these only bridge its reopening
    patience: float  # seconds for which the CLI must wait for a silent endpoint
    direct: bool = False  # no tunnel fits its requests to the server, so it must do that itself
    server: Server = field(default_factory=lambda: Server(None))  # what the server says of itself

    def text(self, *roles: str) -> str:
        """The messages of these roles, or of all."""
        return "\n\n".join(text_of(each.get("content")) for each in self.messages if each["role"] in roles or not roles)


@dataclass(frozen=True)
class Launch:
    """How to start a CLI: its command line, its input, its environment, and files to write into `Job.home`."""

    words: list[str]  # the command. No prompt and no key: any process can see these, and `pkill -f` matches them
    stdin: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # by name, written into `home`


Settings = TypeVar("Settings", bound=CliConfig)


class CliAgent(Agent[Settings]):
    """The base class of agents that are programs inside the sandbox. A subclass names its program, and defines `kit`,
    `launch` and `on_event`."""

    Config: ClassVar[type[AgentConfig]] = CliConfig
    program: ClassVar[str]  # its name on an image's PATH
    inside: ClassVar[str]  # its path in the kit
    version: ClassVar[str]  # of the kit

    transcript: Transcript
    _ending: Stop | Fault | None = None
    _last_words = ""  # the end of the output that was no event

    @classmethod
    @abstractmethod
    def kit(cls, platform: kits.Platform) -> kits.Kit:
        """The pinned version."""

    @abstractmethod
    def launch(self, job: Job) -> Launch:
        """Return the command that starts the CLI for this job."""

    @abstractmethod
    def on_event(self, event: dict[str, Any]) -> Stop | Fault | None:
        """Put a line of JSON from the CLI into `self.transcript`. If it tells how the work ended, return that."""

    def script(self, job: Job, command: str) -> str:
        """Bash around the command, for a CLI that needs some."""
        return command

    def is_compaction(self, messages: list[Json], headers: Mapping[str, str]) -> bool:
        """Whether a request asks for a summary to compact with. One that offers no tools need not be named here."""
        return False

    def wanted(self, line: bytes) -> bool:
        """Whether a line of output is worth parsing."""
        return True

    def flush(self) -> None:
        """Record what is still held back. No more events will come."""
        self.transcript.end()

    def api_failure(self, message: str, status: int | None) -> Stop | Fault:
        """What a failed request means, by the CLI's account. Through the tunnel, what really happened overrides it."""
        if says_context_is_full(status or 400, message):
            return Stop.CONTEXT
        kind = http_kind(status) if status else Kind.MODEL_CONNECTION
        return Fault(kind, f"{self.program} got no reply from the model: {message[:500]}")

    def is_direct(self, spec: SandboxSpec) -> bool:
        default = "tunnel" if load_provider(spec.provider).carries_tunnel else "direct"
        return (self.config.connection or default) == "direct"

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        if self.config.connection == "tunnel" and not load_provider(spec.provider).carries_tunnel:
            raise KeyProblem("agent.connection", f"the provider {spec.provider} has no tunnel. Set it to direct.")
        if self.is_direct(spec) and not spec.network:
            raise KeyProblem("sandbox.network", "a direct connection to the model needs it. Set it to true.")
        if self.config.executable:
            install.host_program(self.config.executable, self.inside)
        return kits.with_kits(spec)

    async def prepare(self, sandbox: Sandbox) -> None:
        program = await install.in_image(sandbox, self.program)
        if not program and (executable := self.config.executable):
            program = f"{await kits.install(sandbox, install.copy_kit(executable, self.inside))}/{self.inside}"
        version = await install.ask_version(sandbox, program) if program else self.version
        if not program:
            program = f"{await kits.install(sandbox, self.kit(await kits.platform_of(sandbox)))}/{self.inside}"
        self.installed = install.Installed(program, version, await install.make_home(sandbox))
        self._python = None if self.is_direct(sandbox.spec) else await Tunnel.find_python(sandbox)

    async def run(self, episode: Episode) -> Stop:
        link, installed, sandbox = episode.model, self.installed, episode.sandbox
        episode.recorder.record.agent_version = installed.version
        direct = self.is_direct(sandbox.spec)
        if direct and sandbox.spec.provider == "local" and LOOPBACK_URL.match(link.endpoint.base_url):
            fix = "Remove agent.connection, or use another address of this machine"
            raise Fault(Kind.SETUP_FAILED, f"a local sandbox cannot connect directly to the host's loopback. {fix}")
        server = await link.server(DIALECTS[self.wire()].route, needs_tools=direct)
        self.transcript = Transcript(episode.recorder, link.meter if direct else None)
        if direct:
            episode.recorder.conversation.replace(episode.messages, [])
            endpoint = dataclasses.replace(link.endpoint, model_name=server.model)
            limits = link.config.max_retries, link.config.request_timeout
            job = Job(installed.program, installed.home, endpoint, episode.messages, *limits, True, server)
            return await self._conclude(sandbox, await self._follow(sandbox, job), None, False)
        link.conversations.is_compaction = self.is_compaction
        async with Tunnel(sandbox, link, self._python) as tunnel:
            endpoint = Endpoint(tunnel.url, tunnel.key, server.model)
            job = Job(installed.program, installed.home, endpoint, episode.messages, 4, A_WEEK, False, server)
            process = await tunnel.guard(self._follow(sandbox, job))
        return await self._conclude(sandbox, process, tunnel.fault, link.conversations.has_called)

    async def _follow(self, sandbox: Sandbox, job: Job) -> Process:
        launch = self.launch(job)
        try:
            for name, text in {**launch.files, "input": launch.stdin}.items():
                await sandbox.write_file(f"{job.home}/{name}", encode(text))
        except FileError as error:
            raise Fault(Kind.SETUP_FAILED, str(error)) from None
        # Standard error waits in a file, so that it cannot land in the middle of an event.
        script = f"""{sandbox.agent_prelude()}{exports({**launch.env, **self.config.extra_env})}
        export NO_PROXY=127.0.0.1${{NO_PROXY:+,$NO_PROXY}} no_proxy=127.0.0.1${{no_proxy:+,$no_proxy}}
        ( {self.script(job, shlex.join(launch.words))}
        ) <{job.home}/input 2>{job.home}/errors
        status=$?; echo; tail -c 4000 {job.home}/errors; exit $status"""
        try:
            async with sandbox.start_process(script) as process:
                async for line in _lines(process):
                    self.read(line)
        finally:
            self.flush()
        return process

    def read(self, line: bytes) -> None:
        if not line.strip() or not self.wanted(line):
            return
        event = loads_or_none(line) if line.startswith(b"{") else None
        if event is None or self.config.verbose:
            self.transcript.recorder.log(self.program, line[:65536].decode(errors="replace"))
        if event is None:
            self._last_words = f"{self._last_words} {line[-1000:].decode(errors='replace')}"[-1000:]
            return
        try:
            self._ending = self.on_event(event) or self._ending
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            self.transcript.recorder.log(self.program, f"an event of unknown shape was left out: {error!r:.200}")

    async def _conclude(self, sandbox: Sandbox, process: Process, fault: Fault | None, has_called: bool) -> Stop:
        """As the tunnel saw it, `fault` is what became of the last request, and `has_called` whether the agent was
        given a command to run. From then on the CLI's own account may be the work of such a command."""
        if isinstance(fault, Refused) and fault.overflow:
            return Stop.CONTEXT
        if fault:
            raise fault
        if isinstance(self._ending, Fault):
            if not has_called or not self._ending.kind.startswith(MODEL_FAULTS):
                raise self._ending
            await sandbox.check()
            raise Wrecked("tunnel_broken", f"none of the agent's requests failed at the endpoint, but {self._ending}")
        if self._ending:
            return self._ending
        await sandbox.check()
        if self.transcript.has_called and (limits := sandbox.provider.limits_reached()):
            raise Wrecked(limits[0], f"{self.program} ended with no result in a sandbox that had reached its own limit")
        provoked = self.transcript.open_calls or self.transcript.mentions_kill
        if process.lost or ((process.status or 0) > SIGNALLED and provoked):
            raise Wrecked("agent_killed", f"one of the agent's commands killed {self.program}")
        said = self._last_words.strip() or "it said nothing"
        raise Fault(Kind.AGENT_CRASHED, f"{self.program} ended with status {process.status} and no result: {said}")


async def _lines(process: Process) -> AsyncIterator[bytes]:
    line = bytearray()
    while chunk := await process.read():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(line + end)
            line.clear()
        if len(line) < MAX_EVENT:
            line += rest
    yield bytes(line)
