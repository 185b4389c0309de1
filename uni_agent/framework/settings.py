"""`actor_rollout_ref.rollout.custom.agent_framework`."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from uni_agent.errors import choices
from uni_agent.results import layout
from uni_agent.results.default_folder import default_log_dir
from uni_agent.schema import Config, Count, KeyProblem, Seconds, Text, parse
from uni_agent.service.options import MAX_GATEWAYS, ServiceOptions

KEY = "actor_rollout_ref.rollout.custom.agent_framework"
DEFAULT_GATEWAYS = 4


def _default(option: str) -> Any:
    return ServiceOptions.model_fields[option].default


class RunnerKwargs(Config):
    task_config_path: str
    model_name: Text | None = None
    report_reward: Any = None  # the reward is always reported


class RunnerSettings(Config):
    runner_kwargs: RunnerKwargs
    max_concurrent_sessions: int | None = Field(None, ge=0)
    trajectory_selection: Literal["all", "longest"] = "all"
    runner_fqn: Literal["uni_agent.framework.task_runner.run_task"] | None = None
    dispatch_mode: Any = None  # `workers` decides where attempts run
    enable_last_assistant_rollback: Any = None

    @property
    def concurrency(self) -> int:
        return self.max_concurrent_sessions or int(_default("concurrency"))


class FrameworkSettings(Config):
    agent_runners: dict[str, RunnerSettings] = Field(min_length=1)
    gateway_count: Count = Field(DEFAULT_GATEWAYS, le=MAX_GATEWAYS)
    log_dir: str | None = Field(default_factory=default_log_dir)
    mask_unfinished_episode: bool = False
    use_reward_loop_worker: bool = False
    enable_last_assistant_rollback: Any = None  # the gateway always drops a turn that was not delivered
    workers: int | None = Field(None, ge=0)
    attempts: Count = _default("attempts")
    cache_tokens: int | None = Field(None, ge=0)
    outage_timeout: Seconds = _default("outage_timeout")
    pause_timeout: Seconds = _default("pause_timeout")
    run_id: str = Field(default_factory=layout.new_run_id)
    keep_steps: Count | None = None

    @property
    def concurrency(self) -> int:
        return sum(runner.concurrency for runner in self.agent_runners.values())

    def service_options(self) -> ServiceOptions:
        """The keys that a service has too mean the same there."""
        shared = {name: getattr(self, name) for name in type(self).model_fields if name in ServiceOptions.model_fields}
        return ServiceOptions(**shared | {"concurrency": self.concurrency, "log_dir": self.log_dir or ""})

    def runner_for(self, agent_name: object) -> str:
        """The only runner, or the one that a row's `agent_name` names."""
        if len(self.agent_runners) == 1:
            return next(iter(self.agent_runners))
        if (name := str(agent_name)) not in self.agent_runners:
            raise KeyProblem("agent_name", f"must name one of the agent_runners. {choices(name, self.agent_runners)}")
        return name


def read_settings(config: Any) -> FrameworkSettings:
    """From the trainer's whole config."""
    from omegaconf import OmegaConf

    given = OmegaConf.select(config, KEY)
    return parse(FrameworkSettings, OmegaConf.to_container(given, resolve=True) if given else {}, KEY)
