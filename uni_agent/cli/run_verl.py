"""Run an agent on rows of tasks, on an engine that verl starts, by the path that training takes."""

from __future__ import annotations

import argparse

from uni_agent.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_batch_flags(parser, "--max-samples")
    add = parser.add_argument_group("the engine").add_argument
    add("--model-path", "--model", metavar="M", help="the checkpoint: a Hugging Face id or a folder [MODEL]")
    add("--served-model-name", metavar="NAME", help="the model's name to agents and in the result")
    add("--engine", metavar="NAME", help="vllm (the default), sglang, or with no GPU: cpu or module:Class")
    flags.add_tool_parser_flag(add)
    add("--tensor-parallel-size", "--tp", metavar="N", help="GPUs for each replica (4)")
    add("--nnodes", metavar="N", help="nodes for the engine (1)")
    add("--n-gpus-per-node", metavar="N", help="GPUs to use on each (8)")
    add("--gpu-memory-utilization", metavar="F", help="the share of each GPU's memory that the engine takes (0.9)")
    add("--max-model-len", metavar="N", help="the engine's context length (the task config's max_total_tokens)")
    add("--gateway-count", metavar="N", help="gateway actors (4; with no GPU, 1)")
    add("--enable-rollout-routing-replay", action="store_true", help="record a mixture-of-experts model's routing")
    add("--join-transfer-queue", action="store_true", help="write to the cluster's running TransferQueue, and leave it")


def main(args: argparse.Namespace) -> int:
    from uni_agent.batch.options import parse_options
    from uni_agent.cli.drive import drive
    from uni_agent.framework.backend import VerlBackend
    from uni_agent.framework.options import VerlOptions

    return drive(VerlBackend(parse_options(VerlOptions, flags.given(args))), args.argv)
