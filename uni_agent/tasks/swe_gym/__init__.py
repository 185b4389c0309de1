"""The task family `swe_gym`. See docs/training-sets.md."""
