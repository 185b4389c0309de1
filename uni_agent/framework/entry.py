"""The agent loop manager that verl's trainer loads."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import logging
import threading
from typing import Any, Self

import ray
from verl.utils.ray_utils import auto_await

from uni_agent.config import RolloutConfig, TaskConfigFile
from uni_agent.errors import BadInput
from uni_agent.framework.batches import Prompt, prompts_of
from uni_agent.framework.gateways import TrainerEndpoints
from uni_agent.framework.resources import queue_exists
from uni_agent.framework.sampling import TrainerValues
from uni_agent.framework.settings import read_settings
from uni_agent.framework.task_runner import TaskRunner, run_task
from uni_agent.framework.transfer import Group, Writer
from uni_agent.results import layout
from uni_agent.service.item import Item
from uni_agent.service.mode import Mode
from uni_agent.service.service import Service

log = logging.getLogger("uni_agent.framework")
CLOSE_TIMEOUT = 120
MAX_WARNINGS = 1000


class AgentFrameworkRolloutAdapter:
    """`create` it, then give it batches. It works on a thread of its own, so batches may overlap."""

    def __init__(
        self, config: Any, llm_client: Any, teacher_client: Any = None, reward_loop_worker_handles: Any = None
    ) -> None:
        self._settings = read_settings(config)
        self._config = config
        self._clients = llm_client, teacher_client, reward_loop_worker_handles
        self._work: set[asyncio.Task[None]] = set()
        self._warned: set[str] = set()
        self._thread: threading.Thread | None = None

    @classmethod
    @auto_await  # type: ignore[untyped-decorator]
    async def create(cls, *args: Any, **kwargs: Any) -> Self:
        """Start the gateways and workers. Ray and TransferQueue must be running. May be awaited, or simply called."""
        _show_warnings()
        adapter = cls(*args, **kwargs)
        if not ray.is_initialized() or not queue_exists():
            raise BadInput("there is no TransferQueue. Call ray.init() and transfer_queue.init() first.")
        ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        adapter._thread = threading.Thread(target=asyncio.run, args=[adapter._live(ready)], daemon=True)
        adapter._thread.start()
        await asyncio.wrap_future(ready)
        atexit.register(adapter.close)
        return adapter

    def generate_sequences(self, prompts: Any) -> None:
        """Start a TensorDict's rollouts, and return at once. Each is written to TransferQueue when it ends."""
        self._dispatch(prompts)

    def generate_sequences_and_wait(self, prompts: Any) -> None:
        """Return once each prompt is `finished` or `failure`."""
        self._dispatch(prompts).result()

    def close(self) -> None:
        """Stop the rollouts in flight, whose prompts become `failure`, and then the gateways and workers."""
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
                ready.set_result(None)
                await self._closing.wait()
                for task in self._work:
                    task.cancel()
                await asyncio.gather(*self._work, return_exceptions=True)
        except Exception as error:  # noqa: BLE001 - raised again in the thread that waits
            if ready.done():  # as when Ray or the interpreter went first
                log.debug("The adapter did not close cleanly: %r", error)
            else:
                ready.set_exception(error)

    def _make_service(self) -> Service:
        options, runners = self._settings.service_options(), self._settings.agent_runners
        configs = {name: TaskConfigFile.load(each.runner_kwargs.task_config_path) for name, each in runners.items()}
        mode = Mode(options, TrainerEndpoints(self._config, self._clients[0], options))
        service = Service(next(iter(configs.values())), mode)
        self._log_dir = options.log_folder
        self._resolvers = {
            name: service.resolver_for(config, runners[name].runner_kwargs.model_name)
            for name, config in configs.items()
        }
        return service

    def _dispatch(self, batch: Any) -> concurrent.futures.Future[None]:
        if not self._thread:
            raise BadInput("this adapter is not running. Make one with AgentFrameworkRolloutAdapter.create(...).")
        return asyncio.run_coroutine_threadsafe(self._run_batch(prompts_of(batch)), self._loop)

    async def _run_batch(self, prompts: list[Prompt]) -> None:
        prompts.sort(key=lambda prompt: -self._service.known_length(prompt.raw_row()))
        tasks = [asyncio.create_task(self._run_prompt(prompt)) for prompt in prompts]
        for task in tasks:
            self._work.add(task)
            task.add_done_callback(self._work.discard)
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_prompt(self, prompt: Prompt) -> None:
        """Whatever happens, the prompt gets its last status: the trainer waits for that."""
        group = prompt.group
        try:
            await group.begin()
            await self._run_rollouts(prompt)
        except BadInput as problem:
            group.failed += 1
            log.error("A prompt failed: %s", problem)
        except Exception:
            group.failed += 1
            log.exception("Prompt %s failed.", group.uid)
        finally:
            await group.end()

    async def _run_rollouts(self, prompt: Prompt) -> None:
        group, rollout = prompt.group, self._config.actor_rollout_ref.rollout
        runner = self._settings.runner_for(prompt.agent_name)
        config = self._resolvers[runner].resolve(prompt.row(), f"prompt {group.uid}")
        values = TrainerValues.of(rollout, validate=group.validate, do_sample=prompt.do_sample)
        for conflict in values.conflicts(config):
            self._warn_once(f"In partition '{group.partition}', the task config's {conflict}.")
        if "_" in group.uid:
            self._warn_once("A uid holds an underscore, so verl's ReplayBuffer will not find its trajectories.")
        n = (rollout.val_kwargs if group.validate else rollout).n if prompt.n is None else int(prompt.n)
        config = values.apply(config)
        async with asyncio.TaskGroup() as tasks:
            items = (self._item(group, config, index, values.session) for index in range(n))
            ended = [tasks.create_task(run_task(self._runners[runner], group, item)) for item in items]
        for result in (task.result() for task in ended):
            if result.fault:
                log.warning("%s ended in an error, and is left out: %s", result.record.log_id, result.fault)
            elif not result.work.trajectories:
                self._warn_once("A rollout sampled no token. Is its first prompt longer than rollout.prompt_length?")

    def _item(self, group: Group, config: RolloutConfig, index: int, limits: dict[str, Any]) -> Item:
        """An instance comes again each epoch, so its folder is named by the prompt's uid too."""
        name = f"{config.instance_id[:60]}.{group.uid}"
        log_id = layout.log_id(f"{group.partition}-step{group.step}", name, index)
        return Item(config, group.uid, index, log_id, self._log_dir, session_limits=limits)

    def _warn_once(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            log.warning(text)


def _show_warnings() -> None:
    """The trainer is the program here, and its user must see why a rollout was left out."""
    if not logging.getLogger().handlers:
        logging.basicConfig()
