"""The settings that a batch run adds to a service's: which rows to run, and where the result goes."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, Field

from uni_agent.schema import Amount, Count
from uni_agent.service.options import Flag, PathText, ServiceOptions, check_utf8

StoredPath = Annotated[PathText, AfterValidator(check_utf8)]


class RunOptions(ServiceOptions):
    # From Python, the rows and the task config may be values instead. The job then holds them, and these are None.
    data_path: Annotated[StoredPath | None, Flag("FILE", "rows, as parquet or JSON Lines", "DATA_PATH")] = None
    task_config: Annotated[StoredPath | None, Flag("FILE", "the task config, as YAML")] = None
    limit: Annotated[Count | None, Flag("N", "run the first N rows only")] = None
    instance_ids: Annotated[list[str], Flag("ID", "run these rows only; commas also separate", many=True)] = []
    n: Annotated[Count, Flag("N", "rollouts for each row")] = Field(1, le=10_000)
    max_cost: Annotated[
        Amount | None, Flag("X", "stop, ready to resume, once all launches have cost this many dollars")
    ] = None
    result_path: Annotated[PathText | None, Flag("FILE", "write the result JSON here")] = None
