"""Build a rollout's config from the task config's entry, the row over it, and `--set` and the endpoint last."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from uni_agent.agents import Agent, load_agent
from uni_agent.config import rows, template
from uni_agent.config.entries import TaskConfigFile, leaves
from uni_agent.config.models import Entry, RolloutConfig
from uni_agent.errors import BadInput, choices
from uni_agent.model import Endpoint, ModelConfig
from uni_agent.sandbox import SandboxSpec, load_provider
from uni_agent.sandbox.image_map import map_image
from uni_agent.schema import KeyProblem, parse
from uni_agent.tasks import Task, TaskOptions, load_task

DEFAULT_RUN_TIMEOUT = 7200
OVERHEAD = 1800  # of a sandbox's lifetime, for set-up, taking the patch and back-off
WAITING = 6 * 3600  # of it, for queues, holds and pauses
LONGEST_LIFETIME = 24 * 3600  # that Modal and veFaaS allow
# A row that changes one of these is reported even if the entry leaves it at its default.
REPORTED_DEFAULTS = {
    ("agent", "name"): "react",
    ("run_gold_patch",): False,
    ("sandbox", "network"): False,
    ("sandbox", "grading_network"): None,
    ("grading",): "strict",
}

log = logging.getLogger("uni_agent")


@dataclass(frozen=True)
class RunEndpoint:
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    model_name: str | None = None
    by_session: bool = False  # a gateway gives each attempt its endpoint


class Resolver:
    def __init__(
        self, config: TaskConfigFile, endpoint: RunEndpoint, *, label: str = "unnamed", outage_timeout: float = 600
    ) -> None:
        self.config = config
        self._endpoint = endpoint
        self._label = label
        self.set_over_rows: set[str] = set()  # the keys for which `--set` has replaced a row's value so far
        self._reported: set[tuple[str, ...]] = set()
        self._outage_timeout = outage_timeout
        flags = {"base_url": "--base-url", "api_key": "--api-key", "model_name": "--model"}
        self._given = {key: value for key in flags if (value := getattr(endpoint, key))}
        try:
            parse(ModelConfig, self._given)
        except KeyProblem as problem:
            raise BadInput(f"{flags[problem.key]} {problem.problem}") from None

    def resolve(self, row: Mapping[str, Any], place: str) -> RolloutConfig:
        """`place` names the row in errors, as in "rows.jsonl, line 3"."""
        try:
            task = rows.task_of(row)
            prompt = rows.messages_of(row["prompt"]) if row.get("prompt") is not None else None
            if task["name"] not in self.config.entries:
                known = choices(task["name"], self.config.entries)
                raise KeyProblem(f"{rows.TASK}.name", f"{self.config.name} has no entry '{task['name']}'. {known}")
        except KeyProblem as problem:
            raise BadInput(f"{place}: {problem}") from None
        try:
            source = row.get("data_source")
            own = self._without_set_keys(task)
            config = self._build(self._merge(own), prompt, source if isinstance(source, str) else None)
        except BadInput as problem:
            instance = rows.dig(task, "metadata", "instance_id")
            named = f" ({instance!r:.100})" if instance else ""
            raise BadInput(f"{self.config.name}, entry '{task['name']}', with {place}{named}: {problem}") from None
        self._report_overrides(own, place)
        return config

    def _without_set_keys(self, task: dict[str, Any]) -> dict[str, Any]:
        """Drop from a row what `--set` gave, so that the entry's value stands."""
        own, entry = task, self.config.entries[task["name"]]
        for key in self.config.set_keys:
            own = rows.without_key(own, key)
            if rows.dig(task, *key.split(".")) not in (None, rows.dig(entry, *key.split("."))):
                self.set_over_rows.add(key)
        if "agent.name" in self.config.set_keys and task.get("run_gold_patch"):  # it is another way to name the agent
            own = rows.without_key(own, "run_gold_patch")
        return {**own, "name": task["name"]}

    def _report_overrides(self, task: dict[str, Any], place: str) -> None:
        """Warn the first time that a row overrides each of the entry's agent, network and grading settings."""
        entry, changed = self.config.entries[task["name"]], []
        agent_keys = (("agent", *path) for path, value in leaves(entry.get("agent")) if value not in (None, {}))
        for path in (*REPORTED_DEFAULTS, *agent_keys):
            ours, theirs = rows.dig(entry, *path), rows.dig(task, *path)
            ours = REPORTED_DEFAULTS.get(path) if ours is None else ours
            if theirs not in (None, ours) and path not in self._reported and path[-1] not in self._given:
                self._reported.add(path)
                changed.append(".".join(path) + (f" ({theirs!r:.100})" if path in REPORTED_DEFAULTS else ""))
        if changed:
            message = "Rows override %s of %s, first at %s. To use one value for all rows, give it with --set."
            log.warning(message, ", ".join(changed), self.config.name, place)

    def _merge(self, task: dict[str, Any]) -> dict[str, Any]:
        entry = {key: value for key, value in self.config.entries[task["name"]].items() if value is not None}
        merged = _deep_merge(entry, task)
        if "prompt_template" in entry:
            merged["prompt_template"] = entry["prompt_template"]
        given: dict[str, Any] = dict(self._given)
        row_url = rows.dig(task, "agent", "model", "base_url")
        if row_url and "base_url" not in given and row_url != rows.dig(entry, "agent", "model", "base_url"):
            given["api_key"] = rows.dig(task, "agent", "model", "api_key")  # no key of the user's goes to a row's URL
            given["headers"] = {}
        agent = merged.get("agent", {})
        if isinstance(agent, dict) and isinstance(agent.get("model"), dict | None):
            merged["agent"] = {**agent, "model": {**(agent.get("model") or {}), **given}}
        return merged

    def _build(self, merged: dict[str, Any], prompt: list[dict[str, Any]] | None, source: str | None) -> RolloutConfig:
        entry = parse(Entry, merged)
        with _at("name"):
            task_class = load_task(entry.name)
        limited = task_class.limits_grading_network and entry.grading == "strict"
        options = TaskOptions(entry.eval_timeout, entry.grading, limited and entry.sandbox.grading_network is None)
        task = task_class(parse(task_class.Config, entry.metadata, "metadata"), options)
        agent = _make_agent(entry)
        if agent.config.name == "oracle" and not task.has_solution():
            raise KeyProblem("metadata", "has no reference solution for the agent 'oracle'. Add `solution`.")
        raw_prompt = rows.messages_of(entry.prompt) if prompt is None else prompt
        run_timeout, lifetime = self._times(entry, task, agent)
        spec, grading_spec = self._sandboxes(entry, task, agent, lifetime)
        return RolloutConfig(
            task_name=entry.name,
            metadata=task.metadata,
            options=options,
            agent=agent.config,
            run_timeout=run_timeout,
            sandbox=spec,
            grading_sandbox=grading_spec,
            messages=_messages(entry, task, agent, raw_prompt),
            raw_prompt=raw_prompt,
            endpoint=self._endpoint_of(agent),
            data_source=source,
        )

    def _times(self, entry: Entry, task: Task[Any], agent: Agent[Any]) -> tuple[float, float]:
        """The agent's time limit and its sandbox's lifetime, each derived from the other if not given."""
        lifetime, run_timeout = entry.sandbox.runtime_timeout, agent.config.run_timeout
        tests = 0 if task.graded_by_patch else entry.eval_timeout
        if lifetime is None:
            run_timeout = run_timeout or DEFAULT_RUN_TIMEOUT
            return run_timeout, _with_waiting(run_timeout + entry.eval_timeout + self._outage_timeout + OVERHEAD, agent)
        left = lifetime - tests
        if left <= 0 or (run_timeout or 0) > left:
            needs = "agent.run_timeout" + (f" ({run_timeout:g} s)" if run_timeout else "")
            needs += f" plus eval_timeout ({tests:g} s)" if tests else ""
            raise KeyProblem(
                "sandbox.runtime_timeout", f"{lifetime:g} s does not cover {needs}. Raise it, or leave it out."
            )
        return run_timeout or left - min(300, left / 10), lifetime

    def _sandboxes(
        self, entry: Entry, task: Task[Any], agent: Agent[Any], lifetime: float
    ) -> tuple[SandboxSpec, SandboxSpec]:
        sandbox = entry.sandbox
        with _at("sandbox.provider"):
            provider = load_provider(sandbox.provider)
        options = parse(provider.Config, sandbox.sandbox_kwargs or {}, "sandbox.sandbox_kwargs")
        with _at("sandbox"):
            base = SandboxSpec(sandbox.provider, sandbox.image, sandbox.network, lifetime, self._label, options)
            base = task.sandbox_spec(base)
            if base.image and sandbox.image_map:
                base = dataclasses.replace(base, image=map_image(base.image, sandbox.image_map))
            spec = agent.sandbox_spec(base)
            provider.validate(spec)
        default = provider.grading_network and not task.options.network_if_needed
        network = default if sandbox.grading_network is None else sandbox.grading_network
        grading = dataclasses.replace(base, network=network, lifetime=entry.eval_timeout + OVERHEAD)
        with _at("sandbox"):
            if (own := task.grading_sandbox_spec(grading)) is not grading:
                if own.image and own.image != base.image and sandbox.image_map:
                    own = dataclasses.replace(own, image=map_image(own.image, sandbox.image_map))
                provider.validate(own)
        return spec, own

    def _endpoint_of(self, agent: Agent[Any]) -> Endpoint | None:
        model: ModelConfig = agent.config.model
        if not agent.needs_model or self._endpoint.by_session:
            return None
        if not model.base_url:
            raise KeyProblem("agent.model.base_url", "there is no endpoint. Give --base-url, or set BASE_URL.")
        return model.endpoint()


