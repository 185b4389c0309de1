"""The agent behind `uni-agent grade`: it applies a patch that was made elsewhere.

The task then takes its own patch of the result, so a prediction is held to the same rules as any agent's work, whatever
its format.
"""

from __future__ import annotations

from uni_agent.agents.base import Agent, AgentConfig, Episode
from uni_agent.errors import Wrecked
from uni_agent.results.record import Stop

# As the SWE-bench harness does: exactly if that works, else with fuzz, and else to the files as they are in HEAD, for a
# prediction that includes the image's uncommitted edits. A patch that fails changes nothing. Its files are then staged,
# so that the task takes those too that .gitignore names.
APPLY = r"""patch=$(mktemp); trap 'rm -f "$patch" "$patch.index"' EXIT; cat >"$patch"
exact() { git apply --whitespace=nowarn "$@" "$patch"; }
names() { exact --numstat -z | sed -z 's/^[^\t]*\t[^\t]*\t//'; }
fuzzy() { patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i "$patch" "$@"; }
from_head() (
  export GIT_INDEX_FILE=$patch.index
  git read-tree HEAD && exact --cached --check || exit
  names | xargs -0r rm -f --
  names | git checkout-index -q -z --stdin
  exact
)
exact || { fuzzy --dry-run && fuzzy; } || from_head || exit
names | git update-index --add --remove -z --stdin || :"""


class PredictionConfig(AgentConfig):
    name: str = f"{__name__}:PredictionAgent"
    patch: bytes


class PredictionAgent(Agent[PredictionConfig]):
    Config = PredictionConfig
    needs_model = False

    async def run(self, episode: Episode) -> Stop:
        done = await episode.sandbox.exec(APPLY, stdin=self.config.patch)
        if not done.ok:
            await episode.sandbox.check()
            raise Wrecked("patch_does_not_apply", f"the prediction does not apply: {done.tail()}")
        episode.recorder.message("assistant", "Applied the prediction.")
        return Stop.SUBMITTED
