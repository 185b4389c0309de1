"""`uni_agent.Service`, used as a program would, with real sandboxes and a scripted model."""

import asyncio
import gc
import itertools
import json
import subprocess
import sys
import threading
import weakref
from collections import Counter

import numpy
import pytest

import uni_agent
from tests.support.runs import SUBMIT, command_row, processes_naming, replay
from uni_agent import BadInput, Service
from uni_agent.agents import Agent, Stop
from uni_agent.scripted import ScriptedModel, Turn

REACT = {"name": "command"}
ORACLE = {"name": "command", "agent": {"name": "oracle"}}
SOLVE = replay("touch done", SUBMIT)


def service_on(model, config=REACT, **keywords):
    return Service(config, base_url=model.base_url, model="scripted", **keywords)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_rollout_returns_its_verdict_and_reports_events(tmp_path, capfd):
    events = []
    with ScriptedModel(SOLVE) as model:
        async with service_on(model, on_event=events.append) as service:
            rollout = await service.rollout(command_row("a"))
    assert (rollout.instance_id, rollout.index, rollout.outcome, rollout.reward) == ("a", 0, "resolved", 1.0)
    assert rollout.trajectories == [] and rollout.patch is None
    stored = json.loads((tmp_path / "logs" / rollout.record["log_id"] / "record.json").read_text())
    assert stored == {"format_version": 1, **rollout.record}
    main = [event.type for event in events if event.type in ("started", "step", "retried", "finished")]
    assert main == ["started", "step", "step", "finished"] and {event.instance_id for event in events} == {"a"}
    assert capfd.readouterr() == ("", "")


async def test_rollouts_come_in_the_order_that_they_finish():
    seen, others_done = [], threading.Event()

    async def policy(request):
        if "slow" in request.prompt:
            await until(others_done.is_set)
        return SOLVE(request)

    with ScriptedModel(policy) as model:
        async with service_on(model) as service:
            async for rollout in service.rollouts([command_row("slow"), command_row("quick")], n=3):
                seen.append(rollout)
                if len(seen) == 3:
                    others_done.set()
    assert [each.instance_id for each in seen] == ["quick"] * 3 + ["slow"] * 3
    assert sorted(each.index for each in seen) == [0, 0, 1, 1, 2, 2]
    assert len({each.record["log_id"] for each in seen}) == 6


async def test_endless_rows_are_read_as_needed_and_nothing_finished_is_kept(sandboxes):
    numbers, running, most, configs = itertools.count(), set(), [], []

    def on_event(event):
        if event.type in ("started", "finished"):
            running.symmetric_difference_update({event.id})
            most.append(len(running))

    async with Service(ORACLE, concurrency=2, on_event=on_event) as service:
        resolve = service.resolver.resolve
        service.resolver.resolve = lambda *given: (configs.append(weakref.ref(made := resolve(*given))), made)[1]
        stream = service.rollouts(command_row(f"t{number}") for number in numbers)
        assert [(await anext(stream)).outcome for _ in range(12)] == ["resolved"] * 12
        await stream.aclose()
        gc.collect()
        assert sum(config() is not None for config in configs) <= 2
    assert next(numbers) <= 12 + 5 and max(most) == 2 and not list(sandboxes.iterdir())


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "p"}, "extra_info.tools_kwargs.task.name"),
        ("rows.jsonl", "is a str"),
        (command_row("a", verify=""), "metadata.verify"),
        (command_row("a", prompt="\ud800"), "not valid Unicode"),
        (command_row("a", deep=json.loads("[" * 100 + "]" * 100)), "nested more than 64"),
    ],
)
async def test_a_bad_row_fails_only_its_own_call(row, said):
    async with Service(ORACLE) as service:
        good, bad = await asyncio.gather(
            service.rollout(command_row("g")), service.rollout(row), return_exceptions=True
        )
        assert good.outcome == "resolved" and isinstance(bad, BadInput) and said in str(bad)
        delivered = []
        with pytest.raises(BadInput, match="row 2"):
            async for rollout in service.rollouts([command_row("first"), row, command_row("third")]):
                delivered.append(rollout.instance_id)
        assert delivered == ["first"]


async def test_a_row_from_pandas_works():
    row = command_row("a")
    async with Service([ORACLE]) as service:
        assert (await service.rollout(row | {"prompt": numpy.array(row["prompt"])})).outcome == "resolved"


