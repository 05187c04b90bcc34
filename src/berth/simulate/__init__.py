"""Replays traces through the real engine, beside simpler policies."""
