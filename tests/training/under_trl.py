"""Run by test_trl.py in TRL's environment: the example, and then trainers on its policy that meet errors."""

import json
import sys
from pathlib import Path

import tiny_policy
import torch
import trl_grpo
from trl import GRPOTrainer

from uni_agent.errors import Fault, Kind
from uni_agent.tasks import Task
from uni_agent.trl import Rollouts

FOLDER = Path(sys.argv[1])


class OverBudget(Task):
    async def prepare(self, sandbox):
        raise Fault(Kind.SANDBOX_BUDGET, "the account has reached its spend limit")

    async def grade(self, sandbox, patch):
        raise AssertionError


def row(name="command", **metadata):
    made = tiny_policy.make_row(0)
    task = made["extra_info"]["tools_kwargs"]["task"]
    task["name"], task["metadata"] = name, task["metadata"] | metadata
    return made


def with_differences(rollout_func, seen):
    """Note what each call returns, and how far its logprobs are from those that the trainer's model gives now."""

    def call(prompts, trainer):
        out, worst = rollout_func(prompts, trainer), 0
        for prompt, ids, logprobs, mask in zip(*(out[key] for key in list(out)[:4]), strict=True):
            with torch.no_grad():
                logits = trainer.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            own = (logits / trainer.temperature).log_softmax(-1)[range(len(ids)), ids]
            worst = max(worst, float(((own - torch.tensor(logprobs)).abs() * torch.tensor(mask)).max()))
        decode = trainer.processing_class.decode
        sampled = [
            [token for token, bit in zip(*pair, strict=True) if bit]
            for pair in zip(out["completion_ids"], out["env_mask"], strict=True)
        ]
        seen.append({"difference": worst, "rewards": out["uni_agent_reward"], "sampled": list(map(decode, sampled))})
        return out

    return call


def bonus(prompts, **_):
    return [1.0] * len(prompts)


def meet_errors():
    rows = [
        row(),
        row(verify="true", setup="test $((RANDOM % 2)) = 0"),
        row(setup="false"),
        row(),
        row("__main__:OverBudget"),
    ]
    config = [tiny_policy.TASK_CONFIG, tiny_policy.TASK_CONFIG | {"name": "__main__:OverBudget"}]
    changes = {"num_generations": 16, "per_device_train_batch_size": 16, "shuffle_dataset": False, "temperature": 0.7}
    found = {"calls": []}
    try:
        with Rollouts(config, tool_parser="hermes", log_dir=FOLDER / "errors", run_id="r") as rollouts:
            trainer = GRPOTrainer(
                model=str(FOLDER / "model"),
                args=trl_grpo.config(FOLDER / "second", **changes),
                train_dataset=rollouts.dataset(rows),
                rollout_func=with_differences(rollouts.rollout_func, found["calls"]),
                reward_funcs=[lambda uni_agent_reward, **_: [each or 0 for each in uni_agent_reward], bonus],
            )
            trainer.train()
    except RuntimeError as error:
        found["stopped"] = str(error)
    (FOLDER / "errors.json").write_text(json.dumps(found | {"log": trainer.state.log_history}))


if __name__ == "__main__":
    trl_grpo.main(FOLDER)
    meet_errors()
