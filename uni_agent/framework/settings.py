"""`actor_rollout_ref.rollout.custom.agent_framework`."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from uni_agent.batch.options import RunOptions
from uni_agent.errors import choices
from uni_agent.results.default_folder import default_log_dir
from uni_agent.schema import Config, Count, KeyProblem, Seconds, Text
from uni_agent.service.gateways.backend import MAX_GATEWAYS

KEY = "actor_rollout_ref.rollout.custom.agent_framework"
DEFAULT_GATEWAYS = 4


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
        return self.max_concurrent_sessions or int(RunOptions.model_fields["concurrency"].default)


class FrameworkSettings(Config):
    agent_runners: dict[str, RunnerSettings] = Field(min_length=1)
    gateway_count: Count = Field(DEFAULT_GATEWAYS, le=MAX_GATEWAYS)
    log_dir: str | None = Field(default_factory=default_log_dir)
    mask_unfinished_episode: bool = False
    use_reward_loop_worker: bool = False
    enable_last_assistant_rollback: Any = None  # the gateway always drops a turn that was not delivered
    workers: int | None = Field(None, ge=0)
    attempts: Count = 3
    outage_timeout: Seconds = 600

    @property
    def concurrency(self) -> int:
        return sum(runner.concurrency for runner in self.agent_runners.values())

    def runner_for(self, agent_name: object) -> str:
        """The only runner, or the one that a row's `agent_name` names."""
        if len(self.agent_runners) == 1:
            return next(iter(self.agent_runners))
        if (name := str(agent_name)) not in self.agent_runners:
            raise KeyProblem("agent_name", f"must name one of the agent_runners. {choices(name, self.agent_runners)}")
        return name
