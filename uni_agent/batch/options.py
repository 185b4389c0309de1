"""The settings that a batch run adds to a service's: which rows to run, and where the result goes."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator, Field

from uni_agent.schema import Amount, Count
from uni_agent.service.options import Flag, PathText, ServiceOptions, check_utf8

StoredPath = Annotated[PathText, AfterValidator(check_utf8)]


class RunOptions(ServiceOptions):
    # From Python, the rows and the task config may be values instead. The job then holds them, and these are None.
    data_path: Annotated[StoredPath | None, Flag("FILE", "the rows, as parquet or JSON Lines", "DATA_PATH")] = None
    task_config: Annotated[StoredPath | None, Flag("FILE", "the task config, as YAML")] = None
    limit: Annotated[Count | None, Flag("N", "run the first N rows only")] = None
    instance_ids: Annotated[
        list[str], Flag("ID", "run only these rows; separate the ids by spaces or commas", many=True)
    ] = []
    n: Annotated[Count, Flag("N", "rollouts for each row, up to 10,000")] = Field(1, le=10_000)
    max_cost: Annotated[
        Amount | None, Flag("X", "stop once the run has cost this many dollars, earlier launches included")
    ] = None
    result_path: Annotated[PathText | None, Flag("FILE", "write the result JSON here")] = None
