"""Under a trainer, verl's sampling values and length limits beat the task config's: it recomputes logprobs by them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from uni_agent.config import RolloutConfig
from uni_agent.gateway.wire.fields import SAMPLING

GREEDY = {"temperature": 0.0, "top_p": 1.0, "top_k": -1}
GRACE = 60  # seconds by which the agent outwaits the gateway, whose error says more


@dataclass(frozen=True)
class TrainerValues:
    model: dict[str, Any]  # for `agent.model`
    session: dict[str, Any]  # for the gateway's session

    @classmethod
    def of(cls, rollout: Any, *, validate: bool, do_sample: bool) -> TrainerValues:
        source = rollout.val_kwargs if validate else rollout
        sampling = {name: source[name] for name in GREEDY} if validate or do_sample else GREEDY
        total = min(filter(None, (rollout.prompt_length + rollout.response_length, rollout.max_model_len)))
        session = {
            "sampling_params": sampling | {"repetition_penalty": 1.0},  # as verl's own manager sends
            "max_prompt_tokens": rollout.prompt_length,
            "max_response_tokens": rollout.response_length,
        }
        return cls(sampling | {"max_total_tokens": total}, session)

    def conflicts(self, config: RolloutConfig) -> list[str]:
        model = config.agent.model
        differing = [name for name, value in self.model.items() if getattr(model, name) not in (None, value)]
        found = [
            f"agent.model.{name} is {getattr(model, name)}; verl's {self.model[name]} is used" for name in differing
        ]
        if config.agent.clock == "wall":
            found.append("agent.clock is wall, which would count the trainer's pauses; 'agent' is used")
        return found + [f"agent.model.extra_body.{name} is left out" for name in model.extra_body if name in SAMPLING]

    def apply(self, config: RolloutConfig, pause_timeout: float) -> RolloutConfig:
        """The agent is told too, so that it does not stop or compact by a limit that no longer holds.

        verl holds requests while it updates the weights. That wait is neither the agent's time nor a silent server.
        """
        patience = max(config.agent.model.request_timeout, pause_timeout + GRACE)
        extra = {name: value for name, value in config.agent.model.extra_body.items() if name not in SAMPLING}
        model = config.agent.model.model_copy(update=self.model | {"extra_body": extra, "request_timeout": patience})
        return dataclasses.replace(config, agent=config.agent.model_copy(update={"model": model, "clock": "agent"}))
