"""Claude Code, on the Anthropic Messages wire."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal

from uni_agent.agents.cli.base import CliAgent, CliConfig, Job, Launch
from uni_agent.errors import Fault, Kind
from uni_agent.model.dialects import base as dialects
from uni_agent.model.dialects.messages import block_of, usage_of
from uni_agent.results.atif import text_of
from uni_agent.results.record import Stop
from uni_agent.sandbox.kits import Kit, Platform
from uni_agent.sandbox.packages import npm_kit
from uni_agent.schema import Count

BUILDS = {
    "x64": "sha512-hJzq7K+oWwLZAe6VlpCAvk2WE3ZQKybzSveBE3a+9VD5ICQHkoc+J5wu1aiabJuTafMImHES9i9CQYI6LfF1KA==",
    "arm64": "sha512-Ygp6cwBQruDgABJMGuNqU9vzBke06TY2XnS6TWr+7LgQfiKSBwqrrTFmKCICdVQRZIw1+Z8OToxAMqvUq+caEg==",
    "x64-musl": "sha512-4tCEWyxuCRkLzTjMtkGpLcbHZPBKBbZ0Wv/EgXGQEln1CGYOmo1Vv6lJ50dzXUAMryX0qF7YQp/BMDDna7eqxA==",
    "arm64-musl": "sha512-5Pep2fW9+VIUCm02ZZGPMealGtbLFRvCQQFboxEml0q3SxGb4UXFzBtRb5LKW27aqBVRjmW40K/06P6ADmOGdA==",
}
# Its other tools wait for a person, for a later time, or move the work out of the task's folder.
TOOLS = "Bash,Read,Edit,Write,NotebookEdit,WebFetch,WebSearch,Agent"
ENVIRONMENT = {
    "IS_SANDBOX": "1",  # or it refuses to run as root
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
    "CLAUDE_CODE_DISABLE_FILE_MENTIONS": "1",  # an issue's `@file` is text
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": "1",  # after its last turn it would wait for them, even for a server
    "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",  # a line that would change the system prompt between requests
    "ANTHROPIC_API_KEY": "",
}
MODEL_VARIABLES = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("HAIKU", "SONNET", "OPUS")]
COMPACTION = "create a detailed summary of"  # words of its request to compact, which nothing else marks
SYSTEM = ("system", "developer")
ENDINGS = {
    "completed": Stop.FINISHED,
    "max_turns": Stop.MAX_STEPS,
    "prompt_too_long": Stop.CONTEXT,
    "blocking_limit": Stop.CONTEXT,
    "rapid_refill_breaker": Stop.CONTEXT,
}


class ClaudeCodeConfig(CliConfig):
    max_turns: Count | None = 80
    """The maximum number of turns, or `null` for no limit."""
    disallowed_tools: list[str] = ["WebFetch", "WebSearch", "Agent", "Task"]
    """The tools to turn off. `[]` turns web tools and sub-agents on."""
    permission_mode: Literal["bypassPermissions", "acceptEdits", "auto", "default", "manual", "dontAsk", "plan"] = (
        "bypassPermissions"
    )
    """Claude Code's `--permission-mode`."""


