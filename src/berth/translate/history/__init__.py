"""Runs: what the scheduler notes on a pod, what its watchers make of that, and what people are shown."""
