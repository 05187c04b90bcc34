"""The identity of TPU workers, and the checks on their workloads."""
