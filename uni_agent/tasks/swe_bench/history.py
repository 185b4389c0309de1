"""Remove all git history that is not an ancestor of HEAD, since later commits may hold the fix."""

from __future__ import annotations

from uni_agent.errors import Kind
from uni_agent.sandbox import Sandbox
from uni_agent.tasks.swe_bench import git

# Of .git, only what is named here stays, so reflogs, stashes, ORIG_HEAD and the like need no list. Tags of ancestors
# stay because builds read their version from them. The objects are walked once. If that reaches all there are, the
# packs are left alone; else the reached ones are copied to a new pack, with no search for new deltas.
_SCRIPT = r"""
rm -f .git/info/{grafts,refs}
git for-each-ref --merged HEAD --format='%(objectname) %(refname)' refs/heads refs/tags >$own/refs
find .git -mindepth 1 -maxdepth 1 -regextype posix-extended \
  ! -regex '.git/(HEAD|config|description|hooks|index|sharedindex.*|info|modules|objects|shallow)' -exec rm -rf {} +
mkdir -p .git/refs/{heads,tags} .git/objects/pack
mv $own/refs .git/packed-refs
for remote in $(git remote); do git config --remove-section "remote.$remote"; done

git rev-list --objects --no-object-names --all --indexed-objects HEAD >$own/objects
declare -A found
while read -r key value; do found[$key]=$value; done < <(git count-objects -v)
stored=$((${found[count:]} + ${found[in-pack:]}))
if [[ $stored != $(wc -l <$own/objects) || ${found[garbage:]} != 0 || ${found[alternate:]} ]]; then
  pack=$(git -c core.fsync=none pack-objects -q --window=0 --compression=1 --delta-base-offset \
    .git/objects/pack/pack <$own/objects)
  find .git/objects -mindepth 1 ! -path .git/objects/pack ! -name "pack-$pack.pack" ! -name "pack-$pack.idx" -delete
fi
rm -rf $own/objects .git/objects/info
mkdir .git/objects/info
git cat-file -e 'HEAD^{tree}'
"""


async def remove_later_history(sandbox: Sandbox, kind: Kind) -> None:
    await git.must_run(sandbox, kind, "prepare the repository", git.NEEDS_REPOSITORY + _SCRIPT)
