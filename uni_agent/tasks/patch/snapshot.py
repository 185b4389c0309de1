"""The agent's patch: the change from the tree that it started on.

The starting files and ignore rules are copied to a git directory of our own, so nothing that the agent does to
.git, .gitignore or .gitattributes can hide a change. The files of a submodule count as files of the repository.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from uni_agent.errors import Kind, Wrecked
from uni_agent.sandbox import Sandbox
from uni_agent.sandbox.quoting import quote
from uni_agent.tasks.patch import diffs, git

PATCH_LIMIT = 32 << 20
NEW_BYTES_LIMIT = 12 << 20
NEW_FILES_LIMIT = 5000
LEFT_OUT = b"# New files left out for their size or number: "  # git skips text before a patch

_CACHES = (
    "__pycache__/ *.pyc *.egg-info/ .eggs/ .tox/ .nox/ .pytest_cache/ .mypy_cache/ .ruff_cache/ .hypothesis/ /.venv/"
)

# Prints each file that is not in our index, as ./PATH, unless the starting rules ignore it; but an ignored file that
# the agent made and staged is printed. Git does not look into a nested repository, so `find` does. A file may vanish.
_NEW_FILES = r"""
new_files() {
  git ls-files -z --others --exclude-from=$own/caches | sed -z 's|^|./|' |
    xargs -0r sh -c 'find "$@" -name .git -prune -o \( -type f -o -type l \) -print0; :' sh | sort -z >$own/new
  (cd $own/rules; GIT_WORK_TREE=$PWD git check-ignore --no-index -z --stdin <$own/new || [ $? = 1 ]) >$own/ignored
  { [ -f .git/index ] && GIT_INDEX_FILE=$PWD/.git/index git ls-files -z 2>/dev/null || :; } | sed -z 's|^|./|' |
    sort -z | comm -z -23 - $own/ignored_at_start >$own/staged
  comm -z -23 $own/ignored $own/staged | comm -z -23 $own/new -
}
"""

_START = rf"""
tree=$(git rev-parse 'HEAD^{{tree}}')
use_own_git
echo $tree | GIT_DIR=.git git -c core.fsync=none pack-objects -q --revs --window=0 --compression=1 \
  $own/git/objects/pack/pack >/dev/null
echo '{_CACHES}' | tr ' ' '\n' >$own/caches
[ ! -f .git/info/exclude ] || cat .git/info/exclude >$own/git/info/exclude
mkdir -p $own/rules
find . -name .git -prune -o -name .gitignore -type f -exec cp --parents -t $own/rules {{}} +
git read-tree $tree
{git.SUBMODULES} | git update-index --force-remove -z --stdin
: >$own/ignored_at_start
git add --update
new_files | git update-index --add --remove --replace -z --stdin
mv $own/ignored $own/ignored_at_start
git write-tree
"""

_LIST = r"""
use_own_git
git add --update
new_files | xargs -0r sh -c 'stat --printf "%s %n\0" "$@"; :' sh
"""
_DIFF = "diff-index --cached --patch --binary --no-renames --ignore-submodules"
_ADD = "use_own_git; git update-index --add --remove --replace -z --stdin\n"
_AS_BINARY = "use_own_git; xargs -0 git --literal-pathspecs -c diff.own.binary=true "
_MAKE_READABLE = r"find . ! -type l ! -readable -exec chmod u+rX {} \; , \( -type p -o -type s \) -delete || :"


async def mark_start(sandbox: Sandbox) -> str:
    """Record the tree as it is now, with the image's uncommitted edits, and return its id."""
    tree = await git.must_run(sandbox, Kind.SETUP_FAILED, "record the starting tree", _NEW_FILES + _START)
    return tree.decode().strip()


async def take(sandbox: Sandbox, start: str, always: Collection[str] = ()) -> bytes:
    """The change since `start`. New files in `always` are taken even if they are ignored."""
    listing = await _step(sandbox, _NEW_FILES + _LIST)
    entries = (entry.partition(b" ./") for entry in listing.split(b"\0"))
    sizes = {name: int(size) for size, _, name in entries if name and size.isdigit()}
    kept, dropped = choose(sizes)
    names = b"".join(b"./%b\0" % name for name in kept)
    forced = "".join(f"git update-index --add -- {quote(name)} 2>/dev/null || :\n" for name in always)
    patch = await _step(sandbox, f"{_ADD}{forced}git {_DIFF} {start}", names)
    return (LEFT_OUT + b"%d\n" % dropped if dropped else b"") + await _as_utf8(sandbox, start, patch)


async def _as_utf8(sandbox: Sandbox, start: str, patch: bytes) -> bytes:
    """Give changes to text in other encodings in git's binary form, so that a predictions file can hold the patch."""
    parts = diffs.sections(patch)
    others = {part.path for part in parts if part.text.decode(errors="replace").encode() != part.text}
    if not others:
        return patch
    names = b"".join(diffs.to_bytes(path) + b"\0" for path in sorted(others))
    binary = await _step(sandbox, f"{_AS_BINARY}{_DIFF} {start} --", names)
    return b"".join(part.text for part in parts if part.path not in others) + binary


def choose(sizes: dict[bytes, int]) -> tuple[list[bytes], int]:
    """The new files to take, and how many did not fit. Small files in small folders come first; environments never."""
    marks = (b"/pyvenv.cfg", b"/conda-meta/history")
    environments = tuple(name[: 1 - len(mark)] for name in sizes for mark in marks if name.endswith(mark))
    names = [name for name in sizes if not name.startswith(environments)]
    folder_sizes = Counter(name.partition(b"/")[0] for name in names)
    kept: list[bytes] = []
    room = NEW_BYTES_LIMIT
    names.sort(key=lambda name: (sizes[name] > 1 << 20, folder_sizes[name.partition(b"/")[0]], sizes[name]))
    for name in names:
        if sizes[name] <= room and len(kept) < NEW_FILES_LIMIT:
            kept.append(name)
            room -= sizes[name]
    return kept, len(names) - len(kept)


async def _step(sandbox: Sandbox, script: str, stdin: bytes = b"") -> bytes:
    """Run a git script, with retries: a background job may change a file meanwhile, or a file may be unreadable."""
    for repair in ("", _MAKE_READABLE, _MAKE_READABLE):
        done = await git.run(sandbox, f"{repair}\nrm -f $own/git/index.lock\n{script}", stdin, PATCH_LIMIT)
        if done.cut:
            raise Wrecked("patch_too_large", f"the patch is larger than {PATCH_LIMIT >> 20} MiB")
        if done.ok:
            return done.output
        if done.timed_out:
            break
    await sandbox.check()
    raise Wrecked("patch_lost", f"the agent's change cannot be read: {git.complaint(done)}")