async def test_cancelling_a_call_or_leaving_the_block_removes_the_sandboxes(sandboxes):
    events = []
    async with Service(ORACLE, on_event=events.append) as service:
        first, second = (
            asyncio.create_task(service.rollout(command_row("a", solution=f"sleep {seconds}")))
            for seconds in (876541, 876542)
        )
        await until(lambda: processes_naming("sleep\x00876541") and processes_naming("sleep\x00876542"))
        first.cancel()
        await asyncio.wait([first])
        await until(lambda: not processes_naming("sleep\x00876541"))
        assert processes_naming("sleep\x00876542")
    await asyncio.wait([second])
    assert second.cancelled() and not list(sandboxes.iterdir())
    assert Counter(event.type for event in events)["cancelled"] == 2
    with pytest.raises(BadInput, match="not running"):
        await service.rollout(command_row("a"))


async def test_leaving_a_pause_and_the_block_together_stops_the_rollouts():
    events = []
    with ScriptedModel(SOLVE) as model:
        async with service_on(model, on_event=events.append) as service, service.paused():
            rollout = asyncio.create_task(service.rollout(command_row("a")))
            await until(lambda: any(getattr(event, "phase", "") == "model" for event in events))
    await asyncio.wait([rollout])
    assert rollout.cancelled() and "replied" not in [event.type for event in events]


class Unwinding(Agent):
    """A time limit of its own passes, and it takes long to clean up after that."""

    needs_model = False

    async def run(self, episode):
        async with asyncio.timeout(0):
            try:
                await asyncio.sleep(60)
            finally:
                episode.recorder.step("cleaning up")
                await asyncio.sleep(60)


@pytest.mark.parametrize("stop", [True, False])
async def test_a_rollout_can_be_ended_while_a_time_limit_inside_it_unwinds(stop):
    events, config = [], {"name": "command", "agent": {"name": f"{__name__}:Unwinding"}}
    async with Service(config, on_event=events.append) as service:
        rollout = asyncio.create_task(service.rollout(command_row("a")))
        await until(lambda: any(event.type == "step" for event in events))
        if stop:
            assert service.stop("a") == 1 and (await rollout).record["error_kind"] == "stopped"
    await asyncio.wait([rollout])
    assert rollout.cancelled() != stop


class Direct(Agent):
    def is_direct(self, spec):
        return True

    async def run(self, episode):
        episode.recorder.step("started")
        return Stop.FINISHED


async def test_an_agent_that_calls_the_model_directly_does_not_start_during_a_pause():
    events, config = [], {"name": "command", "agent": {"name": f"{__name__}:Direct"}}
    with ScriptedModel(SOLVE) as model:
        async with service_on(model, config, on_event=events.append) as service:
            async with service.paused():
                rollout = asyncio.create_task(service.rollout(command_row("a")))
                await until(lambda: any(getattr(event, "phase", "") == "ready" for event in events))
                assert "step" not in [event.type for event in events]
            assert (await rollout).record["steps"] == 1
            with pytest.raises(BadInput, match="cannot pause"):
                await service.paused().__aenter__()


async def test_an_id_that_waits_for_a_place_cannot_be_submitted_again():
    async with Service(ORACLE, concurrency=1) as service:
        first, second = (service.item(command_row(name)) for name in "ab")
        *done, again = await asyncio.gather(*map(service.submit, (first, second, second)), return_exceptions=True)
    assert [each.record.outcome for each in done] == ["resolved"] * 2 and isinstance(again, BadInput)


async def test_a_row_whose_id_is_a_number_is_stopped_by_that_number():
    asked = threading.Event()
    with ScriptedModel(lambda request: asked.set() or replay("sleep 999")(request)) as model:
        async with service_on(model) as service:
            call = asyncio.create_task(service.rollout(command_row(7)))
            assert await asyncio.to_thread(asked.wait, 120) and service.stop(7) == 1
            assert (await asyncio.wait_for(call, 120)).record["error_kind"] == "stopped"


def test_run_refuses_a_callback_that_it_would_never_await():
    with pytest.raises(BadInput, match="plain function"):
        uni_agent.run([command_row("a")], {"name": "command"}, log_dir="", on_event=asyncio.sleep)


