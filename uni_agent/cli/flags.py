"""The flags that the commands which run rollouts share. Values are checked by `RunOptions`."""

from __future__ import annotations

import argparse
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


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name != "argv"}
