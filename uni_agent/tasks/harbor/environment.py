"""Set up a sandbox as one of a task's environments: the agent's, or that of a separate verifier."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import logging
import stat
import time

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import Sandbox, SandboxSpec, load_provider
from uni_agent.sandbox.build_context import WithMode
from uni_agent.sandbox.quoting import quote
from uni_agent.schema import KeyProblem
from uni_agent.tasks.harbor.archive import unpack
from uni_agent.tasks.harbor.guard import LOGS
from uni_agent.tasks.harbor.metadata import Healthcheck, Settings, Startup, fill, tail
from uni_agent.tasks.harbor.staging import must, upload

LOG_FOLDERS = f"/logs/agent /logs/artifacts {LOGS}"


@dataclasses.dataclass(frozen=True)
class Environment:
    settings: Settings
    build: str | None  # a packed Dockerfile and its context
    files: str | None  # packed files for the working folder

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        fill(self.settings.env, "environment")
        fill(self.settings.verifier_env, "verifier")
        if spec.provider == "local" and (user := next(filter(None, self.users(spec)), None)):
            raise KeyProblem(
                "sandbox.provider",
                f"the task runs as the user '{user}', and the local provider has only root. "
                "Use --set sandbox.provider=docker.",
            )
        if self.is_unbuilt(spec):
            _warn_once(
                f"the {spec.provider} provider cannot build a Dockerfile. Tasks that have one run in its default image "
                "with only their WORKDIR, and are flagged dockerfile_not_built. To build: --set sandbox.provider=docker"
            )
        elif self.build:
            tree = unpack(self.build)
            if any(stat.S_ISLNK(entry.mode) for entry in tree.values()):
                raise KeyProblem("metadata.build", "holds a link. Run the preprocess command again.")
            files = {name: WithMode.of(entry.data, entry.mode) for name, entry in tree.items()}
            return dataclasses.replace(spec, image=None, build=files)
        return spec

    def is_unbuilt(self, spec: SandboxSpec) -> bool:
        return bool(self.build) and not load_provider(spec.provider).can_build

    def startup(self, spec: SandboxSpec) -> Startup:
        """The Dockerfile's settings that we must apply ourselves. A built image has its working folder already."""
        start = self.settings.dockerfile
        return Startup(workdir=start.workdir) if self.is_unbuilt(spec) else start.model_copy(update={"workdir": None})

    def users(self, spec: SandboxSpec) -> list[str]:
        """The users of the agent, the tests and the image, with "" for root."""
        named = (self.settings.agent_user, self.settings.verifier_user, "")
        users = [user or self.startup(spec).user for user in named]
        return ["" if user in ("root", "0") else user for user in users]

    async def prepare(self, sandbox: Sandbox) -> None:
        settings, start = self.settings, self.startup(sandbox.spec)
        agent, verifier, default = self.users(sandbox.spec)
        sandbox.env = fill(settings.env, "environment")
        sandbox.workdir = await _make_folders(sandbox, settings.workdir or start.workdir, agent)
        for user in {agent, verifier} - {""}:  # a user that the image lacks shows before the agent runs
            await sandbox.exec("true", user=user, tidy=True)
        if self.files:
            files = await asyncio.to_thread(unpack, self.files)
            await upload(sandbox, Kind.SETUP_FAILED, files, sandbox.workdir, agent)
        if start.entrypoint:  # with the command that Harbor gives its containers
            words = " ".join(map(quote, (*start.entrypoint, "sh", "-c", "sleep infinity")))
            await sandbox.exec(f"{words} >/dev/null 2>&1 &", cwd=settings.dockerfile.workdir, user=default)
        if settings.healthcheck:
            await _wait_until_healthy(sandbox, settings.healthcheck, default)


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("uni_agent").warning(message)


async def _make_folders(sandbox: Sandbox, workdir: str | None, owner: str) -> str:
    """Make the log folders and the working folder, and return the latter."""
    script = f"mkdir -p {LOG_FOLDERS}; chmod 777 {LOG_FOLDERS}\n"
    if workdir:
        give = f'chown -- {quote(owner)} "$p";' if owner else ""
        script += f'p={quote(workdir)}; [ -d "$p" ] || {{ mkdir -p "$p"; {give} }}; cd "$p"\n'
    return (await must(sandbox, Kind.SETUP_FAILED, "make the task's folders", script + "pwd")).splitlines()[-1]


async def _wait_until_healthy(sandbox: Sandbox, check: Healthcheck, user: str) -> None:
    grace_ends, failures = time.monotonic() + check.start_period_sec, 0
    while True:
        in_grace = time.monotonic() < grace_ends
        done = await sandbox.exec(check.command, user=user, timeout=check.timeout_sec)
        if done.ok:
            return
        failures += not in_grace
        if failures >= check.retries:
            raise Fault(Kind.SETUP_FAILED, f"the task's healthcheck failed {failures} times: {tail(done.output)}")
        await asyncio.sleep(check.start_interval_sec if in_grace else check.interval_sec)
