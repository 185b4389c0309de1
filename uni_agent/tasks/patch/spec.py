"""What the core needs to know about one instance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from uni_agent.tasks.patch.log import SWEBENCH_5, EvalLog, Rules
from uni_agent.tasks.patch.parsers import LogFormat
from uni_agent.tasks.patch.steering import Steering


@dataclass(frozen=True)
class Setup:
    """Scripts that turn the image into the instance. They run as described in `git.run`."""

    script: str = ""  # runs in every sandbox
    stdin: bytes = b""
    hide: str = ""  # runs next, in the agent's sandbox only
    new_history: bool = False  # replace all of the history by one commit, because an ancestor of HEAD may hold the fix


@dataclass(frozen=True)
class EvalSpec:
    script: str  # bash that prints START and END around the tests; it finds `test_patch` beside it as test.patch
    log_format: LogFormat
    fail_to_pass: Sequence[str]
    pass_to_pass: Sequence[str]
    steering: Steering
    rules: Rules = SWEBENCH_5  # those of the set's own harness
    expected: Mapping[str, str] | None = None  # if set, the statuses must be exactly these, failures included
    gold: bytes = b""
    gold_reversed: bool = False  # the fix is `gold` applied in reverse
    test_patch: bytes = b""
    base_commit: str = "HEAD"  # the files of `test_patch` are reset to it
    protected: frozenset[str] = frozenset()  # further paths whose changes are never graded
    find_protected: str = ""  # a script that prints more of them, each followed by NUL
    setup: Setup = Setup()
    activate: str = ""  # bash that puts the agent's shell into the project's environment

    def new_log(self, *, strict: bool, nonce: str = "") -> EvalLog:
        rules = self.rules.strict() if strict else self.rules
        return EvalLog(self.log_format, self.fail_to_pass, self.pass_to_pass, nonce, rules, self.expected)
