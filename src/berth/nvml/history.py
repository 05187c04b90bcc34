"""What must be remembered because the driver reports it once: a lost card's identity, and fatal Xids."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from berth.model.links import LinkGraph
from berth.model.machine import DiscoveredGpu, Machine
from berth.nvml.cards import LOST, NEEDS_REBOOT, NEEDS_RESET

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class History:
    machine: Machine = field(default_factory=Machine)
    """The last reading, without the faults that come from Xids."""
    xids: dict[str, int] = field(default_factory=dict)
    """By UUID. Only the first is kept, since those after it are mostly its effects."""
    awaiting_reset: frozenset[str] = frozenset()
    """The cards with an Xid that were then seen in a state which only a reset ends."""

    def after_reading(self, machine: Machine, keep_links: bool) -> "History":
        """With `keep_links`, the links of a faulty card, which cannot be read, stay as they were."""
        before = self.machine
        if _same_slots(before, machine):
            cards = tuple(map(_keep_identity, before.cards, machine.cards))
            machine = replace(machine, cards=cards, links=_keep_links(before, machine) if keep_links else machine.links)
        if before.driver and machine.driver not in ("", before.driver):  # Loading a driver resets every card.
            return History(machine)
        were_reset = {card.uuid for card in machine.cards if not card.fault} & self.awaiting_reset
        xids = {uuid: xid for uuid, xid in self.xids.items() if uuid not in were_reset}
        down = {card.uuid for card in machine.cards if card.fault in (LOST, NEEDS_RESET, NEEDS_REBOOT)}
        return History(machine, xids, (self.awaiting_reset | down).intersection(xids))

    def after_xid(self, index: int, xid: int) -> "History":
        uuid = self.machine.cards[index].uuid
        if not uuid:
            return self
        # The driver may already have asked for a reset.
        return replace(self, xids={uuid: xid} | self.xids).after_reading(self.machine, keep_links=False)

    def present(self) -> Machine:
        return replace(self.machine, cards=tuple(map(self._with_xid, self.machine.cards)))

    def _with_xid(self, card: DiscoveredGpu) -> DiscoveredGpu:
        if card.uuid not in self.xids:
            return card
        return replace(card, fault=" and ".join(filter(None, (f"reported Xid {self.xids[card.uuid]}", card.fault))))


def _same_slots(before: Machine, now: Machine) -> bool:
    """Whether indices still mean the same cards, which a reload of the driver can change."""
    return len(before.cards) == len(now.cards) and all(
        old.uuid == new.uuid for old, new in zip(before.cards, now.cards, strict=True) if old.uuid and new.uuid
    )


def _keep_identity(old: DiscoveredGpu, new: DiscoveredGpu) -> DiscoveredGpu:
    return replace(old, fault=new.fault) if new.fault and old.uuid else new


def _keep_links(before: Machine, now: Machine) -> LinkGraph | None:
    if before.links is None or now.links is None:
        return now.links
    faulty = {card.index for card in now.cards if card.fault}
    old, new, gpus = before.links.rows, now.links.rows, range(len(now.links))
    return LinkGraph(tuple(tuple(old[a][b] if faulty & {a, b} else new[a][b] for b in gpus) for a in gpus))


def load(file: Path) -> History:
    try:
        return msgspec.json.decode(file.read_bytes(), type=History)
    except FileNotFoundError:
        return History()
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("%s cannot be read (%s), so earlier GPU faults are forgotten", file, error)
        return History()


def forget_xids(file: Path) -> None:
    save(History(load(file).machine), file)


def save(history: History, file: Path) -> None:
    draft = file.with_name(f"{file.name}.draft")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.encode(history))
        draft.replace(file)
    except OSError as error:
        log.warning("%s cannot be written (%s), so a restart will forget GPU faults", file, error.strerror)
