"""A verl replica with no GPU, on one of the gateway's engines."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.replica import RolloutMode, RolloutReplica, RolloutReplicaRegistry, TokenOutput

from uni_agent.gateway import Engine, Generation, Output, Overflow, Prompt, Settings
from uni_agent.gateway.engines import engine_class
from uni_agent.gateway.engines.cpu import CpuEngine
from uni_agent.gateway.wire.fields import SAMPLING

CONVERSATIONS = 8  # that are remembered, as many as the cpu engine keeps a cache for


def register(engine: str = "cpu") -> None:
    """Let `rollout.name` be `engine`: "cpu", or a gateway engine as `module:Class`."""
    RolloutReplicaRegistry.register(engine, lambda: EngineReplica)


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
        server = ray.remote(num_cpus=0)(EngineServer).options(**options).remote()
        await server.start.remote(self.config, self.model_config.path)
        self.servers, self._server_handle = [server], server
        self._server_address = f"{self.config.name}-{self.replica_rank}"


class EngineServer:
    """Answers as verl's vLLM server does."""

    _engine: Engine

    def __init__(self) -> None:
        self._global_steps: int | None = None
        self._conversations: dict[str, list[int]] = {}

    async def start(self, config: Any, model_path: str) -> None:
        self._config = config
        if config.name == "cpu":
            self._engine = CpuEngine(model_path, processed_logprobs=config.logprobs_mode == "processed_logprobs")
        else:
            self._engine = engine_class(config.name).from_settings(Settings(model_path))
        await self._engine.start()

    async def set_global_steps(self, global_steps: int) -> None:
        self._global_steps = global_steps

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **_: Any
    ) -> TokenOutput:
        session = self._conversation(prompt_ids) or request_id
        try:
            outputs = await self._sample(session, prompt_ids, sampling_params)
        except Overflow as error:
            raise ValueError(f"The prompt passes the model's maximum context length. {error}") from None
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
        async with contextlib.aclosing(self._engine.generate(generation)) as outputs:
            return [output async for output in outputs]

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
