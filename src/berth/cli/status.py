"""`berth status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import WhoseJobsOption, in_namespace
from berth.cli.hints import Hints
from berth.cli.output import Output, OutputOption, console, print_json, show
from berth.cli.settings import ContextOption, KubeconfigOption

if TYPE_CHECKING:
    from berth.kube.api import Api

_WATCH_SECONDS = 2


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again whenever it changes.")] = False,
    output: OutputOption = Output.TEXT,
    namespace: WhoseJobsOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Show what is free, how each virtual cluster stands, and the queue.

    Exits with 1 if Berth is not running.
    """
    import asyncio
    import sys
    import time

    import msgspec

    from berth.client.overview import read_overview
    from berth.kube.api import if_allowed
    from berth.views.status import draw_status

    screen = console()

    async def report(api: "Api", own: str) -> bool:
        shown = None
        everything = None if namespace else await if_allowed(read_overview(api, "", with_leader=False))
        while True:
            overview = await read_overview(api, "" if everything else own)
            leader, summary = overview.leader, overview.summary
            if (leader, summary) != shown:
                shown = leader, summary
                if summary is None:
                    state = "has only just started" if leader else "is not running in this cluster; see `berth install`"
                    print(Hints(kubeconfig, context).complete(f"berth: Berth {state}"), file=sys.stderr)
                elif output is Output.JSON:
                    print_json({"leader": leader, **msgspec.to_builtins(summary)})
                else:
                    if watch:
                        screen.clear()
                    show(draw_status(summary, leader, time.time()))
            if not watch:
                return bool(leader and summary)
            await asyncio.sleep(_WATCH_SECONDS)

    raise typer.Exit(0 if in_namespace(kubeconfig, context, namespace, report) else 1)
