"""mini-swe-agent, on the OpenAI Chat Completions wire, from a Python of its own."""

from __future__ import annotations

import asyncio
import hashlib
import os
import shutil
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from uni_agent.agents.cli.base import CliAgent, CliConfig, Job, Launch
from uni_agent.errors import Fault, Kind
from uni_agent.model.dialects import DIALECTS, Ending
from uni_agent.model.dialects.base import ending_of
from uni_agent.results.record import Stop
from uni_agent.sandbox import kits, packages
from uni_agent.schema import Count

REQUIREMENTS = Path(__file__).with_name("mini_requirements.txt")
# The interpreter has another name, so that the agent outlives its own `pkill python`.
STARTER = '#!/bin/sh\nexec "${0%/*}/mini-runtime" -s -P -m minisweagent.run.mini "$@"\n'
NEVER_IMPORTED = "/(tests?|idlelib|lib2to3|tkinter|textual|huggingface_hub|fsspec)/"
ENVIRONMENT = {
    "MSWEA_CONFIGURED": "true",
    "MSWEA_SILENT_STARTUP": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
    "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1",  # the HTTP client below it has the retries
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
}
ENDINGS = {
    "Submitted": Stop.SUBMITTED,
    "LimitsExceeded": Stop.MAX_STEPS,
    "TokensExceeded": Stop.MAX_TOKENS,
    "TimeExceeded": Stop.RUN_TIMEOUT,
}


class MiniConfig(CliConfig):
    max_steps: Count | None = 100
    """The maximum number of steps, or `null` for no limit."""


class MiniSweAgent(CliAgent[MiniConfig]):
    Config = MiniConfig
    renders_own_prompt = True
    program = "mini-swe-agent"
    inside = "bin/mini-swe-agent"
    version = "2.4.6"
    _last_ending = Ending.GOOD  # of the last reply

    @classmethod
    def kit(cls, platform: kits.Platform) -> kits.Kit:
        async def build(folder: Path) -> None:
            python = await kits.fetch(packages.python_kit(platform), folder.parents[1])
            await asyncio.to_thread(shutil.copytree, python, folder, symlinks=True)
            wheels, library = folder.parent / "wheels", next(folder.glob("lib/python3.??/site-packages"))
            await packages.pip_install(cls.program, wheels, "--require-hashes", "-r", REQUIREMENTS, platform=platform)
            await asyncio.to_thread(shutil.rmtree, library)
            wheels.rename(library)
            os.link((folder / "bin/python3").resolve(), folder / "bin/mini-runtime")
            (folder / cls.inside).write_text(STARTER)
            (folder / cls.inside).chmod(0o755)
            if packages.runs_here(platform):
                await _compile(folder)

        pins = hashlib.sha256(REQUIREMENTS.read_bytes() + packages.PYTHON.encode()).hexdigest()[:8]
        return kits.Kit(f"mini-swe-agent-{cls.version}-{pins}-{platform}", build)

    def launch(self, job: Job) -> Launch:
        model, endpoint = self.config.model, job.endpoint
        cap, served = model.max_tokens_per_turn, job.server.context if job.direct else None
        request = {
            "api_base": endpoint.base_url,
            "api_key": endpoint.api_key or "none",
            "timeout": job.patience,
            "max_retries": job.retries,
            "extra_body": model.sampling() | model.extra_body,
            **({"max_tokens": min(cap, served // 2) if served else cap} if cap else {}),
            **({"extra_headers": dict(endpoint.extra_headers)} if endpoint.extra_headers else {}),
        }
        agent = {"agent_class": "uni_agent_hook.Agent", "step_limit": self.config.max_steps or 0, "cost_limit": 0}
        settings = {
            "run": {"task": job.text()},
            "agent": agent | {"max_total_tokens": model.max_total_tokens},
            "model": {"model_name": f"openai/{endpoint.model_name or 'default'}", "model_kwargs": request},
        }
        hook = resources.files(__package__).joinpath("mini_hook.py").read_text()
        files = {"run.yaml": yaml.safe_dump(settings), "uni_agent_hook.py": hook}
        words = [job.program, "-c", "mini.yaml", "-c", f"{job.home}/run.yaml", *self.config.extra_args]
        return Launch(words, "", ENVIRONMENT | {"MSWEA_GLOBAL_CONFIG_DIR": job.home}, files)

    def script(self, job: Job, command: str) -> str:
        """The task's Python settings are for its commands. They could put the task's code in place of a library."""
        return f"""export UNI_AGENT_PYTHONPATH=$PYTHONPATH UNI_AGENT_PYTHONHOME=$PYTHONHOME PYTHONPATH={job.home}
        unset PYTHONHOME; {command}"""

    def on_event(self, event: dict[str, Any]) -> Stop | Fault | None:
        if isinstance(response := event.get("extra", {}).get("response"), dict):
            self._add_reply(response)  # one that it could not use comes with its complaint, as a user's message
        match event:
            case {"role": "start", "version": version}:
                self.transcript.started(version)
            case {"role": "tool", "tool_call_id": call_id, "content": content}:
                self.transcript.result(call_id, content)
            case {"role": "system" | "user" as role, "content": content}:
                self.transcript.note(role, content)
            case {"role": "api_error", "status": status, "content": content}:
                return self.api_failure(content, status)
            case {"role": "exit", "extra": {"exit_status": "RepeatedFormatError"}}:
                if self._last_ending in (Ending.BROKEN, Ending.FILTERED):
                    return Fault(Kind.MODEL_SERVER, f"the endpoint aborted {self.program}'s last reply")
                stops = {Ending.CUT_OFF: Stop.MAX_TOKENS, Ending.CONTEXT_FULL: Stop.CONTEXT}
                return stops.get(self._last_ending, Stop.FINISHED)
            case {"role": "exit", "extra": {"exit_status": status}}:
                return ENDINGS.get(status)
        return None

    def _add_reply(self, response: dict[str, Any]) -> None:
        reply = DIALECTS["chat"].read(response)
        self._last_ending = ending_of(reply, complete=True)
        self.transcript.say(reply.text)
        self.transcript.think(reply.reasoning)
        for call in reply.calls:
            self.transcript.call(call.id, call.name, call.arguments)
        self.transcript.count(reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_tokens)
        self.transcript.end()


async def _compile(folder: Path) -> None:
    """A kit is read-only, so each rollout would compile what it imports. These files hold whatever the dates are."""
    flags = ["-I", "-m", "compileall", "-qf", "-j0", "--invalidation-mode=unchecked-hash", "-x", NEVER_IMPORTED, "lib"]
    await packages.run("compile mini-swe-agent", folder / "bin/python3", *flags, cwd=folder)
