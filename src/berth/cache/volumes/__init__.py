"""Persistent volumes: where they let a pod run, and how many a node has attached."""
