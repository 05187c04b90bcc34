"""Dates: maintenance windows, and when waiting gangs will start."""
