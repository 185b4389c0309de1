"""The package's errors. A fault gets its kind where it is raised, and `POLICY` says how each kind is handled."""

from __future__ import annotations

import difflib
import errno
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class BadInput(Exception):
    """Something the user gave is wrong. The message names the place and the fix; commands exit with 2."""


class Kind(StrEnum):
    """Why an attempt failed. The values are stored in journals and results."""

    RATE_LIMITED = "rate_limited"
    MODEL_SERVER = "model_server"
    MODEL_CONNECTION = "model_connection"
    MODEL_AUTH = "model_auth"
    MODEL_NOT_FOUND = "model_not_found"
    MODEL_REQUEST = "model_request"
    MODEL_TOOLS = "model_tools"
    CONTENT_FILTER = "content_filter"
    OUTAGE = "outage"
    PAUSE_TIMEOUT = "pause_timeout"
    STOPPED = "stopped"
    SANDBOX_START = "sandbox_start"
    SANDBOX_DIED = "sandbox_died"
    SANDBOX_AUTH = "sandbox_auth"
    SANDBOX_BUDGET = "sandbox_budget"
    HOST_EXHAUSTED = "host_exhausted"
    IMAGE_MISSING = "image_missing"
    KIT_MISSING = "kit_missing"
    WORKER_DIED = "worker_died"
    NO_WORKERS = "no_workers"
    AGENT_CRASHED = "agent_crashed"
    SETUP_FAILED = "setup_failed"
    GRADING_FAILED = "grading_failed"
    NOT_REGRADABLE = "not_regradable"
    DISK_FULL = "disk_full"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Policy:
    """How faults of one kind are handled."""

    retry: bool = False  # try again, with a new sandbox and session
    run_wide: bool = False  # if the first rollouts all end this way, so will the rest
    halts: bool = False  # nothing can go on: the run stops, ready to resume
    fix: str = ""  # advice that is shown with the error


POLICY: dict[Kind, Policy] = {
    Kind.RATE_LIMITED: Policy(retry=True, run_wide=True, fix="Check the key's quota, or lower --concurrency."),
    Kind.MODEL_SERVER: Policy(retry=True, run_wide=True, fix="Check --base-url and the model server's own log."),
    Kind.MODEL_CONNECTION: Policy(retry=True, run_wide=True, fix="Check --base-url, and that the server is up."),
    Kind.MODEL_AUTH: Policy(run_wide=True, fix="Check --api-key (or API_KEY)."),
    Kind.MODEL_NOT_FOUND: Policy(run_wide=True, fix="Check --model, and the path in --base-url (often /v1)."),
    Kind.MODEL_REQUEST: Policy(run_wide=True, fix="Check --model and the agent.model values of the task config."),
    Kind.MODEL_TOOLS: Policy(run_wide=True),
    Kind.CONTENT_FILTER: Policy(),
    Kind.OUTAGE: Policy(halts=True, fix="Bring the endpoint back, or raise --outage-timeout."),
    Kind.PAUSE_TIMEOUT: Policy(fix="Leave `paused()` sooner, or raise pause_timeout."),
    Kind.STOPPED: Policy(),
    Kind.SANDBOX_START: Policy(retry=True),
    Kind.SANDBOX_DIED: Policy(retry=True),
    Kind.SANDBOX_AUTH: Policy(run_wide=True, fix="Check the sandbox provider's credentials."),
    Kind.SANDBOX_BUDGET: Policy(halts=True, fix="Raise the spend limit of the sandbox provider's account."),
    Kind.HOST_EXHAUSTED: Policy(retry=True, fix="Free some memory or disk, or lower --concurrency."),
    Kind.IMAGE_MISSING: Policy(),
    Kind.KIT_MISSING: Policy(run_wide=True, fix="Check the package manager's registry, or set agent.executable."),
    Kind.WORKER_DIED: Policy(retry=True),
    Kind.NO_WORKERS: Policy(halts=True, fix="Check `ray status` and Ray's logs on that node."),
    Kind.AGENT_CRASHED: Policy(),
    Kind.SETUP_FAILED: Policy(),
    Kind.GRADING_FAILED: Policy(),
    Kind.NOT_REGRADABLE: Policy(),
    Kind.DISK_FULL: Policy(halts=True, fix="Free some space."),
    Kind.UNKNOWN: Policy(),
}


class Fault(Exception):
    """A failure that is not the agent's doing. It never becomes a wrong answer."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message

    @property
    def policy(self) -> Policy:
        return POLICY[self.kind]


class Wrecked(Exception):
    """The agent broke its own sandbox or work. The rollout gets `flag`, and fails if it cannot be graded."""

    def __init__(self, flag: str, message: str) -> None:
        super().__init__(flag, message)
        self.flag = flag
        self.message = message

    def __str__(self) -> str:
        return self.message


def as_fault(error: Exception) -> Fault:
    """Give a kind to an exception that reached the runner without one."""
    if isinstance(error, Fault):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Fault(Kind.DISK_FULL, f"the disk is full: {error}")
    if isinstance(error, BadInput | Wrecked):  # the agent had not started, so neither is its doing
        return Fault(Kind.SETUP_FAILED, str(error))
    return Fault(Kind.UNKNOWN, f"{type(error).__name__}: {error}")


def http_kind(status: int) -> Kind:
    """The kind of a model endpoint's HTTP error."""
    if status == 429:
        return Kind.RATE_LIMITED
    if status >= 500 or status in (408, 409):
        return Kind.MODEL_SERVER
    if status in (401, 402, 403):
        return Kind.MODEL_AUTH
    return Kind.MODEL_NOT_FOUND if status in (404, 405) or 300 <= status < 400 else Kind.MODEL_REQUEST


def choices(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near, and the list."""
    names = sorted(known)
    near = difflib.get_close_matches(word, names, n=1)
    return (f"Did you mean '{near[0]}'? " if near else "") + f"Known: {', '.join(names) or 'none'}."
