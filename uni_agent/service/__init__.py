"""The running system: it takes rollouts, runs their attempts on an executor, and reports events."""
