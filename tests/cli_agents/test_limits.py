"""The limits of Codex and mini-swe-agent."""

import pytest

from tests.support.runs import replay
from uni_agent.errors import Kind
from uni_agent.results.record import Stop
from uni_agent.scripted import Turn

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "ending"),
    [({"max_steps": 2}, Stop.MAX_STEPS), ({"model": {"max_total_tokens": 4000}}, Stop.MAX_TOKENS)],
)
async def test_mini_ends_at_a_limit_and_outlives_pkill_python(rollout, settings, ending):
    done = await rollout("mini_swe_agent", lambda _: Turn(content="word " * 1600, shell="pkill python"), **settings)
    assert (done.ending, done.record.steps) == (ending, 2)


async def test_mini_ending_on_aborted_replies_is_a_fault(rollout):
    done = await rollout("mini_swe_agent", lambda _: Turn(content="I will", ending="abort"), model={"max_retries": 1})
    assert (done.ending, done.record.steps) == (Kind.MODEL_SERVER, 0)


async def test_codex_gets_its_window_and_no_web_search_or_sub_agents(rollout):
    patch = "apply_patch <<'END'\n*** Begin Patch\n*** Add File: new\n+text\n*** End Patch\nEND"
    done = await rollout("codex", replay(patch), model={"max_total_tokens": 100_000}, verbose=True, then="cat new")
    assert (done.ending, done.after) == (Stop.FINISHED, "text\n")
    assert '"model_context_window":95000' in done.log  # it keeps a twentieth in reserve
    assert not {"web_search", "multi_agent_v1"} & set(done.requests[0].tools)
