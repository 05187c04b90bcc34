"""Fills a cache from the API server."""
