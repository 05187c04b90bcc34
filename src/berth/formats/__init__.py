"""Readers of YAML, JSON and nvidia-smi output, which know nothing of Kubernetes."""
