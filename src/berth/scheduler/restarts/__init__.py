"""Stopping and starting workloads: after an eviction, or when a gang has lost a member."""
