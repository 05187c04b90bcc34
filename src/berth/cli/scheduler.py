"""`berth scheduler`."""

from pathlib import Path
from typing import Annotated

import typer

from berth.cli.settings import LevelsOption, NodeSelectorOption, read_settings


def scheduler(
    kubeconfig: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default kubectl's, or the pod's service account.")
    ] = None,
    context: Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")] = None,
    levels: LevelsOption = None,
    node_selector: NodeSelectorOption = "",
) -> None:
    """Schedule the pods that have `schedulerName: berth`, until stopped."""
    import asyncio
    import logging

    from berth.scheduler.loop import serve

    settings = read_settings(levels, node_selector, offline=False)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(serve(kubeconfig, context, settings))
