"""Codex, on the OpenAI Responses wire."""

from __future__ import annotations

import json
import re
from typing import Any

from uni_agent.agents.base import Episode
from uni_agent.agents.cli.base import CliAgent, CliConfig, Job, Launch
from uni_agent.errors import Fault, Wrecked
from uni_agent.results.record import Stop
from uni_agent.sandbox import SandboxSpec
from uni_agent.sandbox.kits import Kit, Platform
from uni_agent.sandbox.packages import npm_kit
from uni_agent.schema import KeyProblem

BUILDS = {
    "x64": "sha512-l6avzBA53njl5CfebGNa2PN/sYb7QrNMgb598P9SRgpGmemNGVrt3IeW8Ov4ZCsZdMzkoZvl897mBzR+RjzRmg==",
    "arm64": "sha512-UKpOueFYuSQzb9g004tLHgrGbTTBSQ9NVU5AOLxI+urQkaXayKKrEUj5SJtnmdmm8ADSboSICNIT3EUplwoXPA==",
}
SESSION = "sessions/*/*/*/*.jsonl"
# These call its maker's servers, start sub-agents, or retry without end.
FEATURES_OFF = ("apps", "plugins", "remote_plugin", "multi_agent", "goals", "unbounded_connection_retries")


class CodexAgent(CliAgent[CliConfig]):
    program = "codex"
    inside = "bin/codex"
    version = "0.177.3"
    _ordinal = -1  # of the last line that was read from the session file

    @classmethod
    def kit(cls, platform: Platform) -> Kit:
        build = "x64" if platform.machine == "x86_64" else "arm64"
        name, package = f"codex-{cls.version}-{platform.machine}", f"@openai/codex@{cls.version}-linux-{build}"
        return npm_kit(name, package, BUILDS[build], f"package/vendor/{platform.machine}-unknown-linux-musl")

    def wire(self) -> str:
        return "responses"

    def sandbox_spec(self, spec: SandboxSpec) -> SandboxSpec:
        model = self.config.model
        if self.is_direct(spec) and (model.sampling() or model.extra_body or model.max_tokens_per_turn):
            problem = "Codex has no setting for sampling, so only the tunnel can add these values."
            raise KeyProblem("agent.model", f"{problem} Leave them out, or set agent.connection to tunnel.")
        return super().sandbox_spec(spec)

    def launch(self, job: Job) -> Launch:
        headers = job.endpoint.extra_headers
        settings = {
            "model": job.endpoint.model_name,
            "model_context_window": self.config.model.max_total_tokens,
            "developer_instructions": job.text("system", "developer") or None,
            "web_search": "disabled",
            "analytics.enabled": False,
            "model_provider": "run",
            "model_providers.run.name": "run",
            "model_providers.run.base_url": job.endpoint.base_url,
            "model_providers.run.env_key": "UNI_AGENT_MODEL_KEY",
            "model_providers.run.wire_api": "responses",
            "model_providers.run.request_max_retries": 0,
            "model_providers.run.stream_max_retries": job.retries,
            "model_providers.run.stream_idle_timeout_ms": int(job.patience * 1000),
            **{f"model_providers.run.http_headers.{_toml(name)}": value for name, value in headers.items()},
            **{f"features.{name}": False for name in FEATURES_OFF},
        }
        toml = "".join(f"{key} = {_toml(value)}\n" for key, value in settings.items() if value is not None)
        words = [job.program, "exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        env = {"CODEX_HOME": job.home, "UNI_AGENT_MODEL_KEY": job.endpoint.api_key or "none"}
        prompt = job.text("user", "assistant", "tool")
        return Launch([*words, *self.config.extra_args, "-"], prompt, env, {"config.toml": toml})

    def script(self, job: Job, command: str) -> str:
        """Its output tells how it ended, but only its session file has the model's calls and each reply's tokens."""
        return f"""set -m; {command} >{job.home}/output & codex=$!; set +m
        until session=({job.home}/{SESSION}); [ -e "$session" ] || ! kill -0 $codex; do sleep 0.05; done
        tail -n +1 -f -s 0.1 --pid=$codex "$session" 2>/dev/null
        wait $codex; status=$?; echo; tail -n 5 {job.home}/output; exit $status"""

    async def run(self, episode: Episode) -> Stop:
        try:
            return await super().run(episode)
        except Wrecked as wreck:
            if wreck.flag == "agent_killed":  # and `tail` with it, perhaps before it had read the command that did so
                rest = f"tail -n +{self._ordinal + 2} {self.installed.home}/{SESSION} 2>/dev/null"
                for line in (await episode.sandbox.exec(rest, timeout=60)).output.split(b"\n"):
                    self.read(line)
                self.flush()
            raise

    def on_event(self, event: dict[str, Any]) -> Stop | Fault | None:
        self._ordinal = int(event.get("ordinal", self._ordinal))
        match event:
            case {"type": "session_meta", "payload": {"cli_version": version}}:
                self.transcript.started(version)
            case {"type": "response_item", "payload": item}:
                self._add_item(item)
            case {"type": "token_usage_record", "payload": {"usage": usage}}:
                self.transcript.count(usage["input_tokens"], usage["output_tokens"], usage.get("cached_input_tokens"))
                self.transcript.end()
            case {"type": "compacted"}:
                self.transcript.note("system", "The conversation was compacted.")
            case {"type": "turn.completed"}:
                return Stop.FINISHED
            case {"type": "turn.failed", "error": {"message": message}}:
                if "max_output_tokens" in message and "Incomplete response" in message:
                    return Stop.MAX_TOKENS
                status = re.search(r"status:? (\d{3})\b", message)
                return self.api_failure(message, int(status[1]) if status else 400 if message[:1] == "{" else None)
        return None

    def _add_item(self, item: dict[str, Any]) -> None:
        match item:
            case {"type": "message", "role": "assistant", "content": content}:
                self.transcript.say(content)
            case {"type": "reasoning"}:
                self.transcript.think(item.get("content") or item.get("summary"))
            case {"type": "function_call" | "custom_tool_call", "call_id": call_id, "name": name}:
                self.transcript.call(call_id, name, item.get("arguments", item.get("input")))
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": call_id, "output": output}:
                self.transcript.result(call_id, output)


def _toml(value: object) -> str:
    """JSON's scalars are TOML's too, but for escaped surrogate pairs and a bare DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
