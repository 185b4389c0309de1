"""Train the tiny policy with TRL's GRPOTrainer on the CPU: python trl_grpo.py [FOLDER [ROWS]]

It needs the extra `trl`. FOLDER (by default `trl-demo`) gets the policy, the trainer's state and logs/. ROWS is a file
to train on in place of the policy's own rows.
"""

import sys
from pathlib import Path

import tiny_policy
from trl import GRPOConfig, GRPOTrainer

from uni_agent.trl import Rollouts


def config(folder, **changes):
    values = {"max_steps": 6, "learning_rate": 1e-3, "lr_scheduler_type": "constant", "max_completion_length": 256}
    values |= {"num_generations": 8, "per_device_train_batch_size": 32, "use_cpu": True, "bf16": False}
    values |= {"logging_steps": 1, "disable_tqdm": True, "save_strategy": "no", "report_to": "none"}
    return GRPOConfig(str(folder), **values | changes)


def main(folder, rows=None):
    if not (folder / "model/model.safetensors").exists():
        tiny_policy.make(folder)
    with Rollouts(folder / "task.json", tool_parser="hermes", log_dir=folder / "logs") as rollouts:
        trainer = GRPOTrainer(
            model=str(folder / "model"),
            args=config(folder),
            train_dataset=rollouts.dataset(rows or folder / "rows.jsonl"),
            rollout_func=rollouts.rollout_func,
            reward_funcs=rollouts.task_reward,
        )
        trainer.train()
    trainer.save_state()
    print("\nStep  Reward")
    for entry in trainer.state.log_history:
        if "reward" in entry:
            print(f"{entry['step']:4}  {entry['reward']:6.2f}  {'#' * round(30 * entry['reward'])}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "trl-demo").absolute(), *sys.argv[2:3])
