"""The agent behind `uni-agent grade`: it applies a patch that was made elsewhere.

The task then takes its own patch of the result, so a prediction is held to the same rules as any agent's work, whatever
its format.
"""

from __future__ import annotations

from uni_agent.agents.base import Agent, AgentConfig, Episode
from uni_agent.errors import Wrecked
from uni_agent.results.record import Stop

# As the SWE-bench harness does: exactly if that works, and else with fuzz. A patch that fails changes nothing.
APPLY = """patch=$(mktemp); trap 'rm -f "$patch"' EXIT; cat >"$patch"
fuzzy() { patch --batch --forward --fuzz=5 --no-backup-if-mismatch -p1 -i "$patch" "$@"; }
git apply --whitespace=nowarn "$patch" || { fuzzy --dry-run && fuzzy; }"""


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
