"""The flags that the commands which run rollouts share. Values are checked by `RunOptions`."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import Any


def add_batch_flags(parser: argparse.ArgumentParser, *limit_aliases: str) -> None:
    add = parser.add_argument
    add("--data-path", metavar="FILE", help="rows, as parquet or JSON Lines [DATA_PATH]")
    add("--task-config", metavar="FILE", help="the task config, as YAML")
    add("--set", action="append", metavar="KEY=VALUE", help="override a YAML value in every entry; may be repeated")
    add("--limit", *limit_aliases, metavar="N", help="run the first N rows only")
    add("--instance-ids", nargs="+", action="extend", metavar="ID", help="run these rows only; commas also separate")
    add("--n", metavar="N", help="rollouts for each row (1)")
    add("--concurrency", metavar="N", help="most rollouts in flight, over all workers (128) [GLOBAL_CONCURRENCY]")
    add("--workers", metavar="N", help="Ray actors; unset and outside a Ray job, no Ray [NUM_WORKERS]")
    add("--attempts", metavar="N", help="most attempts for a rollout that meets infrastructure faults (3)")
    add("--outage-timeout", metavar="S", help="how long to wait for an endpoint that goes away (600)")
    add("--log-dir", metavar="DIR", help="folder for the journal and logs; '' for no files [UNI_AGENT_LOG_DIR]")
    add("--run-id", metavar="ID", help="names the run; the same id and --log-dir resume it")
    add("--result-path", metavar="FILE", help="write the result JSON here")


def add_endpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base-url", metavar="URL", help="the model API, such as http://localhost:8000/v1 [BASE_URL]")
    add("--model", metavar="NAME", help="the model's name at that API [MODEL]")
    add("--api-key", metavar="KEY", help="prefer the variable, which no process list shows [API_KEY]")


def add_gateway_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("in place of --base-url: through gateways, which keep exact tokens").add_argument
    add("--model-path", metavar="M", help="the checkpoint: a Hugging Face id or a folder")
    add("--engine", metavar="NAME", help="vllm (the default), sglang, cpu or module:Class")
    add("--engine-url", action="append", metavar="URL", help="an engine server's root; once for each replica")
    add_tool_parser_flag(add)
    add("--gateway-count", metavar="N", help="gateway processes (one for each 64 rollouts in flight, at most 4)")
    add("--max-model-len", metavar="N", help="the context length, if it is to be less than the engine's")
    add("--chat-template", metavar="FILE", help="a Jinja template to use in place of the checkpoint's")


def add_tool_parser_flag(add: Callable[..., object]) -> None:
    add("--tool-parser", metavar="NAME", help="qwen3_coder (the default), hermes or module:Class [TOOL_PARSER]")


def given(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: value for name, value in vars(args).items() if name != "argv"}
    if words := values.get("instance_ids"):
        names = re.split(r"[,\r\n\ufeff]", ",".join(words))  # also what `"$(cat ids.txt)"` gives
        values["instance_ids"] = [name.strip() for name in names if name.strip()] or words
    return values
