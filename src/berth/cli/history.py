"""`berth history` and `berth usage`."""

import sys
import time
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import NamespaceOption, in_namespace
from berth.cli.output import note, print_json, print_line, show
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.model.errors import BadInput, located, quoted

if TYPE_CHECKING:
    from datetime import datetime

    from berth.kube.api import Api
    from berth.translate.history.reports import Run

_MOST_SHOWN = 100
_USAGE_DAYS = 30


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


FormatOption = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False, help="Text, JSON or CSV.")]
EverywhereOption = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")]
SinceOption = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="Such as 2027-01-05, 2027-01-05T08:00:00+01:00, or 7d for a week ago."),
]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="As for --since. By default, now.")]
TeamOption = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only this virtual cluster's, with all the teams under it.")
]
UserOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's.")]


def history(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this job's, or KIND/NAME.")] = None,
    since: SinceOption = None,
    until: UntilOption = None,
    team: TeamOption = None,
    user: UserOption = None,
    everywhere: EverywhereOption = False,
    output: FormatOption = Format.TEXT,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """List what has run, an attempt on each line, with how and why it ended."""
    from functools import cache

    from berth.client.history import read_runs, run_pages
    from berth.client.jobs import split_name
    from berth.translate.history.reports import RunQuery
    from berth.views.history import RUN_COLUMNS, csv_lines, draw_runs

    kind, bare = split_name(name or "")
    query, warn = RunQuery(*_period(since, until), team, user, bare or None, kind or None), cache(_warn)

    async def show_latest(api: "Api", where: str) -> None:
        query.newest_first, query.limit = True, _MOST_SHOWN
        page = await read_runs(api, where, query)
        warn(page.problem)
        if not page.items:
            print(f"No runs{f' in namespace {where}' if where else ''}.", file=sys.stderr)
            return
        show([draw_runs(reversed(page.items), time.time(), namespaces=everywhere)])
        if page.metadata.next_page:
            note(f"these are the latest {len(page.items)}; -o csv and -o json have them all")

    async def export(api: "Api", where: str) -> None:
        runs: list[Run] = []
        header = [",".join(RUN_COLUMNS).encode()]
        async for page in run_pages(api, where, query):
            warn(page.problem)
            if output is Format.JSON:
                runs += page.items
            elif not all(map(print_line, filter(None, (*header, csv_lines(page.items, RUN_COLUMNS))))):
                return
            header.clear()
        if output is Format.JSON:
            print_json({"runs": runs})

    work = show_latest if output is Format.TEXT else export
    in_namespace(kubeconfig, context, namespace, lambda api, where: work(api, "" if everywhere else where))


def usage(
    by: Annotated[
        str, typer.Option(metavar="LIST", help="Any of team, user, type, standing and namespace.")
    ] = "team,type",
    since: SinceOption = None,
    until: UntilOption = None,
    step: Annotated[str | None, typer.Option(metavar="DURATION", help="A row for each 1h, 1d, 7d or so.")] = None,
    team: TeamOption = None,
    user: UserOption = None,
    everywhere: EverywhereOption = False,
    output: FormatOption = Format.TEXT,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Add up device-hours, by default over 30 days."""
    from datetime import UTC, datetime, timedelta

    from berth.client.history import read_usage
    from berth.model.quantity import parse_duration
    from berth.translate.history.reports import UsageQuery
    from berth.views.history import MEASURES, csv_lines, draw_usage

    query = UsageQuery(*_period(since, until), team, user, by)
    with located("--step"):
        query.step = parse_duration(step) if step else 0
        if query.step % 3600:
            raise BadInput("give a whole number of hours, as in 1h or 7d")
    if not query.since:
        query.since = (query.until or datetime.now(UTC)).replace(microsecond=0) - timedelta(days=_USAGE_DAYS)
        if step:  # So that days begin at midnight.
            query.since = query.since.replace(hour=0, minute=0, second=0)
    with located("--by"):
        keys = [*["start"] * bool(step), *query.dimensions]
    answer = in_namespace(
        kubeconfig, context, namespace, lambda api, where: read_usage(api, "" if everywhere else where, query)
    )
    _warn(answer.problem)
    if output is Format.JSON:
        print_json({"rows": answer.items})
    elif output is Format.CSV:
        columns = [*keys, *MEASURES]
        print_line(b"\n".join(filter(None, (",".join(columns).encode(), csv_lines(answer.items, columns)))))
    elif answer.items:
        show([draw_usage(answer.items, keys)])
    else:
        print(f"No devices were used{'' if everywhere else ' in this namespace'} in that time.", file=sys.stderr)


def _warn(problem: str) -> None:
    if problem:
        note(f"the latest runs may be missing, since the recorder has a problem: {problem}")


def _period(since: str | None, until: str | None) -> tuple["datetime | None", "datetime | None"]:
    with located("--since"):
        start = None if since is None else _read_time(since)
    with located("--until"):
        end = None if until is None else _read_time(until)
    if start and end and start >= end:
        raise BadInput("--since is not before --until; swap them")
    return start, end


def _read_time(text: str) -> "datetime":
    from contextlib import suppress
    from datetime import UTC, datetime

    from berth.model.quantity import parse_duration
    from berth.translate.objects.core import seconds

    with suppress(BadInput):
        return datetime.fromtimestamp(time.time() - parse_duration(text), UTC)
    with suppress(ValueError, OverflowError):
        if text:
            return datetime.fromtimestamp(seconds(text.upper()), UTC)
    raise BadInput(
        f"{quoted(text)} is not a time; write it like 2027-01-05, 2027-01-05T08:00:00Z, or 7d for a week ago"
    )
