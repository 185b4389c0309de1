"""The task family `swe_smith`. See docs/training-sets.md."""
