"""Tests that share one Ray, one TransferQueue and one LLMServerManager. test_verl.py runs them, with no network."""

import asyncio
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import numpy
import pyarrow
import pyarrow.parquet
import pytest
import ray
import torch
import transfer_queue as tq
import yaml
from omegaconf import OmegaConf
from transformers import AutoTokenizer
from verl.experimental.reward_loop import RewardLoopManager
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass, validate_config
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.workers.rollout.llm_server import LLMServerManager

from tests.harbor import kit as harbor
from tests.support.engine import assert_exact
from tests.support.parts import BIN, ROOT, UNI_AGENT, swe_images
from tests.support.qwen import checkpoint, smol
from tests.support.runs import Workspace, command_row, wait_for
from tests.swe_bench.kit import small_row
from tests.task_sets.kit import published, task_set
from tests.verl_mode import scripted
from tests.verl_mode.recipes import recipes
from uni_agent import BadInput
from uni_agent.config import Resolver, RunEndpoint, TaskConfigFile
from uni_agent.framework import replica, transfer
from uni_agent.framework.batches import row_of
from uni_agent.framework.entry import AgentFrameworkRolloutAdapter
from uni_agent.framework.options import VerlOptions
from uni_agent.framework.settings import KEY, read_settings
from uni_agent.framework.verl_config import build_config, context_length
from uni_agent.gateway import Admin
from uni_agent.model import ModelConfig
from uni_agent.tasks.swe_bench.preprocess import convert

FOLDER = Path(os.environ[scripted.FOLDER])
STEP, WEIGHTS = 7, 6
PROMPT_LENGTH, RESPONSE_LENGTH = 20_000, 900
TASK_MODEL = {"temperature": 0.1, "max_total_tokens": 64, "max_retries": 0, "extra_body": {"min_p": 0.5}}
TEMPLATE = [{"role": "user", "content": "Please do Task {instance_id}."}]
TASK_CONFIGS = {
    "react": [
        {"name": "command", "agent": {"model": TASK_MODEL}, "prompt_template": TEMPLATE},
        {"name": "swe_bench"},
        {"name": "harbor"},
    ],
    "claude": {"name": "swe_bench", "agent": {"name": "claude_code"}},
    "twice": {"name": "command", "agent": {"name": "tests.verl_mode.scripted:TwoTalks"}},
}


def trainer_config(selection="all", **settings):
    options = VerlOptions(data_path="", task_config="", model_path=checkpoint(), engine=scripted.ENGINE, n=2)
    config = build_config(options, ModelConfig(temperature=0.9, top_p=0.8), PROMPT_LENGTH + RESPONSE_LENGTH, 1)
    runners = {}
    for name, entries in TASK_CONFIGS.items():
        (FOLDER / f"{name}.yaml").write_text(yaml.safe_dump(entries))
        runners[name] = {
            "runner_fqn": "uni_agent.framework.task_runner.run_task",
            "dispatch_mode": "ray_task",
            "max_concurrent_sessions": 8,
            "trajectory_selection": selection,
            "runner_kwargs": {"task_config_path": str(FOLDER / f"{name}.yaml"), "report_reward": True},
        }
    values = {
        KEY: {"agent_runners": runners, "log_dir": str(FOLDER / "logs"), "attempts": 2, **settings},
        "actor_rollout_ref.rollout.val_kwargs.temperature": 0.4,
        "actor_rollout_ref.rollout.val_kwargs.n": 1,
        "actor_rollout_ref.rollout.agent.num_workers": 1,
        "actor_rollout_ref.rollout.enable_rollout_routing_replay": True,
        "data.max_prompt_length": PROMPT_LENGTH,
        "data.max_response_length": RESPONSE_LENGTH,
        "data.filter_overlong_prompts": False,
        "reward.num_workers": 1,
        "reward.custom_reward_function.path": scripted.__file__,
        "reward.custom_reward_function.name": "judge",
    }
    for key, value in values.items():
        OmegaConf.update(config, key, value, merge=False, force_add=True)
    OmegaConf.resolve(config)
    return config


