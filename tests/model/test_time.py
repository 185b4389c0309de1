"""Waiting that is not the agent's doing costs it nothing, and each wait has a limit of its own."""

import asyncio
import contextlib
import time

import pytest

from tests.model.conftest import DONE, WORK, call, completion, delta, error, serving
from uni_agent.errors import Kind
from uni_agent.model import Clock, Endpoint, ModelConfig, ModelLink
from uni_agent.model.supervisor import Supervisor
from uni_agent.results.record import Stop

LIMIT = 3  # far more than the agent's own work needs
slow = pytest.mark.slow


async def late(_body):
    await asyncio.sleep(LIMIT + 0.5)
    return DONE


class Holding(Supervisor):
    entered = 0

    @contextlib.asynccontextmanager
    async def request(self, clock):
        self.entered += 1
        await asyncio.sleep(LIMIT + 0.5 if self.entered == 1 else 0)
        yield


@slow
@pytest.mark.parametrize(("clock", "ending"), [("agent", Stop.FINISHED), ("wall", Stop.RUN_TIMEOUT)])
async def test_the_endpoints_queue_counts_only_on_the_wall_clock(play, clock, ending):
    done = await play(WORK, late, run_timeout=LIMIT, clock=clock)
    assert (done.ending, done.files, done.result.messages[1]["role"]) == (ending, ["done"], "assistant")
    assert clock == "wall" or done.record.seconds["queued"] > LIMIT


@slow
async def test_a_hold_and_a_failed_request_do_not_count_even_on_the_wall_clock(play):
    async def fails_late(_body):
        await asyncio.sleep(0.6 * LIMIT)
        return error(500, "no")

    holding = Holding()
    done = await play(fails_late, fails_late, DONE, run_timeout=LIMIT, clock="wall", supervisor=holding)
    assert (done.ending, holding.entered, done.record.seconds["held"] > LIMIT) == (Stop.FINISHED, 3, True)


@slow
@pytest.mark.parametrize(
    "hung",
    [
        lambda _: asyncio.sleep(999),
        [b": keep-alive\n\n", delta(role="assistant"), 0.1] * 9999,
        [delta(content="I"), 999],
    ],
    ids=["silent", "keep-alives", "stalled"],
)
async def test_a_hung_request_is_sent_again(play, hung):
    done = await play(hung, WORK, DONE, run_timeout=LIMIT, model={"request_timeout": LIMIT + 0.5})
    assert (done.ending, done.files) == (Stop.FINISHED, ["done"])


async def test_an_endpoint_that_always_hangs_is_a_fault(play):
    done = await play(lambda _: asyncio.sleep(999), model={"request_timeout": 0.05})
    assert (done.ending, "request_timeout" in done.said) == (Kind.MODEL_CONNECTION, True)


@pytest.mark.parametrize(
    "reply", [[delta(content="on "), 0.02] * 9999, completion(tool_calls=[call("sleep 999")])], ids=["writes", "sleeps"]
)
async def test_the_agents_own_time_runs_out(play, vendor, reply):
    done = await play(reply, run_timeout=0.5)
    assert (done.ending, len(vendor.bodies), done.result.tools != []) == (Stop.RUN_TIMEOUT, 1, True)


@slow
async def test_a_frozen_process_loses_no_time(play):
    def freeze_soon(_body):
        asyncio.get_running_loop().call_later(0.2, time.sleep, LIMIT + 0.5)
        return completion(tool_calls=[call("sleep 4.2; touch done")])

    done = await play(freeze_soon, DONE, run_timeout=LIMIT, action_timeout=LIMIT)
    assert (done.ending, done.files) == (Stop.FINISHED, ["done"])


async def test_the_gateways_own_writing_time_is_charged(vendor):
    vendor.replies = [[0.3, delta("tool_calls", tool_calls=[call()]), {"usage": {"writing_seconds": 0.25}}]]
    link, outlasted = ModelLink(vendor.pool, Endpoint(vendor.url, direct=True), ModelConfig(), clock := Clock()), False
    async with clock.limit(0.2):
        await link.post("chat/completions", b"{}", lambda answer: answer.read())
        await asyncio.sleep(0.1)
        outlasted = True
    assert not outlasted


async def test_overlapping_replies_are_charged_once():
    clock = Clock()
    async with clock.limit(60):
        with clock.paused(), clock.paused():
            await asyncio.sleep(0.1)
            started = time.monotonic()
            first, second = clock.charge(0.09), clock.charge(0.09)
            assert first == 0.09 and second <= time.monotonic() - started + 0.002


async def test_a_routers_503s_are_waited_out_from_the_first_request(play):
    done = await play(*[error(503, "no healthy upstream")] * 6, DONE, WORK, DONE)
    assert (done.ending, done.files) == (Stop.FINISHED, ["done"])


async def test_503s_past_the_outage_timeout_stop_the_run(play, vendor):
    vendor.pool.outage_timeout = 0.1
    assert (await play(error(503, "no healthy upstream"))).ending == Kind.OUTAGE


async def test_one_endpoints_429_does_not_hold_up_another(play, vendor):
    async with serving() as limited:
        limited.replies, limited.headers = [error(429, "later")], {"Retry-After": "600"}
        vendor.pool.outage_timeout, endpoint = 600, Endpoint(limited.url)
        link = ModelLink(vendor.pool, endpoint, ModelConfig())
        waiting = asyncio.create_task(link.post("chat/completions", b"{}", lambda answer: answer.read()))
        while not vendor.pool.gate(endpoint).closed_for:
            await asyncio.sleep(0.01)
        await vendor.pool.wait(Endpoint(vendor.url))
        assert (await play(DONE)).ending == Stop.FINISHED and not waiting.done()
        waiting.cancel()
