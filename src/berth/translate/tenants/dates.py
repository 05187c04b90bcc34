"""The dates that an administrator writes: a guarantee's `from` and `until`, and a MaintenanceWindow."""

from collections.abc import Collection, Iterator
from datetime import datetime
from math import inf
from typing import NamedTuple

from berth.model.calendar import Window
from berth.model.errors import BadInput, located, quoted
from berth.model.node_info import NodeInfo
from berth.model.quantity import format_time, parse_duration
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.virtual_cluster import GuaranteeSpec, VirtualCluster

_EXAMPLE = "2027-01-05T08:00:00Z"
_YEARS = range(1970, 9000)
"""Python's dates end with the year 9999, and later times are worked out from these."""

_LEAST_PERIOD = 60


class PastDate(NamedTuple):
    message: str
    is_over: bool
    """Whether the guarantee or the window can have no effect any more."""


def parse_time(text: str) -> float:
    """Seconds since 1970. No zone is assumed, since a booking that is hours out is lost."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise BadInput(f"{quoted(text)} is not a time; write it like {_EXAMPLE}") from None
    if not moment.tzinfo:
        fix = f"write {moment.isoformat()}Z for UTC, or end it with an offset such as +01:00"
        raise BadInput(f"{quoted(text)} has no time zone; {fix}")
    if moment.year not in _YEARS:
        raise BadInput(f"{quoted(text)} is not between the years {_YEARS.start} and {_YEARS.stop}; check the year")
    return moment.timestamp()


def read_dates(spec: GuaranteeSpec) -> tuple[float, float]:
    with located("from"):
        start = parse_time(spec.from_) if spec.from_ else -inf
    with located("until"):
        end = parse_time(spec.until) if spec.until else inf
        if end <= start:
            raise BadInput(f"{spec.until} is not after from, {spec.from_}; give a later time, or swap the two")
    return start, end


def read_window(item: MaintenanceWindow) -> Window:
    spec = item.spec
    if missing := next((name for name in ("start", "duration") if not getattr(spec, name)), None):
        raise BadInput(f"spec.{missing} is missing; write both, as in start: {_EXAMPLE} and duration: 4h")
    with located("spec.start"):
        start = parse_time(spec.start)
    with located("spec.duration"):
        duration = parse_duration(spec.duration)
    with located("spec.every"):
        every = parse_duration(spec.every) if spec.every else 0
        if 0 < every <= duration:
            raise BadInput(f"{spec.every} is not longer than duration, so the nodes would never return; lengthen it")
        if 0 < every < _LEAST_PERIOD:
            raise BadInput(f"{spec.every} is too often; give at least {_LEAST_PERIOD}s")
    return Window(item.metadata.name, tuple(sorted(spec.node_selector.items())), start, duration, every)


def selection_notes(window: Window, nodes: Collection[NodeInfo]) -> list[str]:
    if not window.selector:
        return ["spec.nodeSelector is empty, so this window is for every node"]
    return (
        [] if any(map(window.selects, nodes)) else ["spec.nodeSelector matches none of Berth's nodes; check its labels"]
    )


def past_dates(item: VirtualCluster | MaintenanceWindow, before: object, now: float) -> Iterator[PastDate]:
    """Those that `before`, the stored object, did not have. One that has passed since then is no mistake."""
    if isinstance(item, MaintenanceWindow):
        window = read_window(item)
        if (
            window.start < now
            and not window.every
            and not (isinstance(before, type(item)) and before.spec == item.spec)
        ):
            is_over = window.opens(now) == inf
            effect = f"it ended at {format_time(window.start + window.duration)}" if is_over else "it opens at once"
            fix = "give a later start, or add every to repeat it" if is_over else "check the date"
            yield PastDate(f"spec.start: {item.spec.start} is in the past, so {effect}; {fix}", is_over)
        return
    known = {_dates_of(each) for each in before.spec.guarantees} if isinstance(before, VirtualCluster) else set()
    for position, guarantee in enumerate(item.spec.guarantees):
        with located(where := f"spec.guarantees[{position}]"):
            start, end = read_dates(guarantee)
        if _dates_of(guarantee) in known:
            continue
        if end <= now:
            yield PastDate(f"{where}.until: {guarantee.until} is in the past; give a later time, or remove it", True)
        elif -inf < start < now:
            yield PastDate(
                f"{where}.from: {guarantee.from_} is in the past, so it starts at once; check the date", False
            )


def _dates_of(guarantee: GuaranteeSpec) -> tuple[str, str]:
    return guarantee.from_, guarantee.until
