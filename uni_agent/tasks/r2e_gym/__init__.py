"""The task family `r2e_gym`. See docs/training-sets.md."""
