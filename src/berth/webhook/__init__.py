"""Serves the admission rules to the API server."""
