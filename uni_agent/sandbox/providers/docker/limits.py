"""The limits of one container: the engine's cgroups where they work, and the watchdog for the rest."""

from __future__ import annotations

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import orjson

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox.provider import ProviderConfig
from uni_agent.sandbox.providers.cgroups import COUNTER_FILES, Counters
from uni_agent.sandbox.providers.docker.client import Client, has_flag
from uni_agent.sandbox.providers.host import MB, Level, Resource, limits_of
from uni_agent.sandbox.providers.watchdog import PROC_FILES, Watch, Watchdog, usage_in
from uni_agent.sandbox.sharing import once

FLAGS = {Resource.MEMORY: ("--memory", "-m", "--memory-swap"), Resource.PROCESSES: ("--pids-limit",)}
PROBE_TIMEOUT = 60
# These scripts use only builtins, so they start no process and need no program that the agent may have removed.
READ_COUNTERS = f"""for name in {" ".join(COUNTER_FILES)}; do
  for file in /sys/fs/cgroup/{{,${{name%%.*}}/}}$name; do
    [ -r $file ] && {{ read -r -d '' text <$file; printf '%s=%s;' $name "$text"; }}
  done
done; echo end"""
READ_PROCESSES = """for file in /proc/[0-9]*/%s; do text=; read -r -d '' text <$file; echo "$text"; done"""


@dataclass(frozen=True)
class Engine:
    """What `docker info` says of the daemon."""

    memory: int
    folder: Path | None  # where containers write, if that is on this machine
    supports: frozenset[Resource]  # it accepts these limits. Whether they hold shows only in a container

    @classmethod
    async def of(cls, client: Client, is_local: bool) -> Engine:
        answer = await client.run("info", "--format", "{{json .}}")
        try:
            info = orjson.loads(answer.text)
            if host := info.get("host"):  # Podman's own program
                memory, folder = host["memTotal"], info["store"]["graphRoot"]
                supported = [name in (host.get("cgroupControllers") or ()) for name in ("memory", "pids")]
            else:
                memory, folder = info["MemTotal"], info["DockerRootDir"]
                supported = [info.get("MemoryLimit"), info.get("PidsLimit")]
        except (ValueError, KeyError):
            memory = 0
        if not answer.ok or not memory:
            raise Fault(Kind.SANDBOX_START, f"`{client.program} info` failed: {answer.stderr or answer.text[:200]}")
        is_here = is_local and sys.platform == "linux" and Path(folder).exists()
        resources = frozenset(resource for resource, yes in zip(FLAGS, supported, strict=True) if yes)
        return cls(memory, Path(folder) if is_here else None, resources)


class ContainerLimits:
    """`run_script` runs bash in the container and returns its output. A limit that `run_args` sets is left to it."""

    def __init__(
        self,
        client: Client,
        container: str,
        engine: Engine,
        options: ProviderConfig,
        run_args: tuple[str, ...],
        run_script: Callable[[str], Awaitable[str]],
    ) -> None:
        self._client, self._container, self._engine, self._run_script = client, container, engine, run_script
        self._cpu = options.cpu
        self._ours = {resource for resource, flags in FLAGS.items() if not has_flag(run_args, *flags)}
        self._has_cgroup = True
        self.watchdog = Watchdog.of(engine.folder)
        memory = Level(Resource.MEMORY, engine.memory, engine.memory)  # containers are not in the runner's cgroup
        self._limits = limits_of(options, {**self.watchdog.levels(), Resource.MEMORY: memory})
        self.watch: Watch | None = None

    def flags(self) -> list[str]:
        """For `docker run`. Without --cpus, the engine gives each container the same share of the CPU."""
        memory, pids = self._limits[Resource.MEMORY], self._limits[Resource.PROCESSES]
        wanted = self._ours & self._engine.supports
        words = [f"--memory={memory}", f"--memory-swap={memory}"] if Resource.MEMORY in wanted else []
        words += [f"--cpus={self._cpu:g}"] if self._cpu else []
        return words + ([f"--pids-limit={pids}"] if Resource.PROCESSES in wanted else [])

    def command(self, words: list[str]) -> list[str]:
        """The command that runs `words` behind the runner, where no cgroup shares out the CPU."""
        return words if self._has_cgroup else ["nice", "-n", "5", *words]

    def prologue(self) -> str:
        """Bash for the start of each process. Podman would drop its default ulimits if `docker run` were given one."""
        return f"echo 1000 >/proc/self/oom_score_adj; ulimit -f {max(1, self._limits[Resource.DISK] >> 10)}; "

    async def start(self, kill: Callable[[], Awaitable[None]]) -> None:
        """Begin to watch the running container. The first one of an engine shows which limits really hold."""
        unenforced = await once(("docker cgroups", self._engine, frozenset(self._ours)), self._find_unenforced)
        self._has_cgroup = unenforced != FLAGS.keys()
        self.watch = Watch(self.watchdog, self._limits, [*unenforced, Resource.DISK], self._measure, kill)

    async def _find_unenforced(self) -> set[Resource]:
        if (files := await self._read_counters()) is None:
            raise Fault(Kind.SANDBOX_START, "bash does not start in the new container")
        memory = files.get("memory.max") or files.get("memory.limit_in_bytes", "")
        holds = {
            Resource.MEMORY: memory.isdecimal() and abs(int(memory) - self._limits[Resource.MEMORY]) < MB,
            Resource.PROCESSES: files.get("pids.max") == str(self._limits[Resource.PROCESSES]),
        }
        return {resource for resource in self._ours if not holds[resource]}

    async def _read_counters(self) -> dict[str, str] | None:
        *entries, last = (await self._probe(READ_COUNTERS)).split(";")
        return {name: text for name, _, text in (entry.partition("=") for entry in entries)} if last == "end" else None

    async def _probe(self, script: str) -> str:
        """Nothing if the container has ended, or is too short of memory or processes to start bash."""
        with contextlib.suppress(Fault, TimeoutError):
            async with asyncio.timeout(PROBE_TIMEOUT):
                return await self._run_script(script)
        return ""

    async def _measure(self, resource: Resource) -> int:
        if resource is not Resource.DISK:
            return usage_in(resource, await self._probe(READ_PROCESSES % PROC_FILES[resource][0]))
        answer = await self._client.run("container", "inspect", "--size", "--format", "{{.SizeRw}}", self._container)
        return int(answer.text) if answer.text.isdecimal() else 0

    async def counters(self) -> Counters:
        """Of the running container's cgroup."""
        if not self._has_cgroup:
            return Counters()
        if (files := await self._read_counters()) is not None:
            return Counters.parse(files)
        answer = await self._client.run("stats", "--no-stream", "--format", "{{.PIDs}}", self._container)
        is_full = answer.text.isdecimal() and int(answer.text) >= 0.9 * self._limits[Resource.PROCESSES]
        return Counters(reached_pids_limit=is_full)

    def describe(self) -> str:
        assert self.watch
        if not self._has_cgroup:
            return f"Limits (no cgroups, so rlimits and a watchdog): {self.watch.describe('a lower priority')}"
        cpu = f"{self._cpu:g} cores" if self._cpu else "an equal share"
        overridden = "" if self._ours == FLAGS.keys() else "; limits in run_args replace these"
        return f"Limits (the engine's cgroups): {self.watch.describe(f'{cpu} (cgroup)')}{overridden}"
