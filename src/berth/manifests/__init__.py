"""Kubernetes objects, translated to the model and back."""
