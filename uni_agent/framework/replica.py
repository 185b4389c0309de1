"""A verl replica with no GPU, on one of the gateway's engines. On `cpu` it also takes a trainer's weights."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutMode, RolloutReplica, RolloutReplicaRegistry, TokenOutput

from uni_agent.gateway import Engine, Generation, Output, Overflow, Prompt, Settings
from uni_agent.gateway.engines import engine_class
from uni_agent.gateway.engines.cpu import CpuEngine
from uni_agent.gateway.wire.fields import SAMPLING

CONVERSATIONS = 8  # that are remembered, as many as the cpu engine keeps a cache for


def register(engine: str = "cpu") -> None:
    """Let `rollout.name` be `engine`: "cpu", or a gateway engine as `module:Class`."""
    RolloutReplicaRegistry.register(engine, lambda: EngineReplica)


def _actor_name(replica_rank: int) -> str:
    return f"uni-agent-replica-{replica_rank}"


class WeightSender(BaseRollout):  # type: ignore[misc]
    """Lives in each of the trainer's workers, and hands its weights to that worker's replica."""

    async def update_weights(
        self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None, **_: Any
    ) -> None:
        server = ray.get_actor(_actor_name(int(os.environ["RANK"]) // self.config.tensor_model_parallel_size))
        await server.load_weights.remote(dict(weights), global_steps)

    async def resume(self, tags: list[str]) -> None:
        """There is no GPU memory to take back."""

    async def release(self) -> None:
        """There is no GPU memory to give up."""


class EngineReplica(RolloutReplica):  # type: ignore[misc]
    async def init_standalone(self) -> None:
        self.rollout_mode = RolloutMode.STANDALONE
        await self.launch_servers()

    async def launch_servers(self) -> None:
        """On this node, which is known to have our code and the checkpoint."""
        options = {
            "scheduling_strategy": NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False),
            "runtime_env": {"env_vars": {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}},
        }
        if self.rollout_mode is RolloutMode.HYBRID:  # beside a trainer, whose WeightSender must find it
            options["name"] = _actor_name(self.replica_rank)
        server = ray.remote(num_cpus=0)(EngineServer).options(**options).remote()
        await server.start.remote(self.config, self.model_config.path)
        self.servers, self._server_handle = [server], server
        self._server_address = f"{self.config.name}-{self.replica_rank}"


class EngineServer:
    """Answers and pauses as verl's vLLM server does: a running request returns what it has, and a new one waits."""

    _engine: Engine

    def __init__(self) -> None:
        self._global_steps: int | None = None
        self._conversations: dict[str, list[int]] = {}
        self._running, self._idle = asyncio.Event(), asyncio.Event()
        self._running.set()
        self._idle.set()
        self._in_flight = 0

    async def start(self, config: Any, model_path: str) -> None:
        self._config = config
        if config.name == "cpu":
            self._engine = CpuEngine(model_path, processed_logprobs=config.logprobs_mode == "processed_logprobs")
        else:
            self._engine = engine_class(config.name).from_settings(Settings(model_path))
        await self._engine.start()

    async def set_global_steps(self, global_steps: int) -> None:
        self._global_steps = global_steps

    async def load_weights(self, weights: dict[str, Any], global_steps: int | None) -> None:
        assert isinstance(self._engine, CpuEngine)
        await self._engine.load_weights(weights)
        self._global_steps = global_steps

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        self._running.clear()
        await self._idle.wait()

    async def resume_generation(self) -> None:
        self._running.set()

    async def sleep(self) -> None:
        """There is no GPU memory to give up."""

    async def wake_up(self) -> None:
        """There is no GPU memory to take back."""

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **_: Any
    ) -> TokenOutput:
        while not self._running.is_set():
            await self._running.wait()
        session = self._conversation(prompt_ids) or request_id
        self._in_flight += 1
        self._idle.clear()
        try:
            outputs = await self._sample(session, prompt_ids, sampling_params)
        except Overflow as error:
            raise ValueError(f"The prompt exceeds the model's maximum context length. {error}") from None
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()
        ids = [token for output in outputs for token in output.ids]
        self._remember(session, prompt_ids + ids)
        logprobs = [logprob for output in outputs for logprob in output.logprobs or ()]
        return TokenOutput(
            token_ids=ids,
            log_probs=logprobs if sampling_params.get("logprobs") else None,
            routed_experts=outputs[-1].routed_experts if self._config.enable_rollout_routing_replay else None,
            stop_reason="completed" if outputs[-1].finish in ("stop", "length") else "aborted",
            extra_fields={"global_steps": self._global_steps},
        )

    async def _sample(self, session: str, prompt: list[int], params: dict[str, Any]) -> list[Output]:
        room = params.get("max_tokens") or self._config.response_length
        if limit := self._config.max_model_len:
            room = min(room, limit - len(prompt))
        if room < 1:
            raise Overflow(f"It has {len(prompt)} tokens.")
        sampling = {name: value for name, value in params.items() if name in SAMPLING}
        generation = Generation(session, Prompt.of(prompt), room, sampling, params.get("stop_token_ids") or ())
        outputs = []
        async with contextlib.aclosing(self._engine.generate(generation)) as stream:
            async for output in stream:
                outputs.append(output)
                if not self._running.is_set():
                    break
        return outputs

    def _conversation(self, prompt: list[int]) -> str | None:
        """verl gives each turn a new id, so the engine's cache is found by the tokens that the prompt begins with."""
        found = next((name for name, ids in self._conversations.items() if prompt[: len(ids)] == ids), None)
        if found:
            del self._conversations[found]
        return found

    def _remember(self, session: str, ids: list[int]) -> None:
        self._conversations[session] = ids
        if len(self._conversations) > CONVERSATIONS:
            del self._conversations[oldest := next(iter(self._conversations))]
            self._engine.release(oldest)