class ClaudeCodeAgent(CliAgent[ClaudeCodeConfig]):
    Config = ClaudeCodeConfig
    program = inside = "claude"
    version = "2.1.358"

    def __init__(self, config: ClaudeCodeConfig) -> None:
        super().__init__(config)
        self._message: str | None = None  # the id of the reply that is being put together
        self._streaming = False
        self._early_results: list[dict[str, Any]] = []  # it runs a call while the rest of the reply still streams
        self._extra: dict[str, Any] = {}
        self._last_error: str | None = None
        self._stop_reason: str | None = None  # of the last reply

    @classmethod
    def kit(cls, platform: Platform) -> Kit:
        build = ("x64" if platform.machine == "x86_64" else "arm64") + "-musl" * platform.musl
        package = f"@anthropic-ai/claude-code-linux-{build}@{cls.version}"
        return npm_kit(f"claude-code-{cls.version}-{platform}", package, BUILDS[build])

    def wire(self) -> str:
        return "messages"

    def is_compaction(self, messages: list[dict[str, Any]], headers: Mapping[str, str]) -> bool:
        asked = [text_of(each["content"]) for each in messages[-2:] if each["role"] == "user"]
        return any(COMPACTION in text for text in asked) and any(each["role"] == "assistant" for each in messages)

    def launch(self, job: Job) -> Launch:
        config = self.config
        words = [job.program, "--print", "--input-format=stream-json", "--output-format=stream-json", "--verbose"]
        words += ["--include-partial-messages", "--no-session-persistence", "--permission-mode", config.permission_mode]
        words += [f"--model={job.endpoint.model_name}"] if job.endpoint.model_name else []
        words += [f"--max-turns={config.max_turns}"] if config.max_turns else []
        words += [] if any(word.startswith("--tools") for word in config.extra_args) else [f"--tools={TOOLS}"]
        words += [f"--disallowedTools={','.join(config.disallowed_tools)}"] if config.disallowed_tools else []
        files = {"system": job.text(*SYSTEM)} if job.text(*SYSTEM) else {}
        words += [f"--append-system-prompt-file={job.home}/system"] if files else []
        return Launch([*words, *config.extra_args], _user_message(job), self._environment(job), files)

    def _environment(self, job: Job) -> dict[str, str]:
        model, endpoint = self.config.model, job.endpoint
        served = job.server.context if job.direct else None
        quarters = [max(window // 4, 1) for window in (model.max_total_tokens, served) if window]
        cap = model.max_tokens_per_turn or (min(32000, *quarters) if quarters else None)
        headers = "\n".join(f"{name}: {value}" for name, value in endpoint.extra_headers.items())
        extra_body = model.sampling() | model.extra_body
        values = {
            "ANTHROPIC_BASE_URL": endpoint.url("messages").rpartition("/v1/messages")[0],
            "ANTHROPIC_AUTH_TOKEN": endpoint.api_key or "none",
            "CLAUDE_CONFIG_DIR": f"{job.home}/claude",
            "CLAUDE_CODE_EXTRA_BODY": json.dumps(extra_body) if extra_body else None,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": model.max_total_tokens,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": min(cap, served // 2) if cap and served else cap,
            "CLAUDE_CODE_DISABLE_THINKING": None if job.server.thinks else 1,
            "ANTHROPIC_CUSTOM_HEADERS": headers or None,
            "CLAUDE_CODE_MAX_RETRIES": job.retries,
            "API_TIMEOUT_MS": int(job.patience * 1000),
            "CLAUDE_STREAM_IDLE_TIMEOUT_MS": int(job.patience * 1000),
            **dict.fromkeys(MODEL_VARIABLES, endpoint.model_name),
        }
        return ENVIRONMENT | {name: str(value) for name, value in values.items() if value is not None}

    def wanted(self, line: bytes) -> bool:
        """Each token of a reply has an event, and then each block comes again, whole."""
        return not line.startswith(
            (b'{"type":"stream_event","event":{"type":"content_block_', b'{"type":"system","subtype":"thinking_tokens"')
        )

    def on_event(self, event: dict[str, Any]) -> Stop | Fault | None:
        match event:
            case {"type": "system", "subtype": "init", "claude_code_version": version}:
                self.transcript.started(version)
            case {"type": "system", "subtype": "compact_boundary"}:
                self.transcript.note("system", "The conversation was compacted.")
            case {"type": "stream_event", "event": {"type": "message_start", "message": message}}:
                self._turn_to(message, event)
                self._streaming = True
            case {"type": "stream_event", "event": {"type": "message_delta", "delta": delta}}:
                self._stop_reason = delta.get("stop_reason") or self._stop_reason
                self._count(event["event"].get("usage") or {})
            case {"type": "stream_event", "event": {"type": "message_stop"}}:
                self.flush()
            case {"type": "assistant", "message": {"model": "<synthetic>", "content": content}}:
                self._last_error = event.get("error")
                self.transcript.recorder.log(self.program, text_of(content))
            case {"type": "assistant", "message": message}:
                self._turn_to(message, event)
                self._add_blocks(message["content"])
            case {"type": "user", "message": {"content": content}}:
                self._early_results += content if isinstance(content, list) else [{"text": content}]
                if not self._streaming:
                    self.flush()
            case {"type": "result"}:
                self._count_all(event.get("modelUsage") or {})
                return self._ending_of(event)
        return None

    def _turn_to(self, message: dict[str, Any], event: dict[str, Any]) -> None:
        if message.get("id") != self._message or self._message is None:
            self.flush()
            self._message, self._stop_reason, self._last_error = message.get("id"), message.get("stop_reason"), None
            self._extra = {"parent_call": str(parent)} if (parent := event.get("parent_tool_use_id")) else {}
            self._count(message.get("usage") or {})

    def _count(self, usage: dict[str, Any]) -> None:
        used = usage_of(usage)
        self.transcript.count(used.prompt_tokens, used.completion_tokens, used.cached_tokens)

    def _count_all(self, by_model: dict[str, dict[str, Any]]) -> None:
        """Only its closing sums hold the requests with which it compacts."""
        parts = ("inputTokens", "cacheCreationInputTokens", "cacheReadInputTokens")
        prompt = sum(usage.get(part) or 0 for usage in by_model.values() for part in parts)
        self.transcript.total(prompt, sum(usage.get("outputTokens") or 0 for usage in by_model.values()))

    def _add_blocks(self, blocks: list[dict[str, Any]]) -> None:
        for block in blocks:
            if block["type"] == "tool_use":
                self.transcript.call(block["id"], block["name"], block["input"])
            elif block["type"] == "thinking":
                self.transcript.think(block["thinking"])
            else:
                self.transcript.say(block)

    def flush(self) -> None:
        self.transcript.end(**self._extra)
        blocks, self._early_results, self._streaming, self._message = self._early_results, [], False, None
        for block in blocks:
            match block:
                case {"tool_use_id": str(call_id)}:
                    self.transcript.result(call_id, block.get("content"))
                case _:
                    self.transcript.note("user", block)

    def _ending_of(self, result: dict[str, Any]) -> Stop | Fault:
        """`subtype` and the exit status claim success after an API error. Versions before `terminal_reason` lack it."""
        said = text_of(result.get("result") or result.get("errors"))
        older = "max_turns" if result.get("subtype") == "error_max_turns" else "api_error" if result["is_error"] else ""
        reason = result.get("terminal_reason") or older or "completed"
        if self._last_error == "max_output_tokens":
            return Stop.MAX_TOKENS
        if reason == "api_error":
            return self.api_failure(said, result.get("api_error_status"))
        if reason == "completed" and (result["is_error"] or not self.transcript.recorder.record.steps):
            return Fault(Kind.AGENT_CRASHED, f"claude ended without a reply from the model: {said[:500]}")
        if reason == "completed" and not dialects.is_models_own(result.get("stop_reason") or self._stop_reason):
            return Fault(Kind.MODEL_SERVER, "the endpoint aborted claude's last reply: it has no proper stop_reason")
        return ENDINGS.get(reason) or Fault(Kind.AGENT_CRASHED, f"claude ended with '{reason}': {said[:500]}")


def _user_message(job: Job) -> str:
    """It takes the last block for a command if that starts with a slash, so the last is a blank, which it drops."""
    blocks: list[dict[str, Any]] = []
    for message in job.messages:
        if message["role"] not in SYSTEM:
            content = message.get("content")
            blocks += map(_block, content if isinstance(content, list) else [content])
    blocks.append({"type": "text", "text": " "})
    return json.dumps({"type": "user", "message": {"role": "user", "content": blocks}}) + "\n"


def _block(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "image", "source": dict()}:
            return dict(part)
        case {"type": "image_url", "image_url": {"url": str()}}:
            return block_of(part)
    return {"type": "text", "text": text_of(part)}
