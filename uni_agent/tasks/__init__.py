"""Task families: how a sandbox is prepared, and how the agent's work is graded."""

from uni_agent.tasks.base import Grade, Task, TaskMetadata, TaskOptions, load_task

__all__ = ["Grade", "Task", "TaskMetadata", "TaskOptions", "load_task"]
