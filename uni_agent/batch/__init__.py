"""A run of many rows: its plan, its journal, resuming, and stopping early. It submits its rollouts to a Service."""
