"""Attempts on Ray actors. Importing this package loads neither Ray nor any other library; its modules do."""

import os

JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"  # what `ray job submit` gives the job's command


def in_ray_job() -> bool:
    return JOB_CONFIG in os.environ


def wants_ray(workers: int | None) -> bool:
    return in_ray_job() if workers is None else workers > 0
