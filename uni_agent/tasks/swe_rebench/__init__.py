"""The task family `swe_rebench`. See docs/training-sets.md."""
