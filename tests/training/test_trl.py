"""TRL's own GRPOTrainer, in an environment of its own, and what `uni_agent.trl` refuses without it."""

import asyncio
import json
import shutil
import subprocess
from collections import defaultdict
from statistics import fmean
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.engine import ScriptedEngine, assert_exact
from tests.support.parts import LOOPBACK_ONLY, ROOT
from tests.support.qwen import IM_END, call_text, checkpoint
from tests.support.runs import Workspace
from tests.training.kit import EXAMPLES, report, row, trl_python
from uni_agent import BadInput
from uni_agent.trl import Rollouts
from uni_agent.trl.rollouts import _log_figures


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, space = tmp_path_factory.mktemp("trl"), Workspace(tmp_path_factory.mktemp("space"))
    env = space.env | {"PYTHONPATH": f"{ROOT}:{EXAMPLES}", "OMP_NUM_THREADS": "1"}
    subprocess.run([*LOOPBACK_ONLY, trl_python(), ROOT / "tests/training/under_trl.py", folder], env=env, check=True)
    assert not list(space.sandboxes.iterdir())
    return folder


@pytest.mark.slow
def test_the_example_raises_the_reward_and_keeps_a_journal(folder):
    log = json.loads((folder / "trainer_state.json").read_text())["log_history"][:-1]
    rewards = [step["reward"] for step in log]
    assert fmean(rewards[-2:]) > max(0.8, rewards[0])
    (run,) = report(folder / "logs")
    steps = report(folder / "logs", "--run-id", run["run_id"])["by_step"]
    assert [step["reward"] for step in steps] == rewards == [step["uni_agent/reward"] for step in log]
    assert run["state"] == "complete" and {step["groups"] for step in steps} == {4}


@pytest.mark.slow
def test_tokens_are_exact_and_an_error_is_left_out_also_beside_another_reward(folder):
    found = json.loads((folder / "errors.json").read_text())
    (first, mixed, failed, _), log = found["calls"], found["log"]
    assert max(call["difference"] for call in found["calls"]) < 1e-4 and log[0]["grad_norm"] > 0
    assert any(text.endswith("</tool_call><|im_end|>Done.<|im_end|>") for text in first["sampled"])
    assert set(mixed["rewards"]) == {1, None} and set(failed["rewards"]) == {None} and set(failed["sampled"]) == {""}
    assert (log[1]["reward"], log[1]["grad_norm"], log[2]["grad_norm"]) == (2, 0, 0)
    assert log[1]["uni_agent/errors/setup_failed"] == mixed["rewards"].count(None)
    assert "spend limit" in found["stopped"] and "spend limit" in report(folder / "errors", "--run-id", "r")["stopped"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "cause"),
    [({"use_vllm": True}, "colocated vLLM"), ({"use_vllm": False, "is_fsdp_enabled": True}, "under FSDP")],
)
def test_bad_rows_and_a_policy_that_agents_cannot_reach_are_refused(trainer, cause):
    with Rollouts({"name": "command"}, log_dir="") as rollouts:
        with pytest.raises(BadInput, match=r"row 2.*no entry 'comand'"):
            rollouts.dataset([row("a"), row("b", {"name": "comand"})])
        with pytest.raises(BadInput, match=r"dataset\(rows\)"):
            rollouts.rollout_func([row("a")["prompt"]], None)
        prompts = list(rollouts.dataset([row("a"), row("a")])["prompt"])
        assert len(set(prompts)) == 2
        with pytest.raises(BadInput, match=cause):
            rollouts.rollout_func(prompts, SimpleNamespace(**trainer, args=SimpleNamespace(vllm_mode="colocate")))


def test_an_error_of_one_step_in_three_is_logged_as_a_third():
    metrics = defaultdict(list)
    for figures in ({"groups": 2}, {"groups": 2, "errors/setup_failed": 1}, {"groups": 2}):
        _log_figures(metrics, figures)
    assert sorted(metrics["uni_agent/errors/setup_failed"]) == [0, 0, 1]


def trainer_with_a_server(url):
    """What `rollout_func` reads of a GRPOTrainer in vLLM's server mode, which needs a GPU for the real one."""
    files = SimpleNamespace(save_pretrained=lambda to: shutil.copytree(checkpoint(), to, dirs_exist_ok=True))
    model = Mock(training=True, config=Mock(name_or_path="qwen"))
    args = SimpleNamespace(vllm_mode="server", vllm_server_base_url=url, generation_batch_size=1)
    trainer = SimpleNamespace(model=model, args=args, processing_class=files, use_vllm=True, chat_template_kwargs={})
    trainer.accelerator = SimpleNamespace(unwrap_model=lambda model: model, num_processes=1)
    vars(trainer).update(temperature=0.7, top_p=0.9, top_k=0, min_p=None, repetition_penalty=1.0, num_generations=1)
    vars(trainer).update(max_completion_length=500, _calculate_rewards=None, eos_token_ids=[IM_END])
    trainer.state, trainer._metrics = SimpleNamespace(global_step=0), {"train": defaultdict(list)}
    return trainer


@pytest.mark.slow
async def test_a_trainer_with_a_vllm_server_samples_there_with_its_own_values():
    def one_step(url):
        with Rollouts({"name": "command", "agent": {"model": {"temperature": 0.1}}}, log_dir="") as rollouts:
            return rollouts.rollout_func(list(rollouts.dataset([row("a")])["prompt"]), trainer_with_a_server(url))

    async with ScriptedEngine([call_text("qwen3_coder", "shell", command="touch good"), "Done."]) as engine:
        out = await asyncio.to_thread(one_step, engine.url)
    names = {"response_ids": "completion_ids", "response_mask": "env_mask", "response_logprobs": "logprobs"}
    trajectory = {ours: out[theirs][0] for ours, theirs in (names | {"prompt_ids": "prompt_ids"}).items()}
    assert_exact(trajectory, engine.records)
    assert out["uni_agent_reward"] == [1] and engine.records[0].params["temperature"] == 0.7
