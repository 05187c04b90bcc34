"""Berth beside its peers. Run one from the repository root: `python -m benchmarks.subblocks`."""
