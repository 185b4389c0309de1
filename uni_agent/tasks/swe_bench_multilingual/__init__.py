"""The task family `swe_bench_multilingual`. See docs/training-sets.md."""
