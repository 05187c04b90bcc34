"""The commands with which a researcher runs jobs."""
