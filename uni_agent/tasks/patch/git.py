"""Run our own git scripts in a sandbox, out of reach of the settings of the image and of the agent."""

from __future__ import annotations

from uni_agent.errors import Fault, Kind
from uni_agent.sandbox import ExecResult, Sandbox

WORKDIR = "/testbed"
TIMEOUT = 600
OUTPUT_LIMIT = 64 << 20

# `$own` is our folder. `git` works on the repository in /testbed; after `use_own_git`, on one of ours whose work
# tree is /testbed, and which takes every file as plain bytes.
_PRELUDE = f"""
set -eo pipefail
own=/.uni-agent/swe-bench
mkdir -p $own 2>/dev/null || {{ own=/var/tmp/uni-agent-swe-bench; mkdir -p $own; }}
unset ${{!GIT_@}} XDG_CONFIG_HOME
export HOME=$own LC_ALL=C GIT_CONFIG_NOSYSTEM=1 GIT_ATTR_NOSYSTEM=1 GIT_NO_REPLACE_OBJECTS=1
export GIT_DIR={WORKDIR}/.git GIT_WORK_TREE={WORKDIR}
fail() {{ echo "$1" >&2; exit 1; }}
use_own_git() {{
  GIT_DIR=$own/git
  [ ! -d $GIT_DIR ] || return 0
  mkdir -p $GIT_DIR/{{objects/pack,refs,info}}
  echo 'ref: refs/heads/none' >$GIT_DIR/HEAD
  printf '%s\\n' [core] protectNTFS=false compression=1 >$GIT_DIR/config
  echo '* -text -filter -ident !eol !working-tree-encoding diff=own' >$GIT_DIR/info/attributes
}}
cd {WORKDIR} 2>/dev/null || fail 'there is no folder {WORKDIR}'
"""
NEEDS_REPOSITORY = f"""
type git >/dev/null 2>&1 || fail 'the image has no git'
[ -d .git ] && git rev-parse -q --verify HEAD >/dev/null || fail '{WORKDIR} is not a git repository with a commit'
"""
SUBMODULES = r"git ls-files -sz | sed -zn 's/^160000 [^\t]*\t//p'"  # prints their paths, each followed by NUL


def apply_with_fuzz(*, reverse: bool = False) -> str:
    """A script that applies a row's patch from its input. That may need fuzz where the image has edited a file."""
    flag = "-R" if reverse else ""
    return f"""( use_own_git; cat >$own/row.patch
git apply {flag} --whitespace=nowarn $own/row.patch ||
  patch {flag} --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i $own/row.patch >&2
rm $own/row.patch )
"""


async def run(sandbox: Sandbox, script: str, stdin: bytes = b"", limit: int = OUTPUT_LIMIT) -> ExecResult:
    """Run `script` in /testbed under `set -e`, with the variables and functions of the prelude above."""
    return await sandbox.exec(
        _PRELUDE + script, stdin=stdin, timeout=TIMEOUT, limit=limit, split_stderr=True, tidy=True
    )


async def must_run(sandbox: Sandbox, kind: Kind, step: str, script: str, stdin: bytes = b"") -> bytes:
    """Run a step that nothing of the agent's can have touched, so that its failure is a fault."""
    done = await run(sandbox, script, stdin)
    if not done.ok:
        await sandbox.check()
        raise Fault(kind, f"cannot {step}: {complaint(done)}")
    return done.output


def complaint(done: ExecResult) -> str:
    if done.timed_out:
        return f"it took more than {TIMEOUT} s"
    return done.stderr[-2000:].decode(errors="replace").strip() or f"exit status {done.status}"