@pytest.fixture(scope="module")
def verl():
    context = ray.init("local", num_cpus=16, dashboard_port=0)
    # `ray start` writes this file. Without it, a job joins any Ray that runs on the machine, such as another test's.
    Path(os.environ["RAY_TMPDIR"], "ray/ray_current_cluster").write_text(context.address_info["gcs_address"])
    config = trainer_config()
    judges = RewardLoopManager(config).reward_loop_worker_handles
    tq.init(config.transfer_queue)
    replica.register(scripted.ENGINE)
    manager = LLMServerManager.create(config=config)
    ray.get(manager.server_handles[0].set_global_steps.remote(WEIGHTS))
    yield SimpleNamespace(client=manager.get_client(), server=manager.server_handles[0], judges=judges, context=context)
    tq.close()
    ray.shutdown()


def load_as_the_trainer_does(verl, config):
    trainer = SimpleNamespace(
        get_llm_client=lambda: verl.client, get_teacher_client=lambda: None, get_reward_handles=lambda: verl.judges
    )
    runner = SimpleNamespace(config=config, trainer=trainer)
    TaskRunnerV1.__ray_actor_class__.init_agent_loop_manager(runner)
    assert isinstance(runner.agent_loop_manager, AgentFrameworkRolloutAdapter)
    return runner.agent_loop_manager


@pytest.fixture(scope="module")
def adapter(verl):
    made = load_as_the_trainer_does(verl, trainer_config(gateway_count=2, workers=1))
    yield made
    made.close()


@pytest.fixture(scope="module")
def stock(verl):
    """What verl's own manager writes."""
    manager = AgentLoopManagerTQ.create(trainer_config(), verl.client, None, verl.judges)
    batch = batch_of([row("same", agent_name="single_turn_agent")])
    manager.generate_sequences(batch)
    return sample(batch)


def row(name, agent_name="react", **metadata):
    extra = {"data_source": "ours", "reward_model": {"ground_truth": ""}, "agent_name": agent_name}
    return command_row(name, prompt=f"The source of {name}", **metadata) | extra


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(checkpoint())


def dataset_of(rows):
    path = FOLDER / f"{uuid.uuid4()}.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return RLHFDataset([str(path)], tokenizer(), OmegaConf.create({"filter_overlong_prompts": False}))


def batch_of(rows, validate=False, **columns):
    """Through verl's own data set, and then as its trainer goes on."""
    dataset = dataset_of(rows)
    fields = collate_fn([dataset[at] for at in range(len(rows))])
    fields |= {name: numpy.array(values, dtype=object) for name, values in columns.items()}
    batch = tensordict_utils.get_tensordict(fields | {"uid": numpy.array([str(uuid.uuid4()) for _ in rows], object)})
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", STEP)
    if validate:
        tensordict_utils.assign_non_tensor_data(batch, "validate", True)
    tags = [{"is_prompt": True, "status": "pending", "global_steps": STEP} for _ in rows]
    tq.kv_batch_put(keys=list(batch["uid"]), partition_id="val" if validate else "train", tags=tags)
    return batch


def take(partition, count):
    """Through verl's ReplayBuffer: each trajectory's fields by its key, with its tag under "tag"."""
    meta, _ = ReplayBuffer("sync", None, None, "drop", None, poll_interval=0.2).sample(STEP, partition, count)
    found = {}
    for key, tag in sorted(zip(meta.keys, meta.tags, strict=True)):
        data = tq.kv_batch_get(keys=[key], partition_id=partition)
        cells = {name: column[0] for name, column in data.items()}
        found[key] = {
            name: cell if torch.is_tensor(cell) else getattr(cell, "data", cell) for name, cell in cells.items()
        }
        found[key]["tag"] = tag
    if meta.keys:
        assert len(tq.kv_batch_get(keys=meta.keys, partition_id=partition)["rm_scores"]) == len(found)
        tq.kv_clear(keys=meta.keys, partition_id=partition)
    return found


