"""`berth plan`."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import NamespaceOption, check_namespace, in_namespace
from berth.cli.output import Output, OutputOption, console, note, print_json
from berth.cli.settings import (
    ContextOption,
    KubeconfigOption,
    LevelsOption,
    NodeSelectorOption,
    NoEvictOption,
    SchedulerNamesOption,
    read_settings,
)
from berth.model.errors import BadInput, located, quoted

if TYPE_CHECKING:
    from berth.formats.window import Text
    from berth.plan.loader import Loaded
    from berth.translate.objects.settings import Settings

_YEAR_9000 = 221_845_392_000
"""Python's dates end with the year 9999, and a plan works out times after its own."""


def plan(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="YAML or JSON; - is standard input. --live needs none."),
    ] = None,
    output: OutputOption = Output.TEXT,
    levels: LevelsOption = None,
    node_selector: NodeSelectorOption = "",
    without_node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Preview a drain of this node. Can be repeated.")
    ] = None,
    now: Annotated[
        str | None, typer.Option(metavar="TIME", help="Plan as of this time, in RFC 3339. By default, the present.")
    ] = None,
    no_evict: NoEvictOption = False,
    scheduler_names: SchedulerNamesOption = None,
    live: Annotated[bool, typer.Option("--live", help="Plan on the cluster as it is now. It is only read.")] = False,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Show where pods and workloads would go: on the nodes in the files, or with --live on a cluster's.

    Exits with 0 if everything is placed, 1 if something waits or is not planned, and 2 on bad input or a cluster that
    cannot be read. With no pod to place, it exits with 1 if a guarantee cannot be kept.
    """
    from berth.cli.files import display_name, stream_text
    from berth.plan.drain import drain
    from berth.plan.loader import load
    from berth.plan.planner import make_plan

    settings = read_settings(levels, node_selector, scheduler_names, offline=not live, evicts=not no_evict)
    if not live and (kubeconfig or context):
        raise BadInput("--kubeconfig and --context name a cluster; add --live to plan on it")
    if not files and not live:
        raise BadInput("there is nothing to plan; name a FILE, or add --live")
    moment = time.time() if now is None else _read_time(now)
    texts = [(display_name(name), stream_text(name)) for name in files or ()]
    if live:
        loaded = _load_live(texts, settings, kubeconfig, context, namespace, moment)
    else:
        loaded = load(texts, settings, check_namespace(namespace or "default"), moment)
    # With --now, a date is in the past only because the plan looks beyond it.
    if now is None and (over := next((each for each in loaded.past_dates if each.is_over), None)):
        raise BadInput(over.message)
    loaded.notes += (each.message for each in loaded.past_dates if now is None or each.is_over)
    if without_node:
        with located("--without-node"):
            drain(loaded, without_node)
    result = make_plan(loaded)
    for text in dict.fromkeys(loaded.notes):
        note(text)
    for workload in loaded.unplanned:
        print(f"berth: not planned: {workload}", file=sys.stderr)
    if output is Output.JSON:
        print_json(result)
    else:
        from berth.views.plan import draw_plan

        screen = console()
        for line in draw_plan(result, loaded.cluster, len(loaded.unplanned)):
            screen.print(line, soft_wrap=True)
    raise typer.Exit(0 if result.succeeds and not loaded.unplanned else 1)


def _read_time(text: str) -> float:
    from berth.translate.objects.core import seconds

    with located("--now"):
        if not 0 < (moment := seconds(text.upper())) < _YEAR_9000:
            raise BadInput(f"{quoted(text)} is not a time between 1970 and 9000; write it like 2026-01-31T08:00:00Z")
    return moment


def _load_live(
    texts: Sequence[tuple[str, "Text"]],
    given: "Settings",
    kubeconfig: Path | None,
    context: str | None,
    namespace: str | None,
    now: float,
) -> "Loaded":
    from berth.client.live_plan import load_live

    try:
        return in_namespace(
            kubeconfig, context, namespace, lambda api, default: load_live(api, texts, given, default, now)
        )
    except typer.Exit:
        raise typer.Exit(2) from None  # To a script, 1 would say that the job waits.