async def test_sampling_values_hold_for_one_call():
    bodies = []
    config = {"name": "command", "agent": {"model": {"temperature": 1.0, "top_p": 0.9}}}
    with ScriptedModel(lambda request: bodies.append(request.body) or SUBMIT) as model:
        async with service_on(model, config) as service:
            await service.rollout(command_row("a"), sampling={"temperature": 0, "max_tokens": 77, "seed": 3})
            await service.rollout(command_row("a"))
            for bad, said in [
                ({"temprature": 1}, "Did you mean 'temperature'"),
                ({"top_p": 2}, "sampling.top_p"),
                ({"seed": "x"}, "sampling.seed"),
                ({"seed": 2**70}, "sampling.seed"),
                ({"min_p": [1]}, "sampling.min_p"),
            ]:
                with pytest.raises(BadInput, match=said):
                    await service.rollout(command_row("a"), sampling=bad)
    sent = [[body.get(key) for key in ("temperature", "top_p", "max_tokens", "seed")] for body in bodies]
    assert sent == [[0, 0.9, 77, 3], [1.0, 0.9, None, None]]


async def test_a_pause_waits_for_requests_holds_new_ones_and_costs_the_agent_no_time():
    turns, answer, events = [], threading.Event(), []

    async def policy(request):
        turns.append(request.turn)
        await until(answer.is_set)
        return SOLVE(request)

    config = {"name": "command", "agent": {"run_timeout": 4}}
    with ScriptedModel(policy) as model:
        async with service_on(model, config, on_event=events.append) as service:
            rollout = asyncio.create_task(service.rollout(command_row("a")))
            await until(lambda: turns)
            asyncio.get_running_loop().call_later(0.2, answer.set)
            async with service.paused():
                assert answer.is_set()
                await until(
                    lambda: sum(getattr(event, "phase", "") == "model" for event in events) == 2
                )  # the tool ran
                async with service.paused():
                    pass
                await asyncio.sleep(4.1)
                assert turns == [0]
            assert (await rollout).record["stop_reason"] == "submitted"


async def test_a_pause_that_lasts_too_long_is_an_error_and_no_verdict():
    with ScriptedModel(SOLVE) as model:
        async with service_on(model, pause_timeout=0.1) as service, service.paused():
            rollout = await service.rollout(command_row("a"))
    assert (rollout.outcome, rollout.reward, rollout.record["error_kind"]) == ("error", None, "pause_timeout")


async def test_usage_is_summed_over_attempts():
    faults, events = [Turn(status=500)], []
    config = {"name": "command", "agent": {"model": {"max_retries": 0}}}

    def policy(request):
        return faults.pop() if request.turn == 1 and faults else SOLVE(request)

    with ScriptedModel(policy) as model:
        async with service_on(model, config, on_event=events.append) as service:
            record = (await service.rollout(command_row("a"))).record
    assert record["attempts"] == 2 and [event.fault.kind for event in events if event.type == "retried"] == [
        "model_server"
    ]
    assert record["usage"]["completion_tokens"] > record["completion_tokens"] > 0


async def test_two_services_share_a_process_and_a_failing_callback_stops_neither(caplog):
    with ScriptedModel(SOLVE) as right, ScriptedModel(replay(SUBMIT)) as wrong:
        async with service_on(right, on_event=lambda event: 1 / 0) as first:
            async with service_on(wrong) as second:
                both = await asyncio.gather(first.rollout(command_row("a")), second.rollout(command_row("a")))
            both.append(await first.rollout(command_row("a")))
    assert [each.outcome for each in both] == ["resolved", "wrong_answer", "resolved"]
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("config", "keywords", "said"),
    [
        (REACT, {"limit": 3}, "unknown key 'limit'"),
        ([], {}, "has no entry"),
        ("absent.yaml", {}, "no such file"),
        (REACT, {"on_event": until}, "plain function"),
    ],
)
def test_bad_arguments_are_refused_at_once(config, keywords, said):
    with pytest.raises(BadInput, match=said):
        Service(config, **keywords)


def test_run_takes_values_and_resumes_on_them(capfd):
    rows, events = [command_row("a"), command_row("b")], []
    assert uni_agent.run(rows, ORACLE, run_id="r", limit=1)["counts"]["resolved"] == 1
    assert uni_agent.run(iter(rows), [ORACLE], run_id="r", on_event=events.append)["counts"]["resolved"] == 2
    assert [event.instance_id for event in events if event.type == "started"] == ["b"]
    with pytest.raises(BadInput, match="the data has changed"):
        uni_agent.run(rows[::-1], ORACLE, run_id="r")
    assert capfd.readouterr() == ("", "")


def test_importing_the_package_loads_no_dependency():
    code = "import sys, uni_agent; print({'aiohttp', 'pydantic', 'asyncio', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