def sample(batch):
    """With each uid replaced by its place in the batch, and in that order."""
    uids, found = list(batch["uid"]), take("val" if "validate" in batch else "train", len(batch))
    return dict(sorted((f"{uids.index(key[:36])}{key[36:]}", fields) for key, fields in found.items()))


def statuses(batch):
    tags = tq.kv_list()["val" if "validate" in batch else "train"]
    return [tags[uid]["status"] for uid in batch["uid"]]


def log_of(fields, name):
    return (FOLDER / "logs" / fields["extra_fields"]["log_id"] / name).read_text()


def assert_sampled(fields, records, reward):
    names = {"prompt_ids": "prompts", "response_ids": "responses", "response_logprobs": "rollout_log_probs"}
    trajectory = {ours: fields[theirs].tolist() for ours, theirs in names.items()}
    assert_exact(trajectory | {"response_mask": fields["response_mask"].tolist()}, records)
    ids = trajectory["prompt_ids"] + trajectory["response_ids"]
    assert fields["input_ids"].tolist() == ids and fields["position_ids"].tolist() == list(range(len(ids)))
    assert torch.equal(fields["loss_mask"], fields["response_mask"])
    assert fields["rm_scores"].tolist() == [0] * (len(fields["responses"]) - 1) + [reward]
    assert fields["routed_experts"].tolist() == [*scripted.routing(ids).tolist(), [[0, 0], [0, 0]]]


def form(fields):
    """Names, dtypes and shapes, with lengths given by their tags' names."""
    lengths = {fields["tag"][name]: name for name in ("prompt_len", "response_len", "seq_len")}
    return {
        name: (value.dtype, [lengths.get(size, size) for size in value.shape])
        if torch.is_tensor(value)
        else type(value)
        for name, value in fields.items()
    } | {"tag": {name: type(value) for name, value in fields["tag"].items()}}


def test_fields_and_tags_are_those_of_verls_own_manager(adapter, stock):
    batch = batch_of([row("same")])
    adapter.generate_sequences(batch)
    ours = sample(batch)
    assert list(ours) == list(stock) == ["0_0_0", "0_1_0"]
    for key, fields in ours.items():
        assert form(fields) == form(stock[key])
        assert fields["raw_prompt"] == stock[key]["raw_prompt"] == [{"role": "user", "content": "The source of same"}]
        versions = {"status": "success", "global_steps": STEP, "min_global_steps": WEIGHTS, "max_global_steps": WEIGHTS}
        assert versions.items() <= fields["tag"].items() and versions.items() <= stock[key]["tag"].items()
        assert fields["extra_fields"]["reward_extra_info"] == {"acc": 1} and fields["num_turns"] == 4
        assert f"[written] {batch['uid'][0]}{key[1:]}" in log_of(fields, "framework.log")
        assert "touch done" in log_of(fields, "task.log") and "touch done" not in log_of(fields, "framework.log")
        assert (
            json.loads(log_of(fields, "tokens.json"))["trajectories"][0]["response_ids"] == fields["responses"].tolist()
        )


