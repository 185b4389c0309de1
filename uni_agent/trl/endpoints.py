"""A gateway in front of a TRL trainer's policy: its vLLM server if it has one, or else the model that it trains."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import tempfile
from collections.abc import AsyncIterator
from typing import Any

from uni_agent.config import RunEndpoint
from uni_agent.errors import BadInput
from uni_agent.gateway import Gateway, Settings
from uni_agent.gateway.engines.cpu import CpuEngine
from uni_agent.model import Endpoint
from uni_agent.service.gateways.endpoints import GatewayEndpoints
from uni_agent.service.gateways.pool import GatewayPool, Running, check_model
from uni_agent.service.item import SessionSource
from uni_agent.service.mode import Endpoints
from uni_agent.service.options import ServiceOptions
from uni_agent.service.scheduling.engines import Servers


class PolicyEndpoints(Endpoints):
    """Set `trainer` before it is opened."""

    trainer: Any

    def __init__(self, options: ServiceOptions) -> None:
        super().__init__(RunEndpoint(model_name=options.model or "policy", by_session=True))
        self._options = options

    async def servers(self, endpoint: Endpoint | None) -> Servers:
        return await self._gateways.servers(endpoint)

    @contextlib.asynccontextmanager
    async def open(self, concurrency: int) -> AsyncIterator[SessionSource]:
        trainer = self.trainer
        options = self._options.model_copy(update={"engine_url": _server_urls(trainer)})
        model = trainer.accelerator.unwrap_model(trainer.model)
        with (
            tempfile.TemporaryDirectory() as folder
        ):  # the trainer's own tokenizer and template, wherever they are from
            for part in (trainer.processing_class, model.config, model.generation_config):
                part.save_pretrained(folder)
            self._gateways = _Gateways(options, folder, trainer.chat_template_kwargs)
            opened = self._gateways.open(concurrency) if trainer.use_vllm else self._in_process(model, folder)
            async with opened as sessions:
                yield sessions

    @contextlib.asynccontextmanager
    async def _in_process(self, model: Any, folder: str) -> AsyncIterator[SessionSource]:
        settings = self._gateways.settings()

        @contextlib.asynccontextmanager
        async def launch() -> AsyncIterator[Running]:
            async with Gateway(settings, CpuEngine(folder, processed_logprobs=True, model=model)) as gateway:
                yield Running(gateway.url, asyncio.Event().wait)

        text = await asyncio.to_thread(check_model, settings)
        async with GatewayPool(settings, launch, 1, text, self._options.outage_timeout) as pool:
            yield pool.sessions


class _Gateways(GatewayEndpoints):
    def __init__(self, options: ServiceOptions, folder: str, template_kwargs: dict[str, Any]) -> None:
        super().__init__(options, folder)
        self._template_kwargs = template_kwargs

    def settings(self) -> Settings:
        return dataclasses.replace(super().settings(), chat_template_kwargs=self._template_kwargs)


def _server_urls(trainer: Any) -> list[str]:
    """The vLLM server to which the trainer sends its weights, if it has one."""
    args = trainer.args
    if not trainer.use_vllm:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise BadInput(
                "a model under FSDP or DeepSpeed cannot sample for agents. Set use_vllm and vllm_mode='server'."
            )
        return []
    if args.vllm_mode != "server":
        raise BadInput("agents cannot reach a colocated vLLM. Start `trl vllm-serve`, and set vllm_mode='server'.")
    return [args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"]
