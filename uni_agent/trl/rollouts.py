"""The data set, `rollout_func` and reward function that GRPOTrainer takes, on one `Service`."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, Self, TypeVar

from uni_agent.batch.rows import open_rows
from uni_agent.batch.training import TrainingRun, summary_of, training_mode
from uni_agent.config import RolloutConfig
from uni_agent.errors import BadInput
from uni_agent.results import layout
from uni_agent.results.training import row_name, step_name
from uni_agent.service.item import Item, Result
from uni_agent.service.options import ServiceOptions, parse_options
from uni_agent.service.service import Service
from uni_agent.trl.endpoints import PolicyEndpoints

T = TypeVar("T")
log = logging.getLogger("uni_agent")
FROM_THE_TRAINER = ("base_url", "api_key", "model_path", "engine", "engine_url", "chat_template")


class Rollouts:
    """Use it in a `with` block around the training. The arguments are those of `Service`, less the model's."""

    def __init__(self, task_config: Any, *, keep_steps: int | None = None, **keywords: Any) -> None:
        for name in keywords.keys() & FROM_THE_TRAINER:
            raise BadInput(f"Rollouts samples from the trainer's own policy. Leave out {name}=.")
        if keep_steps is not None and (type(keep_steps) is not int or keep_steps < 1):
            raise BadInput(f"keep_steps must be a whole number from 1, not {keep_steps!r:.50}.")
        on_event, options = keywords.pop("on_event", None), parse_options(ServiceOptions, keywords)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # each process has a journal of its own
            options = options.model_copy(update={"run_id": f"{options.run_id}-rank{os.environ['RANK']}"})
        self._endpoints = PolicyEndpoints(options)
        self._service = Service(task_config, training_mode(options, self._endpoints), on_event=on_event)
        self._keep_steps = keep_steps
        self._configs: dict[str, RolloutConfig] = {}  # by the prompt that stands for each row
        self._loop: asyncio.AbstractEventLoop | None = None
        self._running = contextlib.AsyncExitStack()
        self._training: TrainingRun | None = None

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        assert self._loop
        try:
            self._call(self._running.aclose())
        finally:
            if self._training:
                self._training.close(error)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._loop = self._training = None

    def dataset(self, rows: str | os.PathLike[str] | Iterable[Mapping[str, Any]]) -> Any:
        """A data set for the trainer, from a file or a list of rows. A bad row raises BadInput.

        TRL gives `rollout_func` only a row's `prompt`, so that column holds a name for the row, and not its text.
        """
        from datasets import Dataset

        names = []
        with open_rows(os.fspath(rows) if isinstance(rows, os.PathLike) else rows) as opened:
            for place, row in opened:
                config = self._service.resolver.resolve(row, f"{opened.name}, {place}")
                names.append(name := f"{config.instance_id} #{len(self._configs) + 1}")
                self._configs[name] = config
            if not names:
                raise BadInput(f"{opened.name} has no rows. Check that it is the right file.")
        return Dataset.from_dict({"prompt": names})

    def rollout_func(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """One rollout for each of the prompts, as exact tokens."""
        if any(not isinstance(prompt, str) or prompt not in self._configs for prompt in prompts):
            raise BadInput(
                "the trainer gave a prompt that is not one of our rows. Make its data sets with `dataset(rows)`."
            )
        training = self._training or self._start(trainer)
        training.check()
        was_training, mode = trainer.model.training, "train" if trainer.model.training else "eval"
        partition, step = ("train" if was_training else "val"), trainer.state.global_step + was_training
        groups = self._groups(prompts, step_name(partition, step), trainer)
        trainer.model.eval()  # no dropout, and a key-value cache in spite of gradient checkpointing
        try:
            results = self._call(self._run(groups, partition, step, training))
        finally:
            trainer.model.train(was_training)
        _log_figures(trainer._metrics[mode], training.take_figures(partition))
        completions = [_completion(result, trainer.eos_token_ids[0]) for result in results]
        return {key: [each[key] for each in completions] for key in completions[0]}

    def task_reward(self, uni_agent_reward: list[float | None], **_: Any) -> list[float | None]:
        """The reward function. An error's reward is None, which TRL leaves out of its group."""
        return uni_agent_reward

    def _start(self, trainer: Any) -> TrainingRun:
        self._endpoints.trainer = trainer
        sandboxes = {(each.sandbox.provider, each.sandbox.network): each.sandbox for each in self._configs.values()}
        self._call(self._running.enter_async_context(self._service.running(None, sandboxes.values())))
        n, model = trainer.num_generations, trainer.model.config.name_or_path
        prompts = trainer.args.generation_batch_size // n // trainer.accelerator.num_processes
        self._training = TrainingRun(self._service.mode, model, n, prompts, self._keep_steps)
        _leave_errors_unscored(trainer)
        return self._training

    def _groups(self, prompts: list[str], step: str, trainer: Any) -> list[list[Item]]:
        """TRL repeats each prompt once for each of its generations."""
        groups, limits, log_dir = [], _session_limits(trainer), self._service.options.log_folder
        for prompt, repeats in itertools.groupby(prompts):
            config, uid = self._configs[prompt], os.urandom(6).hex()
            names = [layout.log_id(step, row_name(config.instance_id, uid), at) for at, _ in enumerate(repeats)]
            options: dict[str, Any] = {"keep_work": True, "session_limits": limits}
            groups.append([Item(config, uid, at, name, log_dir, **options) for at, name in enumerate(names)])
        return groups

    async def _run(self, groups: list[list[Item]], partition: str, step: int, training: TrainingRun) -> list[Result]:
        async def run_one(item: Item) -> Result:
            result = await self._service.submit(item)
            if result.fault:
                log.warning("%s ended in an error, and is left out: %s", item.log_id, result.fault)
            training.note_fault(result.fault)
            training.check()
            return result

        async def run_group(items: list[Item]) -> list[Result]:
            results = await asyncio.gather(*map(run_one, items))
            await asyncio.to_thread(training.add_group, partition, step, [summary_of(each) for each in results])
            if partition == "train":
                faults = [each.fault for each in results if each.fault]
                training.note_prompt(any(map(_main_trajectory, results)), faults, "no token was sampled")
            training.check()
            return results

        # After an exception the trainer leaves the `with` block, which stops the other rollouts.
        return list(itertools.chain(*await asyncio.gather(*map(run_group, groups))))

    def _call(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._loop:
            work.close()
            raise BadInput("these Rollouts are not running. Train inside `with Rollouts(...) as rollouts:`.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # as after Ctrl-C


def _session_limits(trainer: Any) -> dict[str, Any]:
    """The trainer's values beat the task config's, as it computes its own logprobs by them."""
    sampling = {name: getattr(trainer, name) for name in ("temperature", "top_p", "repetition_penalty")}
    sampling |= {"top_k": trainer.top_k or -1, "min_p": trainer.min_p or 0}
    return {"sampling_params": sampling, "max_response_tokens": trainer.max_completion_length}


def _main_trajectory(result: Result) -> Any:
    """TRL takes one sequence for each rollout. None if there is nothing to train on."""
    sampled = [each for each in result.work.trajectories if any(each["response_mask"])]
    return sampled[-1] if sampled and result.record.has_verdict else None


def _completion(result: Result, eos: int) -> dict[str, Any]:
    """TRL needs an entry for every prompt, so a rollout that is left out gets one masked token and no reward."""
    nothing = {"prompt_ids": [eos], "response_ids": [eos], "response_logprobs": [0.0], "response_mask": [0]}
    trajectory = _main_trajectory(result) or nothing
    return {
        "prompt_ids": trajectory["prompt_ids"],
        "completion_ids": trajectory["response_ids"],
        "logprobs": trajectory["response_logprobs"],
        "env_mask": trajectory["response_mask"],
        "uni_agent_reward": None if trajectory is nothing else result.record.reward,
        "uni_agent_record": result.record.to_json(),
    }


def _log_figures(metrics: dict[str, list[float]], figures: dict[str, float]) -> None:
    """TRL logs the mean of each list, so a kind of error that a step did not have must count as 0 in it."""
    for name, value in figures.items():
        metrics.setdefault(f"uni_agent/{name}", []).append(value)
    for name, values in metrics.items():
        if name.startswith(("uni_agent/errors/", "uni_agent/stop_reasons/")):
            values += [0] * (len(metrics["uni_agent/groups"]) - len(values))


def _leave_errors_unscored(trainer: Any) -> None:
    """TRL trains on a completion that any reward function scores, so none may score a rollout that is left out."""
    calculate = trainer._calculate_rewards

    def calculate_rewards(inputs: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        rewards = calculate(inputs, *args, **kwargs)  # those of all processes
        left_out = rewards.new_tensor([each["uni_agent_reward"] is None for each in inputs])
        rewards[trainer.accelerator.gather(left_out).bool()] = float("nan")
        return rewards

    trainer._calculate_rewards = calculate_rewards
