"""`berth recorder`."""

from typing import Annotated

import typer

from berth.cli.cluster import check_namespace
from berth.cli.serving import HttpOption, LogFormat, LogFormatOption, start_serving
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.model.errors import located


def recorder(
    database: Annotated[
        str, typer.Option(metavar="FILE|URL", envvar="BERTH_DATABASE", help="An SQLite file, or postgresql://...")
    ],
    retention: Annotated[str, typer.Option(metavar="DURATION", help="How long a run is kept after its end.")] = "400d",
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NAME", help="Berth's own, which has the journal.")
    ] = "berth-system",
    listen: Annotated[str, typer.Option(metavar="[HOST]:PORT", help="Answer the webhook here.")] = "127.0.0.1:8445",
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="Where the webhook finds that, if not at --listen.")
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    http: HttpOption = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Keep every run for `berth history` and `berth usage`, until stopped."""
    import asyncio
    import logging

    from berth.model.quantity import parse_duration
    from berth.recorder.database import Database
    from berth.recorder.server import Options, serve
    from berth.serving.telemetry import parse_address

    with located("--database"):
        store = Database(database)
    with located("--retention"):
        seconds = parse_duration(retention)
    with located("--listen"):
        address = parse_address(listen)
    where = url or f"https://{listen}"
    options = Options(check_namespace(namespace), seconds, address, where, start_serving(http, log_format))
    logging.getLogger("alembic").setLevel(logging.WARNING)
    asyncio.run(serve(kubeconfig, context, store, options))
