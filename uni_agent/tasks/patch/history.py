"""Remove the git history that may hold the fix: all that is not an ancestor of HEAD, or all of it."""

from __future__ import annotations

from uni_agent.errors import Kind
from uni_agent.sandbox import Sandbox
from uni_agent.tasks.patch import git
from uni_agent.tasks.patch.spec import Setup

# Of a git directory, only what is named here stays, so reflogs, stashes, ORIG_HEAD and the like need no list. Tags of
# ancestors stay because builds read their version from them. The objects are walked once. If that reaches all there
# are, the packs are left alone; else the reached ones are copied to a new pack, with no search for new deltas.
_PRUNE = (
    r"""
prune() (
  export GIT_WORK_TREE=$1 GIT_DIR
  GIT_DIR=$(git rev-parse --resolve-git-dir "$1/.git")
  cd "$GIT_DIR"
  rm -f info/{grafts,refs}
  git for-each-ref --merged HEAD --format='%(objectname) %(refname)' refs/heads refs/tags >$own/refs
  find . -mindepth 1 -maxdepth 1 -regextype posix-extended \
    ! -regex './(HEAD|config|description|hooks|index|sharedindex.*|info|modules|objects|shallow)' -exec rm -rf {} +
  mkdir -p refs/{heads,tags} objects/pack
  mv $own/refs packed-refs
  for remote in $(git remote); do git config --remove-section "remote.$remote"; done

  git rev-list --objects --no-object-names --all --indexed-objects HEAD -- >$own/objects
  declare -A found
  while read -r key value; do found[$key]=$value; done < <(git count-objects -v)
  stored=$((${found[count:]} + ${found[in-pack:]}))
  if [[ $stored != $(wc -l <$own/objects) || ${found[garbage:]} != 0 || ${found[alternate:]} ]]; then
    pack=$(git -c core.fsync=none pack-objects -q --window=0 --compression=1 --delta-base-offset \
      "$GIT_DIR/objects/pack/pack" <$own/objects)
    find objects -mindepth 1 ! -path objects/pack ! -name "pack-$pack.pack" ! -name "pack-$pack.idx" -delete
  fi
  rm -rf $own/objects objects/info
  mkdir objects/info
  git cat-file -e 'HEAD^{tree}'

  cd "$1"
  """
    + git.SUBMODULES
    + r""" | while IFS= read -rd '' path; do
    if git rev-parse --resolve-git-dir "$1/$path/.git" >/dev/null 2>&1; then prune "$1/$path" </dev/null; fi
  done
)
prune "$PWD"
"""
)

# After this, every old commit is "not an ancestor of HEAD". A branch's name may tell the kind of bug, so none stays.
NEW_ROOT = r"""
git add --update
commit=$(git -c user.name=uni-agent -c user.email=uni-agent@localhost commit-tree -m 'Initial commit' $(git write-tree))
rm -rf .git/{refs/heads/*,packed-refs,shallow}
sed -i '/^\[branch /,/^\[/{/^\[branch /d;/^\[/!d}' .git/config
echo 'ref: refs/heads/main' >.git/HEAD
git update-ref refs/heads/main $commit
"""

# For a set-up script that changes the source: what was compiled from the old source must go. Other build tools name
# their products too freely for that. Go's cache is searched for this project's entries, so that the rest stay.
REMOVE_BYTECODE = rf"""
find . -name .git -prune -o -name '*.py[co]' -type f -print0 | sort -z |
  comm -z -23 - <(git ls-files -z | sed -z 's|^|./|' | sort -z) | xargs -0r rm -f
if [ -f go.mod ]; then
  {{ grep -rlZF {git.WORKDIR}/ "${{GOCACHE:-/root/.cache/go-build}}" 2>/dev/null || :; }} | xargs -0r rm -f
fi
"""


async def set_up(sandbox: Sandbox, setup: Setup, kind: Kind, *, for_agent: bool, prune: bool = True) -> None:
    """Turn the image into the instance. With `prune`, no history but the ancestors of HEAD is left."""
    steps = [setup.script, setup.hide if for_agent else ""]
    steps += [NEW_ROOT if setup.new_history else "", _PRUNE if prune else ""]
    if any(steps):
        await git.must_run(
            sandbox, kind, "prepare the repository", git.NEEDS_REPOSITORY + "\n".join(steps), setup.stdin
        )


async def remove_later_history(sandbox: Sandbox, kind: Kind) -> None:
    await set_up(sandbox, Setup(), kind, for_agent=False)
