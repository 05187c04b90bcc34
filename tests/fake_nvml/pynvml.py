"""Stands in for `pynvml` in a process that has this directory on PYTHONPATH. See machines.py for how to use it.

It is the installed module, with only the C library beneath it replaced.
"""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

from fake_library import load

_elsewhere = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
_spec = PathFinder.find_spec("pynvml", _elsewhere)
# Run in this module rather than put in its place, since another thread may already be waiting for this one.
exec(_spec.loader.get_code("pynvml"))
CDLL = load
