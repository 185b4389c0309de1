"""Agents' rollouts for TRL's GRPOTrainer. See docs/training.md."""

from uni_agent.trl.rollouts import Rollouts

__all__ = ["Rollouts"]
