"""One rollout, from the service into TransferQueue, with its framework.log."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging

from uni_agent.framework.settings import RunnerSettings
from uni_agent.framework.transfer import Group, Writer
from uni_agent.gateway import Trajectory
from uni_agent.results import layout
from uni_agent.results.recorder import log_line
from uni_agent.service.item import Item, Result
from uni_agent.service.service import Service

log = logging.getLogger("uni_agent.framework")


class TaskRunner:
    """One of the `agent_runners`. Several share one service, each with its own limit on rollouts in flight."""

    def __init__(self, service: Service, writer: Writer, settings: RunnerSettings) -> None:
        self.service = service
        self.writer = writer
        self.slots = asyncio.Semaphore(settings.concurrency)
        self.longest_only = settings.trajectory_selection == "longest"


async def run_task(task_runner: TaskRunner, group: Group, item: Item) -> Result:
    """Its trajectories are written as soon as it ends, and `group` counts it. A fault is returned, not raised."""
    _note(
        item, "rollout", f"{item.rollout_index} of prompt {group.uid}, partition {group.partition}, step {group.step}"
    )
    try:
        async with task_runner.slots:
            result = await task_runner.service.submit(dataclasses.replace(item, keep_work=True))
        _note(
            item,
            "outcome",
            f"{result.record.outcome}, reward {result.record.reward}, attempts {result.record.attempts}",
        )
        await _hand_over(task_runner, group, item, result)
    except asyncio.CancelledError:
        _note(item, "stopped", "the run was stopped")
        raise
    return result


async def _hand_over(task_runner: TaskRunner, group: Group, item: Item, result: Result) -> None:
    record = result.record
    if not record.has_verdict:
        return _leave_out(group, item, f"an error has no reward: {record.error}")
    trajectories = _select(result.work.trajectories, task_runner.longest_only)
    if not trajectories:
        return _leave_out(group, item, f"no token was sampled; the agent stopped with {record.stop_reason}")
    try:
        score = await task_runner.writer.write(group, record, trajectories)
    except Exception as error:  # noqa: BLE001 - TransferQueue and a user's reward function raise what they like
        problem = f"scoring or writing it failed: {type(error).__name__}: {error}"
        log.error("%s is not in TransferQueue: %s", item.log_id, problem)
        return _leave_out(group, item, problem)
    group.written += 1
    keys = ", ".join(group.key(item.rollout_index, index) for index in range(len(trajectories)))
    by = "verl's reward loop" if task_runner.writer.judged else "the task"
    return _note(item, "written", f"{keys}, with the score {score} from {by}")


def _leave_out(group: Group, item: Item, problem: str) -> None:
    group.problem = problem
    _note(item, "not written", problem)


def _select(trajectories: list[Trajectory], longest_only: bool) -> list[Trajectory]:
    sampled = [each for each in trajectories if any(each["response_mask"])]
    return sorted(sampled, key=lambda each: sum(each["response_mask"]))[-1:] if longest_only else sampled


def _note(item: Item, event: str, text: str) -> None:
    if item.folder:
        with contextlib.suppress(OSError):  # a full disk is the attempt's to report
            item.folder.mkdir(parents=True, exist_ok=True)
            with open(item.folder / layout.FRAMEWORK_LOG, "ab") as file:
                file.write(log_line(event, text))
