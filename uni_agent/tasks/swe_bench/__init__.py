"""The task family `swe_bench`. See docs/swe-bench.md."""
