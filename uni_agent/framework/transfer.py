"""Prompts and trajectories into TransferQueue."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import transfer_queue as tq
from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput
from verl.trainer.ppo.v1 import AgentLoopWorkerTQ

from uni_agent.framework.engine import Routing
from uni_agent.framework.settings import FrameworkSettings
from uni_agent.gateway import Trajectory
from uni_agent.results.record import Outcome, Record

log = logging.getLogger("uni_agent.framework")
PUT_TIMEOUT = 300
SCORE_TIMEOUT = 1800
STATUS_TRIES = 3
STATUS_TIMEOUT = 60


class StatusLost(Exception):
    """A prompt's status could not be written."""


@dataclass
class Group:
    """The rollouts of one prompt."""

    fields: dict[str, Any]  # the prompt's, which each trajectory carries; `uid` and `global_steps` among them
    validate: bool
    written: int = 0  # rollouts
    problem: str = ""  # why the last rollout that wrote nothing did not

    @property
    def uid(self) -> str:
        return str(self.fields["uid"])

    @property
    def step(self) -> int:
        return int(self.fields["global_steps"])

    @property
    def partition(self) -> str:
        return "val" if self.validate else "train"

    def key(self, rollout_index: int, index: int) -> str:
        return f"{self.uid}_{rollout_index}_{index}"

    async def begin(self) -> None:
        with contextlib.suppress(StatusLost):  # the trainer waits only for the last status
            await self._mark("running")

    async def end(self) -> None:
        """Only after its last write. verl trains on a `finished` group, and may discard all of a `failure`."""
        await self._mark("finished" if self.written else "failure")

    async def _mark(self, status: str) -> None:
        tag = {"is_prompt": True, "status": status, "global_steps": self.step}
        for number in range(STATUS_TRIES):
            try:
                async with asyncio.timeout(STATUS_TIMEOUT):
                    await tq.async_kv_put(key=self.uid, partition_id=self.partition, tag=tag)
                return
            except Exception as error:  # noqa: BLE001 - TransferQueue has no error type of its own
                problem = f"TransferQueue did not take the status '{status}' of prompt {self.uid}: {error!r}"
                log.error("%s", problem)
                await asyncio.sleep(number)
        raise StatusLost(problem)


class TextWorker(AgentLoopWorkerTQ.__ray_actor_class__):  # type: ignore[misc]
    """verl's worker, for trajectories that hold only text."""

    def _compute_multi_modal_inputs(self, output: Any, input_ids: Any) -> dict[str, Any]:
        """For a checkpoint with a vision processor, verl decodes the trajectory and tokenizes it again to find its
        images. There are none, so a few tokens give the same fields, and every token's type is 0, which is text."""
        inputs = super()._compute_multi_modal_inputs(output, input_ids[..., :16])
        return {
            name: value.new_zeros(1, input_ids.shape[-1]) if name.endswith("token_type_ids") else value
            for name, value in inputs.items()
        }


class Writer:
    """verl's own worker builds and writes the fields and tags, so they are its own, M-RoPE positions included."""

    def __init__(self, settings: FrameworkSettings, config: Any, client: Any, teacher: Any, judges: Any) -> None:
        self._settings = settings
        self.judged = bool(settings.use_reward_loop_worker and judges)
        self._verl = TextWorker(config, client, teacher, judges if self.judged else None)

    async def write(self, group: Group, record: Record, trajectories: Sequence[Trajectory]) -> float:
        """Returns the score that each of them carries."""
        outputs = [self._output(each, record, group.step) for each in trajectories]
        fields = {**group.fields, "session_id": record.rollout_index}
        if self.judged:
            # The last alone: verl's reward managers read no other, and misread it if it is padded to another.
            async with asyncio.timeout(SCORE_TIMEOUT):
                await self._verl._compute_score(outputs[-1:], fields)
        if not math.isfinite(score := float(outputs[-1].reward_score)):
            raise ValueError(f"the score is {score}")
        try:
            async with asyncio.timeout(PUT_TIMEOUT):
                for each in outputs[:-1]:  # under distillation, verl asks its teacher about the last alone
                    ids = each.prompt_ids, each.response_ids
                    await self._verl._compute_teacher_logprobs(each, *ids, group.validate, fields)
                await self._verl._agent_loop_postprocess(outputs, group.validate, **fields)
        except BaseException:
            keys = [group.key(record.rollout_index, index) for index in range(len(outputs))]
            with contextlib.suppress(Exception):  # a key is made before its data, and a trainer would wait for that
                async with asyncio.timeout(10):
                    await tq.async_kv_clear(keys, group.partition)
            raise
        return score

    def _output(self, trajectory: Trajectory, record: Record, step: int) -> Any:
        masked = self._settings.mask_unfinished_episode and record.ended_by_limit
        routing, newest = trajectory.get("routed_experts"), trajectory.get("max_global_steps", step)
        return AgentLoopOutput(
            prompt_ids=trajectory["prompt_ids"],
            response_ids=trajectory["response_ids"],
            response_mask=[0] * len(trajectory["response_ids"]) if masked else trajectory["response_mask"],
            response_logprobs=trajectory["response_logprobs"],
            routed_experts=routing and Routing.unpack(routing),
            reward_score=None if self.judged else record.reward,
            num_turns=2 * trajectory["num_turns"],  # verl counts both sides
            metrics=AgentLoopMetrics(
                generate_sequences=record.seconds.get("model", 0) + record.seconds.get("queued", 0),
                tool_calls=record.seconds.get("tools", 0),
                compute_score=record.seconds.get("grading", 0),
                num_preempted=-1,
            ),
            mm_processor_kwargs=dict(self._verl.mm_processor_kwargs or {}),
            mm_processor_output=None,
            extra_fields={
                "global_steps": newest,
                "min_global_steps": trajectory.get("min_global_steps", step),
                "max_global_steps": newest,
                "reward_extra_info": {"acc": float(record.outcome is Outcome.RESOLVED)},
                "task_reward": record.reward,
                "outcome": record.outcome.value,
                "stop_reason": record.stop_reason,
                "log_id": record.log_id,
            },
        )
