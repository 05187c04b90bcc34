"""Bookings, maintenance windows and expected starts."""

from collections.abc import Iterator

from berth.dashboard.rendering import date
from berth.dashboard.timeline import Span, Timeline
from berth.dashboard.visit import Visit
from berth.model.calendar import Window
from berth.model.quantity import parse_duration
from berth.translate.objects.core import seconds
from berth.translate.status.cluster_detail import Booking
from berth.translate.status.cluster_summary import Waiting

_PERIODS = "7d", "24h", "30d", "90d"
_MOST_OCCURRENCES = 100


async def show(visit: Visit) -> dict[str, object]:
    period, detail = visit.choice("period", _PERIODS), visit.detail
    axis = Timeline(visit.now, visit.now + parse_duration(period))
    bookings = sorted(detail.bookings, key=lambda each: each.start or 0)
    starts = sorted((each for each in visit.summary.queue if each.start.expected), key=lambda w: w.start.expected or "")
    page = visit.page(starts, 50)
    times = (seconds(each.start.latest or each.start.expected) - visit.now for each in page.items)
    soon = Timeline(visit.now, visit.now + 1.05 * max([300, *times]))
    return {
        "soon": soon,
        "period": period,
        "periods": sorted(_PERIODS, key=parse_duration),
        "axis": axis,
        "bookings": [(each, list(_booked(axis, each, visit.legend.key(each.team).colour))) for each in bookings],
        "shortfalls": [(team, each) for team, problems in detail.booking_problems.items() for each in problems],
        "windows": [
            (window, opens, list(_occurrences(axis, window)))
            for window in detail.maintenance
            if (opens := window.opens(visit.now)) < float("inf")
        ],
        "page": page,
        "starts": [(each, list(_expected(soon, each))) for each in page.items],
        "without_estimate": len(visit.summary.queue) - len(starts),
    }


def _booked(axis: Timeline, booking: Booking, colour: str) -> Iterator[Span]:
    if (start := booking.start or axis.start) < axis.end:
        yield axis.span(start, booking.end or axis.end, colour, booking.title)


def _occurrences(axis: Timeline, window: Window) -> Iterator[Span]:
    time = axis.start
    if window.every and (axis.end - window.opens(time)) / window.every > _MOST_OCCURRENCES:
        yield axis.span(window.opens(time), axis.end, "waiting", "too often to draw each time")
        return
    while (opens := window.opens(time)) < axis.end:
        time = opens + window.duration + 1
        yield axis.span(opens, time, "held", f"from {date(opens)}")


def _expected(axis: Timeline, gang: Waiting) -> Iterator[Span]:
    expected = seconds(gang.start.expected)
    yield axis.span(axis.start, expected, "waiting", "waiting")
    if gang.start.latest:
        yield axis.span(expected, seconds(gang.start.latest), "slack", f"by {date(gang.start.latest)} at the latest")
    yield axis.span(expected, expected, "running", f"expected {date(expected)}")
