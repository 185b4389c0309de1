"""The settings that `uni-agent serve` adds to a service's."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from uni_agent.schema import Count
from uni_agent.service.options import Flag, PathText, ServiceOptions


class ServeOptions(ServiceOptions):
    task_config: Annotated[PathText, Flag("FILE", "the task config, as YAML")]
    host: Annotated[str, Flag("H", "the address to listen on (default: 127.0.0.1)")] = "127.0.0.1"
    port: Annotated[int, Flag("P", "the port to listen on; 0 takes a free one")] = Field(ge=0, le=65535)
    max_queued: Annotated[Count, Flag("N", "how many rollouts may wait, beyond --concurrency")] = 4096
    max_results: Annotated[Count, Flag("N", "how many finished rollouts to keep")] = 4096
    max_results_mb: Annotated[Count, Flag("N", "how many megabytes of finished rollouts to keep")] = 2048
    max_body_mb: Annotated[Count, Flag("N", "the largest request, in megabytes")] = 32
