"""`python -m tests.faults.scheduler [FLAW,...] scheduler ...` is Berth as the run starts it."""

import faulthandler
import signal
import sys

from berth.cli import main
from berth.engine.cycle import idle_budget
from tests.faults import broken

# An hour is longer than any workload of the run, and no flag shortens it.
assert idle_budget._FIRST_SECONDS
idle_budget._FIRST_SECONDS = 2
faulthandler.register(signal.SIGUSR1)
for flaw in filter(None, sys.argv.pop(1).split(",")):
    getattr(broken, flaw)()
main()
