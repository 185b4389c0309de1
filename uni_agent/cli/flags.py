"""Command-line flags, made from the fields of an options class. The class checks their values."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from uni_agent.service.options import GatewayOptions, flag_name, flags_of


def add_flags(
    parser: argparse.ArgumentParser, options: type[BaseModel], only: Collection[str] = (), without: Collection[str] = ()
) -> None:
    gateway = parser.add_argument_group("to record exact tokens, through gateways in front of an engine")
    for name, flag in flags_of(options).items():
        if name in without or (only and name not in only):
            continue
        default = options.model_fields[name].default
        text = (
            flag.help
            + (f" (default: {default})" if type(default) in (int, float) else "")
            + (f" [env: {flag.env}]" if flag.env else "")
        )
        how: dict[str, Any] = {"metavar": flag.metavar} if flag.metavar else {"action": "store_true"}
        how |= {"action": "append"} if flag.repeated else {"action": "extend", "nargs": "+"} if flag.many else {}
        group = gateway if name in GatewayOptions.model_fields else parser
        group.add_argument(flag_name(name), *flag.aliases, help=text, **how)


def given(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: value for name, value in vars(args).items() if name != "argv"}
    if words := values.get("instance_ids"):
        names = re.split(r"[,\r\n\ufeff]", ",".join(words))  # also what `"$(cat ids.txt)"` gives
        values["instance_ids"] = [name.strip() for name in names if name.strip()] or words
    return values
