"""The agent loop manager that verl's trainer loads."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import logging
import threading
from collections.abc import Coroutine
from typing import Any, Self

import ray
from verl.utils.ray_utils import auto_await

from uni_agent.batch.training import TrainingRun, summary_of, training_mode
from uni_agent.config import TaskConfigFile
from uni_agent.config.values import checked_row
from uni_agent.errors import BadInput, Fault
from uni_agent.framework import trainer_hooks
from uni_agent.framework.batches import Prompt, prompts_of, row_of
from uni_agent.framework.gateways import TrainerEndpoints
from uni_agent.framework.resources import queue_exists
from uni_agent.framework.sampling import TrainerValues
from uni_agent.framework.settings import read_settings
from uni_agent.framework.task_runner import TaskRunner, run_task
from uni_agent.framework.transfer import Group, StatusLost, Writer
from uni_agent.results import layout
from uni_agent.results.training import row_name, step_name
from uni_agent.sandbox import SandboxSpec
from uni_agent.service.item import Item, Result
from uni_agent.service.service import Service

log = logging.getLogger("uni_agent.framework")
CLOSE_TIMEOUT = 120
MAX_WARNINGS = 1000


class AgentFrameworkRolloutAdapter:
    """`create` it, then give it batches. It works on a thread of its own, so batches may overlap."""

    training: TrainingRun

    def __init__(
        self, config: Any, llm_client: Any, teacher_client: Any = None, reward_loop_worker_handles: Any = None
    ) -> None:
        self._settings = read_settings(config)
        self._config = config
        self._clients = llm_client, teacher_client, reward_loop_worker_handles
        self._work: set[asyncio.Task[None]] = set()
        self._warned: set[str] = set()
        self._thread: threading.Thread | None = None
        self._trainers_error: BaseException | None = None

    @classmethod
    @auto_await  # type: ignore[untyped-decorator]
    async def create(cls, *args: Any, **kwargs: Any) -> Self:
        """Start the gateways and workers. Ray and TransferQueue must be running. May be awaited, or simply called."""
        _show_warnings()
        trainer_hooks.install(AgentFrameworkRolloutAdapter)
        adapter = cls(*args, **kwargs)
        if not ray.is_initialized() or not queue_exists():
            raise BadInput("there is no TransferQueue. Call ray.init() and transfer_queue.init() first.")
        ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        adapter._thread = threading.Thread(target=asyncio.run, args=[adapter._live(ready)], daemon=True)
        adapter._thread.start()
        await asyncio.wrap_future(ready)
        atexit.register(adapter.close)
        return adapter

    def check_rows(self, dataset: Any, name: str) -> None:
        """Raise BadInput for the first bad row of a verl data set, or for a sandbox provider that cannot work."""
        sandboxes: dict[tuple[str, bool], SandboxSpec] = {}
        for at in range(len(dataset)):
            fields, place = dataset[at], f"{name}, row {at + 1}"
            try:
                resolver = self._resolvers[self._settings.runner_for(fields.get("agent_name"))]
            except BadInput as problem:
                raise BadInput(f"{place}: {problem}") from None
            spec = resolver.resolve(checked_row(row_of(fields), place), place).sandbox
            sandboxes.setdefault((spec.provider, spec.network), spec)
        for spec in sandboxes.values():
            asyncio.run_coroutine_threadsafe(self._service.check_provider(spec), self._loop).result()

    def generate_sequences(self, prompts: Any) -> None:
        """Start a TensorDict's rollouts, and return at once. Each is written to TransferQueue when it ends."""
        self._dispatch(prompts)

    def generate_sequences_and_wait(self, prompts: Any) -> None:
        """Return once each prompt is `finished` or `failure`."""
        self._dispatch(prompts).result()
        self.training.check()

    def close(self, error: BaseException | None = None) -> None:
        """Stop the rollouts in flight, and then the gateways and workers. `error` is noted in the journal."""
        self._trainers_error = error
        atexit.unregister(self.close)
        thread, self._thread = self._thread, None
        if thread and thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            thread.join(CLOSE_TIMEOUT)

    async def _live(self, ready: concurrent.futures.Future[None]) -> None:
        self._loop, self._closing = asyncio.get_running_loop(), asyncio.Event()
        try:
            async with self._make_service() as service:
                self._service = service
                writer = await asyncio.to_thread(Writer, self._settings, self._config, *self._clients)
                runners = self._settings.agent_runners
                self._runners = {name: TaskRunner(service, writer, each) for name, each in runners.items()}
                self.training = self._open_training(service)
                ready.set_result(None)
                await self._closing.wait()
                self._cancel_work()
                await asyncio.gather(*self._work, return_exceptions=True)
                self.training.close(self._trainers_error)
        except Exception as error:  # noqa: BLE001 - raised again in the thread that waits
            if not ready.done():
                ready.set_exception(error)
            elif self._closing.is_set():  # as when Ray or the interpreter went first
                log.debug("The adapter did not close cleanly: %r", error)
            else:
                self.training.stop(f"the rollout service failed: {error!r}")

    def _make_service(self) -> Service:
        options, runners = self._settings.service_options(), self._settings.agent_runners
        configs = {name: TaskConfigFile.load(each.runner_kwargs.task_config_path) for name, each in runners.items()}
        mode = training_mode(options, TrainerEndpoints(self._config, self._clients[0], options))
        service = Service(next(iter(configs.values())), mode)
        self._log_dir = options.log_folder
        self._resolvers = {
            name: service.resolver_for(config, runners[name].runner_kwargs.model_name)
            for name, config in configs.items()
        }
        return service

    def _open_training(self, service: Service) -> TrainingRun:
        actor, batch_size = self._config.actor_rollout_ref, self._config.data.train_batch_size
        training = TrainingRun(service.mode, actor.model.path, actor.rollout.n, batch_size, self._settings.keep_steps)
        if self._log_dir:
            log.warning(
                "To read this run: uni-agent report --log-dir %s --run-id %s", self._log_dir, service.options.run_id
            )
        return training

    def _dispatch(self, batch: Any) -> concurrent.futures.Future[None]:
        if not self._thread:
            raise BadInput("this adapter is not running. Make one with AgentFrameworkRolloutAdapter.create(...).")
        self.training.check()
        return asyncio.run_coroutine_threadsafe(self._run_batch(prompts_of(batch)), self._loop)

    async def _run_batch(self, prompts: list[Prompt]) -> None:
        prompts.sort(key=lambda prompt: -self._service.known_length(prompt.raw_row()))
        tasks = [asyncio.create_task(self._run_prompt(prompt)) for prompt in prompts]
        for task in tasks:
            self._work.add(task)
            task.add_done_callback(self._work.discard)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_prompt(self, prompt: Prompt) -> None:
        """Whatever happens, the prompt gets its last status, or training stops: the trainer waits for that status."""
        group, faults = prompt.group, []
        try:
            try:
                await group.begin()
                faults = await self._run_rollouts(prompt)
            except BadInput as problem:
                group.problem = str(problem)
                log.error("A prompt failed: %s", problem)
            except Exception as error:
                group.problem = repr(error)
                log.exception("Prompt %s failed.", group.uid)
            if not group.validate:
                self.training.note_prompt(group.written > 0, faults, group.problem)
        finally:
            try:
                await _uninterrupted(group.end())
            except StatusLost as problem:
                self.training.stop(str(problem))
            self._cancel_if_stopped()

    async def _run_rollouts(self, prompt: Prompt) -> list[Fault]:
        group, runner = prompt.group, self._settings.runner_for(prompt.agent_name)
        items = self._items(prompt, runner)
        records = [summary_of(Result(item.new_record(0))) for item in items]  # pending, if they are stopped
        faults: list[Fault] = []

        async def run(item: Item) -> None:
            result = await self._run_rollout(self._runners[runner], group, item)
            records[item.rollout_index] = summary_of(result)
            faults.extend(filter(None, [result.fault]))

        try:
            async with asyncio.TaskGroup() as tasks:
                for item in items:
                    tasks.create_task(run(item))
        finally:
            if records:
                await _uninterrupted(asyncio.to_thread(self.training.add_group, group.partition, group.step, records))
        return faults

    async def _run_rollout(self, runner: TaskRunner, group: Group, item: Item) -> Result:
        try:
            result = await run_task(runner, group, item)
        except BadInput as problem:  # the sandbox provider cannot work
            self.training.stop(str(problem))
            result = Result(item.new_record(0))
        else:
            if result.fault:
                log.warning("%s ended in an error, and is left out: %s", item.log_id, result.fault)
            elif not result.work.trajectories:
                self._warn_once("A rollout sampled no token. Is its first prompt longer than rollout.prompt_length?")
        self.training.note_fault(result.fault)
        self._cancel_if_stopped()
        return result

    def _items(self, prompt: Prompt, runner: str) -> list[Item]:
        group, rollout = prompt.group, self._config.actor_rollout_ref.rollout
        config = self._resolvers[runner].resolve(prompt.row(), f"prompt {group.uid}")
        values = TrainerValues.of(rollout, validate=group.validate, do_sample=prompt.do_sample)
        for conflict in values.conflicts(config):
            self._warn_once(f"In partition '{group.partition}', the task config's {conflict}.")
        if "_" in group.uid:
            self._warn_once("A uid holds an underscore, so verl's ReplayBuffer will not find its trajectories.")
        n = (rollout.val_kwargs if group.validate else rollout).n if prompt.n is None else int(prompt.n)
        config = values.apply(config, self._settings.pause_timeout)
        names = step_name(group.partition, group.step), row_name(config.instance_id, group.uid)
        return [
            Item(config, group.uid, index, layout.log_id(*names, index), self._log_dir, session_limits=values.session)
            for index in range(n)
        ]

    def _cancel_if_stopped(self) -> None:
        if self.training.stopped:
            self._cancel_work()

    def _cancel_work(self) -> None:
        for task in self._work:
            if not task.cancelling():  # a second cancellation would interrupt its last status
                task.cancel()

    def _warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            log.warning(text)


async def _uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """Finish the work, also if this task is cancelled meanwhile."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await task


def _show_warnings() -> None:
    """The trainer is the program here, and its user must see why a rollout was left out."""
    if not logging.getLogger().handlers:
        logging.basicConfig()
