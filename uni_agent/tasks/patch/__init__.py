"""The core of every task family that is graded by its patch: hide the fix, take the patch, and run the tests on it.

A family maps a row to an `EvalSpec`, and little else. See docs/swe-bench.md and docs/training-sets.md.
"""
