"""The templates, and how they write numbers and times."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote

import jinja2

from berth.dashboard.legend import Look
from berth.model.errors import BadInput
from berth.model.quantity import GIB
from berth.translate.objects.core import seconds
from berth.translate.status.workload_report import Report
from berth.views.jobs import devices_of, progress_of
from berth.views.tables import age

_LONGEST_TEXT = 1500


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 1 if abs(value) >= 1 else 2):g}"


def _seconds(time: float | str | datetime) -> float:
    return time.timestamp() if isinstance(time, datetime) else seconds(time) if isinstance(time, str) else time


def date(time: float | str | datetime) -> str:
    moment = datetime.fromtimestamp(_seconds(time), UTC)
    year = "" if moment.year == datetime.now(UTC).year else f" {moment.year}"
    return f"{moment:%a} {moment.day} {moment:%b}{year} {moment:%H:%M} UTC"


@jinja2.pass_context
def _from_now(context: jinja2.runtime.Context, time: float | str | datetime) -> str:
    left = _seconds(time) - context["visit"].now
    return f"in {age(left)}" if left > 0 else "any moment"


@jinja2.pass_context
def _since(context: jinja2.runtime.Context, time: float | str | datetime) -> str:
    return age(context["visit"].now - _seconds(time))


def _dates(sentence: str) -> str:
    """The scheduler's sentences give times as Kubernetes writes them."""
    with suppress(BadInput):
        return re.sub(r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}Z", lambda found: date(found[0]), sentence)
    return sentence


def _taint(key: str) -> str:
    return "cordoned" if key == "node.kubernetes.io/unschedulable" else "tainted"


def _in_words(states: Iterable[int], looks: Sequence[Look]) -> str:
    """A node's devices, for a screen reader."""
    counts = Counter(looks[state].title for state in states)
    return "; ".join(f"{number} {title}" for title, number in counts.most_common(4))


def _counted(number: float, noun: str) -> str:
    return f"{_number(number)} {noun}{'s' * (number != 1)}"


def _job_url(job: Report) -> str:
    return "/jobs/" + "/".join(quote(part, safe="") for part in (job.namespace, job.kind.lower(), job.name))


def _model(name: str | None) -> str:
    """Without its maker, which tells nothing in a narrow column."""
    return re.sub(r"^(NVIDIA|AMD)[-_ ]", "", name or "") or "unknown"


def _shortened(value: object) -> object:
    """Much of what is shown comes from annotations, which a tenant can make as long as a book."""
    return f"{value[:_LONGEST_TEXT]}…" if type(value) is str and len(value) > _LONGEST_TEXT else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_shortened,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    "age": age,
    "counted": _counted,
    "date": date,
    "dates": _dates,
    "devices": devices_of,
    "from_now": _from_now,
    "gib": lambda size: f"{_number(size / GIB)} GiB",
    "in_words": _in_words,
    "job_url": _job_url,
    "model": _model,
    "number": _number,
    "progress": progress_of,
    "since": _since,
    "taint": _taint,
}
