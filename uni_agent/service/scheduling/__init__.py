"""Scheduling by the engine's KV cache, so that rollouts do not evict each other. See docs/scheduling.md."""