def _with_waiting(lifetime: float, agent: Agent[Any]) -> float:
    """The agent's clock stops while it waits for the model, and the sandbox must outlive that too."""
    return max(lifetime, min(lifetime + WAITING, LONGEST_LIFETIME)) if agent.needs_model else lifetime


def _make_agent(entry: Entry) -> Agent[Any]:
    name = "oracle" if entry.run_gold_patch else entry.agent.get("name", "react")
    with _at("agent.name"):
        agent_class = load_agent(str(name))
    return agent_class(parse(agent_class.Config, {**entry.agent, "name": name}, "agent"))


def _messages(
    entry: Entry, task: Task[Any], agent: Agent[Any], raw_prompt: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    messages = raw_prompt
    if entry.prompt_template:
        hidden = () if entry.allow_answer_in_prompt else template.ANSWER_FIELDS | task.answer_fields
        rendered = template.render(entry.prompt_template, entry.metadata, hidden)
        messages = raw_prompt if agent.renders_own_prompt else rendered
    if agent.needs_model and not messages:
        raise KeyProblem("prompt", "is missing or empty. Give the row a prompt, or the entry a prompt_template.")
    return messages


def _deep_merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        below = merged.get(key)
        merged[key] = _deep_merge(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged


@contextlib.contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except KeyProblem:
        raise
    except BadInput as error:
        raise KeyProblem(key, str(error)) from None
