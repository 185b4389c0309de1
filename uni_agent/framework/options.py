"""The settings of `uni-agent run-verl`, and what can be refused without starting anything."""

from __future__ import annotations

import importlib.util
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from uni_agent.batch.options import RunOptions
from uni_agent.errors import BadInput
from uni_agent.gateway.engines import engine_class
from uni_agent.gateway.parsers import check_name
from uni_agent.schema import Count
from uni_agent.service.options import MAX_GATEWAYS, Flag, PathText

GPU_ENGINES = ("vllm", "sglang")
EXTRA = ("verl", "transfer_queue", "torch", "transformers", "fastapi", "uvicorn", "cachetools")


class VerlOptions(RunOptions):
    limit: Annotated[Count | None, Flag("N", "run the first N rows only", aliases=("--max-samples",))] = None
    model_path: Annotated[
        PathText, Flag("M", "the checkpoint: a Hugging Face id or a folder [env: MODEL]", aliases=("--model",))
    ] = Field(min_length=1)
    served_model_name: Annotated[
        str | None, Flag("NAME", "the model's name for agents and results (default: the end of its path)")
    ] = None
    engine: Annotated[str, Flag("NAME", "vllm (the default), sglang, or with no GPU: cpu or module:Class")] = "vllm"
    gateway_count: Annotated[Count | None, Flag("N", "gateway actors (default: 4, or 1 with no GPU)")] = Field(
        None, le=MAX_GATEWAYS
    )
    max_model_len: Annotated[
        Count | None, Flag("N", "the engine's context length (default: the task config's max_total_tokens)")
    ] = None
    tensor_parallel_size: Annotated[Count, Flag("N", "GPUs for each replica", aliases=("--tp",))] = 4
    nnodes: Annotated[Count, Flag("N", "nodes for the engine")] = 1
    n_gpus_per_node: Annotated[Count, Flag("N", "GPUs to use on each node")] = 8
    gpu_memory_utilization: Annotated[float, Flag("F", "the share of each GPU's memory that the engine takes")] = Field(
        0.9, gt=0, le=1
    )
    enable_rollout_routing_replay: Annotated[bool, Flag(None, "record a mixture-of-experts model's routing")] = False
    join_transfer_queue: Annotated[
        bool, Flag(None, "write to the cluster's existing TransferQueue, and leave it running")
    ] = False

    @property
    def on_gpus(self) -> bool:
        return self.engine in GPU_ENGINES

    @property
    def gpus(self) -> int:
        return self.nnodes * self.n_gpus_per_node

    @model_validator(mode="before")
    @classmethod
    def _model_is_the_path(cls, data: Any) -> Any:
        """Here the variable MODEL, like --model, means the checkpoint."""
        return {"model_path": data["model"], **data} if data.get("model") else data

    @model_validator(mode="after")
    def _replicas_fill_the_nodes(self) -> Self:
        size, per_node = self.tensor_parallel_size, self.n_gpus_per_node
        checked = self.on_gpus or "tensor_parallel_size" in self.model_fields_set
        if checked and (self.gpus % size or max(size, per_node) % min(size, per_node)):
            raise ValueError(
                f"--tensor-parallel-size {size} does not divide the GPUs: --nnodes {self.nnodes} with "
                f"--n-gpus-per-node {per_node}. Choose a divisor of {per_node}, or whole nodes that divide {self.gpus}."
            )
        return self


def check_installed(options: VerlOptions) -> None:
    check_name(options.tool_parser)
    engine_class(options.engine)
    if absent := [name for name in EXTRA if not importlib.util.find_spec(name)]:
        raise BadInput(f"run-verl needs {', '.join(absent)}. Install the extra: pip install 'uni-agent[verl]'.")
    if options.enable_rollout_routing_replay and options.engine == "cpu":
        raise BadInput("--engine cpu records no expert routing. Leave out --enable-rollout-routing-replay.")
