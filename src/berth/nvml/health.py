"""This machine's GPUs, followed as they fail and change."""

import logging
import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path

from berth.model.links import LinkGraph
from berth.model.machine import Machine
from berth.nvml.cards import read_fault
from berth.nvml.discovery import read_machine
from berth.nvml.history import History, load, save
from berth.nvml.library import Nvml, open_nvml
from berth.nvml.threads import in_a_thread
from berth.nvml.xid_catalog import XidRules
from berth.nvml.xids import Xids

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
FULL_READ_SECONDS = 60.0
"""How often to read everything. Links and the clique take hundreds of calls, and rarely change."""

SETTLE_SECONDS = 5.0
"""A card that has just come back may not answer everything yet, so it is read again this soon."""

HANG_SECONDS = 30.0
"""Long, because a healthy driver can take several seconds for each card that it has to wake."""

DRIVER_HANGS = "cannot be checked, as the driver hangs"


async def follow(
    links: LinkGraph | None = None, state: Path | None = None, rules: XidRules | None = None
) -> AsyncGenerator[Machine, None]:
    """The machine at once, and whenever it changes. Raises what `discover` does, and ends if there is no card.

    A fatal Xid is kept in the file `state`. Put that on a tmpfs, so that it outlasts a restart but not a reboot.
    """
    known = load(state) if state else History()
    reported = None
    async with aclosing(in_a_thread(_readings(links, known, rules or XidRules()), lambda: HANG_SECONDS)) as readings:
        async for item in readings:
            if item is None:
                log.warning("a call to the NVIDIA driver has not returned; check that `nvidia-smi` works here")
                machine = _all_faulty(known.present())
            else:
                # Save here, not in the thread: it can outlive this generator and overwrite a newer file.
                if state and item != known:
                    save(item, state)
                known, machine = item, item.present()
            if machine != reported:
                yield (reported := machine)


def _all_faulty(machine: Machine) -> Machine:
    """Mark every card faulty: none can be monitored, and a new container would hang on the driver too."""
    return replace(machine, cards=tuple(replace(card, fault=card.fault or DRIVER_HANGS) for card in machine.cards))


def _readings(links: LinkGraph | None, known: History, rules: XidRules) -> Generator[History, None, None]:
    with open_nvml() as nvml, closing(Xids(nvml, rules)) as xids:
        _start_listening(nvml, xids)
        for history in _histories(nvml, xids, links, known):
            yield history
            if not nvml.count:  # NVML counts the cards only when it is opened.
                return


def _start_listening(nvml: Nvml, xids: Xids) -> None:
    if silent := sorted(set(range(nvml.count)) - xids.listen()):
        log.warning("the driver reports no Xids for GPU %s; a lost GPU is still noticed", ", ".join(map(str, silent)))


def _histories(nvml: Nvml, xids: Xids, links: LinkGraph | None, history: History) -> Iterator[History]:
    """The history after each poll and each fatal Xid, whether or not it changed."""
    last_faults: list[str | None] | None = None
    due = 0.0
    while True:
        faults = [read_fault(nvml, index) for index in range(nvml.count)]
        if faults != last_faults or time.monotonic() >= due:
            xids.listen()
            history = history.after_reading(read_machine(nvml, links), keep_links=links is None)
            due = time.monotonic() + (FULL_READ_SECONDS if last_faults in (None, faults) else SETTLE_SECONDS)
            # A fault can appear or clear during the full read. Record what it saw, so that the next poll notices.
            last_faults = [card.fault for card in history.machine.cards]
        yield history
        for index, xid in xids.fatal(POLL_SECONDS):
            yield (history := history.after_xid(index, xid))