def test_training_and_validation_overlap_on_one_instance_under_verls_values(adapter, caplog):
    adapter._warned.clear()
    rows = [row("held-twice"), row("wrong", verify="false")]
    training, validation = batch_of(rows, __do_sample__=[True, False], __rollout_n__=[3, 1]), batch_of(rows[:1], True)
    with caplog.at_level(logging.WARNING, "uni_agent.framework"):
        adapter.generate_sequences(training)
        adapter.generate_sequences(validation)
        wait_for(lambda: len(scripted.records(FOLDER, "held-twice")) == 8 and statuses(training)[1] == "finished")
    assert statuses(training) + statuses(validation) == ["running", "finished", "running"]
    assert f"{training['uid'][1]}_0_0" in tq.kv_list()["train"]  # it did not wait for the batch
    (FOLDER / "go").touch()
    validated, trained = sample(validation), sample(training)
    (FOLDER / "go").unlink()
    assert (list(trained), list(validated)) == (["0_0_0", "0_1_0", "0_2_0", "1_0_0"], ["0_0_0"])
    assert len({each["extra_fields"]["log_id"] for each in [*trained.values(), *validated.values()]}) == 5
    held, (greedy, _) = scripted.records(FOLDER, "held-twice"), scripted.records(FOLDER, "Task wrong.")
    assert sorted(record.params["temperature"] for record in held) == [0.4] * 2 + [0.9] * 6
    assert greedy.params == {"temperature": 0, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
    assert_sampled(validated["0_0_0"], [record for record in held if record.params["temperature"] == 0.4], 1)
    assert_sampled(trained["1_0_0"], scripted.records(FOLDER, "Task wrong."), 0)
    assert caplog.text.count("agent.model.temperature is 0.1; verl's 0.9 is used") == 1


def test_errors_write_nothing_and_every_prompt_ends(adapter):
    rows = [row("aborted"), row("no-setup", setup="false"), row("x", "nobody"), row("x", task={"name": "unknown"})]
    rows += [row("silent", task={"agent": {"name": "nop"}}), row("wordy")]
    batch = batch_of(rows, validate=True)
    adapter.generate_sequences_and_wait(batch)
    assert statuses(batch) == ["failure"] * 5 + ["finished"]
    ((key, cut_off),) = sample(batch).items()
    assert (key, cut_off["extra_fields"]["stop_reason"]) == ("5_0_0", "max_tokens")
    assert cut_off["response_mask"].tolist() == [1] * RESPONSE_LENGTH
    (aborted,) = (FOLDER / "logs").glob("val-step7@aborted.*")
    assert "an error has no reward" in (aborted / "framework.log").read_text()
    record = json.loads((aborted / "record.json").read_text())
    assert (record["reward"], record["attempts"]) == (None, 2)


def test_training_stops_if_a_prompts_last_status_cannot_be_written(adapter, monkeypatch):
    async def refuse(**_):
        raise ConnectionError("the queue is gone")

    batch = batch_of([row("x", "nobody")], validate=True)
    monkeypatch.setattr(tq, "async_kv_put", refuse)
    monkeypatch.setattr(transfer, "STATUS_TRIES", 1)
    monkeypatch.setattr(adapter.training, "stopped", None)  # undone afterwards, as the adapter is shared
    with pytest.raises(RuntimeError, match=r"status 'failure'.*the queue is gone"):
        adapter.generate_sequences_and_wait(batch)
    tq.kv_clear(keys=list(batch["uid"]), partition_id="val")


def test_a_weight_update_in_mid_rollout_costs_the_agent_no_time_and_both_versions_are_recorded(verl, adapter):
    agent = {"run_timeout": 8, "clock": "wall", "model": {"request_timeout": 1}}
    batch = batch_of([row("held-updated", task={"agent": agent})], validate=True)
    adapter.generate_sequences(batch)
    wait_for(lambda: len(scripted.records(FOLDER, "held-updated")) == 2)
    time.sleep(agent["run_timeout"] + 1)
    ray.get(verl.server.set_global_steps.remote(WEIGHTS + 1))
    (FOLDER / "go").touch()
    (fields,) = sample(batch).values()
    (FOLDER / "go").unlink()
    ray.get(verl.server.set_global_steps.remote(WEIGHTS))
    assert_sampled(fields, scripted.records(FOLDER, "held-updated"), 1)
    assert (fields["tag"]["min_global_steps"], fields["tag"]["max_global_steps"]) == (WEIGHTS, WEIGHTS + 1)
    record = json.loads(log_of(fields, "record.json"))
    assert (record["stop_reason"], record["attempts"]) == ("finished", 1)


@pytest.mark.parametrize(
    ("part", "bad", "cause"),
    [
        ("train", row("x", task={"name": "unknown"}), r"data\.train_files .*, row 2: .*no entry 'unknown'"),
        ("val", row("x", "nobody"), r"data\.val_files .*, row 2: .*must name one of the agent_runners"),
        ("val", row("x", task={"sandbox": {"provider": "vefaas", "image": "any"}}), "(?i)vefaas"),
    ],
)
def test_the_trainer_finds_a_bad_row_or_missing_credentials_before_it_does_anything(
    adapter, monkeypatch, part, bad, cause
):
    trainer, closed = object.__new__(PPOTrainerSync), []
    trainer.config, trainer.train_dataset, trainer.val_dataset = trainer_config(), *[dataset_of([row("good")])] * 2
    setattr(trainer, f"{part}_dataset", [trainer.val_dataset[0], dataset_of([bad])[0]])
    monkeypatch.setattr(adapter, "close", closed.append)
    with pytest.raises(BadInput, match=cause) as raised:
        trainer.fit(adapter)
    assert closed == [raised.value]


async def test_the_cpu_replica_pauses_as_verls_servers_do_and_goes_on_with_new_weights():
    config = {"name": "cpu", "logprobs_mode": "", "max_model_len": None, "enable_rollout_routing_replay": False}
    server, params = replica.EngineServer(), {"max_tokens": 5000, "stop_token_ids": [-1], "logprobs": True}
    await server.start(SimpleNamespace(**config), str(smol()))
    running = asyncio.create_task(server.generate([1, 2, 3], params, "a"))
    await asyncio.sleep(0)
    await server.abort_all_requests()
    cut_off = await running
    assert cut_off.stop_reason == "aborted" and 0 < len(cut_off.token_ids) == len(cut_off.log_probs) < 5000
    waiting = asyncio.create_task(server.generate([1, 2, 3, *cut_off.token_ids], params | {"max_tokens": 1}, "a"))
    weights = server._engine._model.state_dict()
    await server.load_weights(weights | {"model.norm.weight": 0 * weights["model.norm.weight"]}, 8)
    assert not waiting.done()
    await server.resume_generation()
    reply = await waiting
    uniform = -numpy.log(len(weights["lm_head.weight"]))
    assert (reply.log_probs, reply.extra_fields) == ([pytest.approx(uniform)], {"global_steps": 8})


def test_each_trajectory_of_a_session_carries_its_reward(adapter):
    batch = batch_of([row("forks", "twice")], validate=True)
    adapter.generate_sequences(batch)
    found = sample(batch)
    assert list(found) == ["0_0_0", "0_0_1"]
    for fields, marker in zip(found.values(), ("At length", "Briefly"), strict=True):
        assert_sampled(fields, scripted.records(FOLDER, marker), 1)


def test_a_partial_reward_arrives_as_it_is(adapter, tmp_path):
    test = f"#!/bin/bash\n[ -e done ] && echo 0.375 >{harbor.TXT}\n"
    folder = harbor.write_task(tmp_path / "partial", test=test, files={"instruction.md": "Task partial."})
    batch = batch_of([harbor.row_of(folder) | {"agent_name": "react"}], validate=True)
    adapter.generate_sequences(batch)
    (fields,) = sample(batch).values()
    assert_sampled(fields, scripted.records(FOLDER, "Task partial."), 0.375)
    assert (fields["extra_fields"]["task_reward"], fields["extra_fields"]["reward_extra_info"]) == (0.375, {"acc": 0})


def test_react_and_claude_code_resolve_a_real_instance(adapter):
    source = swe_images() / "instances.jsonl"
    preprocess = [sys.executable, "-m", "uni_agent.tasks.swe_bench.preprocess", "--max-instances", "1"]
    subprocess.run([*preprocess, "--dataset", source, "--local-save-dir", FOLDER], check=True)
    (instance,) = pyarrow.parquet.read_table(FOLDER / "swe_bench_verified.parquet").to_pylist()
    (FOLDER / "fix.diff").write_text(instance["extra_info"]["tools_kwargs"]["task"]["metadata"]["patch"])
    batch = batch_of([instance | {"agent_name": name} for name in ("react", "claude")], validate=True)
    adapter.generate_sequences(batch)
    found = sample(batch)
    assert list(found) == ["0_0_0", "1_0_0"]
    claude = scripted.records(FOLDER, "<name>Bash</name>")
    react = [record for record in scripted.records(FOLDER, "Contains.as_set") if record not in claude]
    for fields, records in zip(found.values(), (react, claude), strict=True):
        assert_sampled(fields, records, 1)
        assert [record.params["temperature"] for record in records] == [0.4, 0.4]
        assert "as_set" in log_of(fields, "patch.diff")


def test_a_dead_gateway_costs_its_own_rollouts_a_retry(adapter):
    import psutil  # Ray's own copy

    async def a_gateways_port():
        async with Admin(adapter._service.sessions.url, adapter._service.sessions.admin_key) as pool:
            return int((await pool.create()).base_url.split(":")[2].partition("/")[0])

    batch = batch_of([row("held-killed")])
    adapter.generate_sequences(batch)
    wait_for(lambda: len(scripted.records(FOLDER, "held-killed")) == 4)
    port = asyncio.run(a_gateways_port())
    (gateway,) = {each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == port}
    assert psutil.Process() in psutil.Process(gateway).parents()
    os.kill(gateway, signal.SIGKILL)
    (FOLDER / "go").touch()
    found = sample(batch)
    (FOLDER / "go").unlink()
    assert sorted(json.loads(log_of(fields, "record.json"))["attempts"] for fields in found.values()) == [1, 2]
    assert [(fields["num_turns"], fields["rm_scores"].sum()) for fields in found.values()] == [(4, 1), (4, 1)]


def test_verls_reward_loop_gives_the_score_and_closing_fails_what_is_in_flight(verl):
    settings = {"use_reward_loop_worker": True, "mask_unfinished_episode": True, "gateway_count": 1, "workers": 0}
    adapter = load_as_the_trainer_does(verl, trainer_config("longest", **settings))
    rows = [row("judged"), row("unjudged"), row("wordy-judged"), row("forks", "twice"), row("held-closed")]
    batch = batch_of(rows, validate=True)
    try:
        adapter.generate_sequences(batch)
        wait_for(lambda: statuses(batch) == ["finished", "failure", "finished", "finished", "running"])
    finally:
        adapter.close()
    assert statuses(batch)[4] == "failure"
    found = sample(batch)
    assert list(found) == ["0_0_0", "2_0_0", "3_0_0"]
    judged, unfinished, longest = found.values()
    assert_sampled(judged, scripted.records(FOLDER, "Task judged."), 0.25)
    assert judged["extra_fields"]["reward_extra_info"] == {"score": 0.25, "read": "Done.", "task_reward": 1}
    assert json.loads(log_of(judged, "record.json"))["reward"] == 1
    assert not unfinished["response_mask"].any() and not unfinished["loss_mask"].any()
    assert_sampled(longest, scripted.records(FOLDER, "At length")[-1:], 0.25)


def test_the_example_script_as_a_ray_job_on_smollm(verl, stock, tmp_path):
    model = {"max_tokens_per_turn": 6, "temperature": 0.7, "max_total_tokens": 65536}
    rows = [command_row("easy", verify="true"), command_row("hard")]
    space = Workspace(tmp_path, rows, {"name": "command", "agent": {"max_steps": 1, "model": model}})
    flags = ["--model", smol(), "--engine", "cpu", "--n", 2, "--max-samples", 2]
    space.env["RAY_ADDRESS"] = verl.context.address_info["gcs_address"]
    refused = space.run(*flags, command=(*UNI_AGENT, "run-verl"))
    assert refused.status == 2 and "--join-transfer-queue" in refused.err
    job = [BIN / "ray", "job", "submit", "--working-dir", ROOT]
    job += ["--runtime-env", ROOT / "examples/quickstart/inference/runtime_env.yaml", "--"]
    job += [sys.executable, "examples/inference/parallel_infer_verl.py"]
    run = space.run(*flags, "--join-transfer-queue", command=job)
    assert (run.status, run.outcomes) == (0, ["resolved"] * 2 + ["wrong_answer"] * 2)
    found = {fields["extra_fields"]["log_id"]: fields for fields in take("val", 2).values()}
    assert len(found) == 4 and len({fields["uid"] for fields in found.values()}) == 2
    of_a_data_set = ("dummy_tensor", "index", "prompt", "tools_kwargs", "interaction_kwargs", "routed_experts")
    for index, rollout in enumerate(run.result["rollouts"]):
        fields = found[rollout["log_id"]]
        assert form(fields) == {name: kind for name, kind in form(stock["0_0_0"]).items() if name not in of_a_data_set}
        (saved,) = json.loads((run.folder(index) / "tokens.json").read_text())["trajectories"]
        assert fields["input_ids"].tolist() == saved["prompt_ids"] + saved["response_ids"]
        assert fields["rollout_log_probs"].sum() < 0 and fields["rm_scores"][-1] == rollout["reward"]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("recipe", recipes(), ids=lambda recipe: Path(recipe.options.task_config).stem)
def test_each_recipes_config_passes_verls_validation(recipe, engine):
    options = recipe.options.model_copy(update={"engine": engine, "enable_rollout_routing_replay": True})
    config = build_config(options, recipe.model, context_length(options, [recipe.model], 262_144), 16)
    validate_config(config, need_reference_policy(config), need_critic(config))
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    assert (rollout.name, rollout.load_format, rollout.multi_turn.format) == (engine, "auto", "qwen3_coder")
    assert (rollout.nnodes, rollout.n_gpus_per_node, rollout.tensor_model_parallel_size) == (8, 8, 4)
    assert rollout.max_model_len == rollout.prompt_length + rollout.response_length == recipe.model.max_total_tokens
    assert (rollout.temperature, rollout.val_kwargs.top_p) == (recipe.model.temperature, recipe.model.top_p)


def config_of(script, *arguments):
    """The config with which this shell script would start verl's trainer, once verl has validated it."""
    import hydra
    import verl

    script = script.replace("python3 -m verl.trainer.main_ppo", "printf '%s\\n'")
    shown = subprocess.check_output(["bash", "-c", script, *arguments])
    with hydra.initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None):
        config = hydra.compose("ppo_trainer", shown.decode().splitlines())
    validate_config(config, need_reference_policy(config), need_critic(config))
    return config


