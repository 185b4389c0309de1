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
    """The path of the task config."""
    model_name: Text | None = None
    """The model's name as agents see it. If unset, it is the last part of the model's path."""
    report_reward: Any = None
    """Accepted for compatibility with verl-project/uni-agent. It has no effect."""


class RunnerSettings(Config):
    runner_kwargs: RunnerKwargs
    """The task config and the model's name."""
    max_concurrent_sessions: int | None = Field(None, ge=0)
    """The maximum number of rollouts in flight, over training and validation. Unset or 0 means 128."""
    trajectory_selection: Literal["all", "longest"] = "all"
    """`longest` writes only the trajectory of a session that has the most sampled tokens."""
    runner_fqn: Literal["uni_agent.framework.task_runner.run_task"] | None = None
    """Accepted for compatibility with verl-project/uni-agent. It has no effect."""
    dispatch_mode: Any = None
    """Accepted for compatibility with verl-project/uni-agent. It has no effect."""
    enable_last_assistant_rollback: Any = None
    """Accepted for compatibility with verl-project/uni-agent. It has no effect."""

    @property
    def concurrency(self) -> int:
        return self.max_concurrent_sessions or int(_default("concurrency"))


class FrameworkSettings(Config):
    agent_runners: dict[str, RunnerSettings] = Field(min_length=1)
    """The runners, by name. If there are several, a row's `agent_name` chooses one."""
    gateway_count: Count = Field(DEFAULT_GATEWAYS, le=MAX_GATEWAYS)
    """The number of gateways."""
    log_dir: str | None = Field(default_factory=default_log_dir)
    """The log folder, with the same default as `--log-dir`."""
    mask_unfinished_episode: bool = False
    """Write an episode that a limit ended with a mask of zeros."""
    use_reward_loop_worker: bool = False
    """Take the score from verl's reward loop, if it has one."""
    enable_last_assistant_rollback: Any = None
    """Accepted for compatibility with verl-project/uni-agent. It has no effect."""
    workers: int | None = Field(None, ge=0)
    """The number of Ray workers. If unset, it is chosen as in a Ray job. 0 runs attempts in the trainer's own
    process."""
    attempts: Count = _default("attempts")
    """The same as `--attempts`."""
    cache_tokens: int | None = Field(None, ge=0)
    """The same as `--cache-tokens`."""
    outage_timeout: Seconds = _default("outage_timeout")
    """The same as `--outage-timeout`."""
    pause_timeout: Seconds = _default("pause_timeout")
    """The seconds that a request may wait in verl, as during a weight update. A longer wait is a fault."""
    run_id: str = Field(default_factory=layout.new_run_id)
    """The name of the journal; a new one if unset. Give the same one when you resume from a checkpoint."""
    keep_steps: Count | None = None
    """Keep the rollouts' folders of only this many of the latest steps. The journal stays whole."""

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
