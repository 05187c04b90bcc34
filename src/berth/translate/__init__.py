"""Kubernetes objects, read as the engine's model and written back. Nothing here imports the engine."""