@pytest.mark.parametrize("agent", ["react", "claude_code"])
def test_each_training_recipe_passes_verls_validation(agent):
    script = ROOT / "examples/training/recipes/grpo.sh"
    config = config_of(script.read_text(), script, agent)
    assert omega_conf_to_dataclass(config.actor_rollout_ref.rollout).n == 8
    (runner,) = read_settings(config).agent_runners.values()
    tasks = TaskConfigFile.load(runner.runner_kwargs.task_config_path)
    resolver = Resolver(tasks, RunEndpoint(by_session=True))
    for made in (task_set("swe_rebench").convert(published("swe_rebench")[0], "test"), convert(small_row(), "small")):
        assert resolver.resolve(row_of(dataset_of([made])[0]), "a row").agent.name == agent
    with pytest.raises(Exception, match="grad_offload"):  # as docs/training.md says
        config_of(script.read_text(), script, agent, "actor_rollout_ref.actor.megatron.grad_offload=True")


def test_the_page_on_training_gives_a_valid_config():
    config = config_of((ROOT / "docs/training.md").read_text().partition("```sh\n")[2].partition("```")[0])
    assert AgentFrameworkRolloutAdapter(config, None)._settings.concurrency == 512
    OmegaConf.update(config, f"{KEY}.gateway_count", 0, force_add=True)
    with pytest.raises(BadInput, match=r"agent_framework\.gateway_count"):
        AgentFrameworkRolloutAdapter(config, None)
