"""A record of the tests that the runner has really passed, kept apart from the log, which any code can print to.

Each line of it is `+name` for a test that passed, or `~name` for one that was skipped or failed as expected.

In Python, a `.pth` file in each of the image's environments wraps the method through which pytest, unittest or sympy's
runner learns of a result. That adds no plugin, variable, path or module that a test could notice. In Go, the package
`testing` gets one more call where it reports a test.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Set

from uni_agent.errors import Kind
from uni_agent.sandbox import Sandbox
from uni_agent.tasks.patch import git
from uni_agent.tasks.patch.log import PASSING
from uni_agent.tasks.patch.parsers import LogFormat
from uni_agent.tasks.patch.parsers.base import PASSED
from uni_agent.tasks.patch.spec import EvalSpec

# The image's Python may be 3.5. The functions of `os` are bound before a test can mock them.
_HOOKS = r"""
import sys
from os import O_APPEND, O_WRONLY, close, open, write

def note(mark, *names):
    record = open(RECORD, O_WRONLY | O_APPEND)
    try:
        write(record, "".join(mark + name + "\n" for name in names if name).encode("utf-8", "replace"))
    finally:
        close(record)

def watch(owner, method, observe):
    original = getattr(owner, method)
    def watched(*args, **kwargs):
        try:
            observe(*args, **kwargs)
        except Exception:
            pass
        return original(*args, **kwargs)
    setattr(owner, method, watched)

def pytest(module):
    original = module.Session.pytest_runtest_logreport
    def watched(self, report):  # pluggy reads the names of the parameters
        try:
            if report.skipped or (report.passed and report.when == "call"):
                note("~" if report.skipped else "+", self.config.cwd_relative_nodeid(report.nodeid))
        except Exception:
            pass
        return original(self, report)
    watched.__dict__.update(original.__dict__)
    module.Session.pytest_runtest_logreport = watched

def unittest(module):
    for method, mark in ("addSuccess", "+"), ("addSkip", "~"), ("addExpectedFailure", "~"):
        watch(module.TestResult, method, lambda _, test, *why, m=mark: note(m, str(test), test.shortDescription()))

def sympy(module):
    watch(module.PyTestReporter, "test_pass", lambda self, *_, **__: note("+", self._active_f.__name__))

RUNNERS = {
    "_pytest.main": pytest, "unittest.result": unittest,
    "sympy.testing.runtests": sympy, "sympy.utilities.runtests": sympy,
}

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name not in RUNNERS:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader
        spec = PathFinder.find_spec(name, path)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        def exec_module(module):
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            try:
                RUNNERS[name](module)
            except Exception:
                pass
        spec.loader.exec_module = exec_module
        return spec

sys.meta_path.insert(0, Finder())
"""
_ENVIRONMENTS = "{/usr,/usr/local,/{,testbed/}{.,}venv,{/opt,/root,/home/*}/{*,.venv,*/envs/*,.pyenv/versions/*}}"
_PYTHON = f"import sys; exec({_HOOKS!r}, {{'RECORD': '@OWN@/witness'}})"
_INSTALL_PYTHON = f"""for folder in {_ENVIRONMENTS}/lib/python3*/{{site,dist}}-packages; do
  if printf '%s\\n' "$code" 2>/dev/null >"$folder/uni-agent-witness.pth"; then echo "$folder"; fi
done"""

# It calls only what the package exports, so it compiles in every version from 1.8 on.
_GO = r"""package testing

import "os"

func uniAgentWitness(t *T) {
    mark := "+"
    if t.Failed() {
        return
    } else if t.Skipped() {
        mark = "~"
    }
    if record, err := os.OpenFile("@OWN@/witness", os.O_WRONLY|os.O_APPEND, 0); err == nil {
        record.WriteString(mark + t.Name() + "\n")
        record.Close()
    }
}"""
_INSTALL_GO = r"""report='^func (t \*T) report() {$'
for folder in {"$(cd /; go env GOROOT 2>/dev/null || :)",/usr/local/go}/src/testing; do
  grep -qs "$report" "$folder/testing.go" && grep -qs '^func (c \*common) Name() ' "$folder/testing.go" || continue
  printf '%s\n' "$code" 2>/dev/null >"$folder/uni_agent_witness.go" || continue
  if sed -i "s/$report/& uniAgentWitness(t)/" "$folder/testing.go"; then echo "$folder"; fi
done"""
_LANGUAGES = {"python": (_PYTHON, _INSTALL_PYTHON), "go": (_GO, _INSTALL_GO)}


async def install(sandbox: Sandbox, language: str) -> bool:
    """Call this before the patch is applied. Returns whether the image has a runner that will keep the record."""
    if language not in _LANGUAGES:
        return False
    code, script = _LANGUAGES[language]
    script = f"code=$(cat); code=${{code/@OWN@/$own}}; : >$own/witness; chmod 666 $own/witness\n{script}"
    return bool(await git.must_run(sandbox, Kind.GRADING_FAILED, "watch the test runner", script, code.encode()))


async def unconfirmed(sandbox: Sandbox, spec: EvalSpec) -> frozenset[str]:
    """The listed tests that the record lacks. A target must have passed; any other may also have been skipped."""
    record = await git.run(sandbox, "[ -f $own/witness ] && cat $own/witness")
    return await asyncio.to_thread(_unconfirmed, spec, record.text.split("\n"))


def _unconfirmed(spec: EvalSpec, record: list[str]) -> frozenset[str]:
    missing: set[str] = set()
    for listed, marks in ((spec.fail_to_pass, ("+",)), (spec.pass_to_pass, ("+", "~"))):
        wanted = {name for name in listed if spec.expected is None or spec.expected[name] in PASSING}
        missing |= _lacking(wanted, {line[1:] for line in record if line.startswith(marks)}, spec.log_format)
    return frozenset(missing)


def _lacking(wanted: Set[str], seen: Set[str], log_format: LogFormat) -> Set[str]:
    if not (wanted := wanted - seen):
        return wanted
    seen = seen | set(_as_parsed(seen, log_format))
    cut_short = {name for name in wanted - seen if name.count("[") > name.count("]")}
    return wanted - seen - {name for name in cut_short if any(other.startswith(name) for other in seen)}


def _as_parsed(names: Iterable[str], log_format: LogFormat) -> Iterable[str]:
    """The names that a set's parser would make of these in pytest's summary."""
    parser = log_format.make()
    for line in ("short test summary info", *(f"{PASSED} {name}" for name in names)):
        yield from (name for name, _ in parser(line))
