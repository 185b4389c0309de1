"""Runs in which each attempt has a gateway session. See docs/gateway-runs.md."""
