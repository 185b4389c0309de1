"""What verl 0.9.1's trainer needs in order to survive agents' rollouts, and has no setting for.

verl gives its agent loop manager no reference to the trainer, and then passes the manager to `PPOTrainer.fit`. So `fit`
is wrapped, and a trainer that is given our adapter gets the methods of `Hooks`. Any other trainer is left as it is.
"""

from __future__ import annotations

import functools
import logging
import re
import statistics
from collections import defaultdict
from typing import Any

import transfer_queue as tq
from verl.trainer.ppo.v1.trainer_base import PPOTrainer
from verl.utils.dataset.rl_dataset import collate_fn

log = logging.getLogger("uni_agent.framework")
SKIPPED = "uni_agent/train/skipped_update"
NO_KEYS = ["no-such-key"]  # verl clears the keys of each step, and TransferQueue refuses an empty list


@functools.cache
def install(adapter_class: type) -> None:
    fit = PPOTrainer.fit

    @functools.wraps(fit)
    def fit_with_hooks(trainer: Any, agent_loop_manager: Any) -> None:
        adapter: Any = agent_loop_manager
        if not isinstance(agent_loop_manager, adapter_class):
            fit(trainer, adapter)
            return
        try:
            data = trainer.config.data
            adapter.check_rows(trainer.train_dataset, f"data.train_files ({data.train_files})")
            adapter.check_rows(trainer.val_dataset, f"data.val_files ({data.val_files})")
            trainer.__class__ = type(type(trainer).__name__, (Hooks, type(trainer)), {})
            _hook_replay_buffer(trainer.replay_buffer, adapter)
            fit(trainer, adapter)
        except BaseException as error:
            adapter.close(error)
            raise
        adapter.close()

    PPOTrainer.fit = fit_with_hooks


class _EmptyBatch(Exception):
    """Leaves one of verl's methods at the point from which it needs at least one token."""


def _hook_replay_buffer(buffer: Any, adapter: Any) -> None:
    """Its wait for rollouts ends when training is stopped, and a batch in which all rollouts failed is no error."""
    poll, sample = getattr(buffer, "_sync_metadata_from_transfer_queue", None), buffer.sample

    def poll_and_check() -> None:
        assert poll
        poll()
        adapter.training.check()

    def sample_or_nothing(global_steps: int, partition_id: str, batch_size: int) -> tuple[Any, dict[str, Any]]:
        try:
            batch, metrics = sample(global_steps=global_steps, partition_id=partition_id, batch_size=batch_size)
        except RuntimeError as error:
            if "no materializable trajectories" not in str(error):
                raise
            tq.kv_clear(keys=list(buffer.failure_keys[partition_id]), partition_id=partition_id)
            batch, metrics = tq.KVBatchMeta(partition_id=partition_id), {}
        adapter.training.check()
        if partition_id == "val" and not batch.keys:
            raise _EmptyBatch
        return batch, metrics

    buffer.sample = sample_or_nothing
    if poll:  # a custom sampler need not be a ReplayBuffer
        buffer._sync_metadata_from_transfer_queue = poll_and_check


class Hooks(PPOTrainer):  # type: ignore[misc]
    def _step_once(self, metrics: dict[str, Any], timing_raw: dict[str, float], sample_batch_size: int) -> Any:
        """A batch with no token to train on leaves the weights as they are."""
        metrics[SKIPPED] = 0
        try:
            return super()._step_once(metrics, timing_raw, sample_batch_size)
        except _EmptyBatch:
            log.warning("Step %d makes no update: each of its rollouts failed or is masked.", self.global_steps)
            metrics[SKIPPED] = 1
            return tq.KVBatchMeta(partition_id="train")

    def _compute_reward_colocate(self, batch: Any, metrics: dict[str, Any] | None = None) -> Any:
        return super()._compute_reward_colocate(batch, metrics) if batch.keys else batch

    def _balance_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not batch.keys:
            raise _EmptyBatch
        where = {"keys": batch.keys, "partition_id": batch.partition_id}
        if not any(mask.any() for mask in tq.kv_batch_get(**where, select_fields=["response_mask"])["response_mask"]):
            tq.kv_clear(**where)
            raise _EmptyBatch
        return super()._balance_batch(batch, *args, **kwargs)

    def _compute_metrics(self, batch: Any, metrics: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        metrics.update({"training/global_step": self.global_steps, **self._figures("train")})
        if batch.keys:
            super()._compute_metrics(batch, metrics, *args, **kwargs)
        else:
            batch.keys = NO_KEYS

    def _log_rollout_data(self, batch: Any, *args: Any) -> None:
        if batch.keys != NO_KEYS:
            super()._log_rollout_data(batch, *args)

    def _validate(self) -> dict[str, float]:
        """All rows go in one batch, so that a part in which every rollout fails does not lose the other parts."""
        rows = [self.val_dataset[at] for at in range(len(self.val_dataset))]
        n = self.config.actor_rollout_ref.rollout.val_kwargs.n
        self._planned: dict[str, list[int]] = defaultdict(list)  # the rollouts of each row, by data source
        for row in rows:
            self._planned[str(row.get("data_source") or "unknown")].append(int(row.get("__rollout_n__", n)))
        self.val_dataloader = [collate_fn(rows)]
        try:
            metrics: dict[str, float] = super()._validate()
        except _EmptyBatch:
            log.warning("The validation at step %d has no score: each of its rollouts failed.", self.global_steps)
            metrics = self._val_metrics_update([], [], {}, [])
        return metrics | self._figures("val")

    def _val_metrics_update(
        self, sources: list[str], uids: list[str], values: dict[str, list[Any]], turns: list[int], **_: Any
    ) -> dict[str, float]:
        """verl would count a rollout that has no score as 0. It is left out, and counted beside the score."""
        metrics: dict[str, float] = super()._val_metrics_update(sources, uids, values, turns)
        for source, planned in self._planned.items():
            scored = [at for at, each in enumerate(sources) if str(each) == source]
            metrics[f"val-core/{source}/errors/count"] = missing = sum(planned) - len(scored)
            metrics[f"val-core/{source}/errors/share"] = missing / sum(planned)
            for name, column in values.items():
                _merge_means(metrics, f"{source}/{name}", max(planned), [(uids[at], column[at]) for at in scored])
        return metrics

    def _figures(self, partition: str) -> dict[str, float]:
        figures = self.agent_loop_manager.training.take_figures(partition)
        return {f"uni_agent/{partition}/{name}": value for name, value in figures.items()}


def _merge_means(metrics: dict[str, float], name: str, n: int, values: list[tuple[str, Any]]) -> None:
    """verl gives a `mean@k` for the rows with k scores. Make them one `mean@n`, the mean of all the rows' means."""
    parts = [key for key in metrics if re.fullmatch(rf"val-(core|aux)/{re.escape(name)}/mean@\d+", key)]
    if not parts:
        return
    section = "val-core" if any(key.startswith("val-core") for key in parts) else "val-aux"
    by_row = defaultdict(list)
    for uid, value in values:
        if value is not None:
            by_row[uid].append(value)
    for key in parts:
        del metrics[key]
    metrics[f"{section}/{name}/mean@{n}"] = statistics.fmean(map(statistics.fmean, by_row.values()))
