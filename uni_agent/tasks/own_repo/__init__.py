"""The task family `own_repo`. See docs/training-sets.md."""
