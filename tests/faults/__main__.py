"""`python -m tests.faults --seed N --faults N`. Exits with 1 if a rule was broken. SIGTERM ends the faults early."""

import argparse
import asyncio
import logging
import signal
import sys
import tempfile
import threading
from pathlib import Path

from tests.faults.run import run, schedule
from tests.faults.stage import staged

parser = argparse.ArgumentParser(prog="python -m tests.faults", description="Run two schedulers through faults.")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", type=int, default=200)
arguments = parser.parse_args()

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns of each write to a connection that was cut.
directory = Path(tempfile.mkdtemp(prefix="berth-faults-"))
logging.info("the logs, and every change that the checker saw, are kept in %s", directory)
enough = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: enough.set())
with staged(directory) as stage:
    result = asyncio.run(run(stage, arguments.seed, schedule(arguments.seed, arguments.faults), enough=enough.is_set))

for name, times in result.faults.items():
    print(f"{times:7} {name}" + (f" ({result.mid_gang[name]} in mid-gang)" if name in result.mid_gang else ""))
for name, times in sorted(result.tally.items()):
    print(f"{times:7} {name}")
for state, seconds in result.longest.items():
    print(f"{seconds:7.0f} s at most {state}")
print(f"{result.faults.total():7} faults\n{len(result.violations):7} violations")
for (rule, subject), evidence in result.violations.items():
    print(f"{rule}: {subject}: {evidence}")
sys.exit(bool(result.violations))
