"""`berth dashboard`."""

import sys
from typing import Annotated

import typer

from berth.cli.cluster import WhoseJobsOption, in_namespace
from berth.cli.settings import ContextOption, KubeconfigOption


def dashboard(
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, show_default=False, help="By default, any that is free.")
    ] = 0,
    no_open: Annotated[bool, typer.Option("--no-open", help="Only print its address.")] = False,
    namespace: WhoseJobsOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Show the cluster, its teams, jobs and usage in a browser.

    It listens on loopback, reads with your own rights, and changes nothing.
    """
    import threading
    import webbrowser

    from berth.dashboard.server import Options, serve

    def announce(address: str, for_one_use: str) -> None:
        print(address, flush=True)
        print("Press Ctrl-C to stop.", file=sys.stderr)
        if not no_open:  # A browser that runs in the terminal does not return until it is closed.
            threading.Thread(target=webbrowser.open, args=[for_one_use], daemon=True).start()

    given = {"--kubeconfig": kubeconfig and kubeconfig.absolute(), "--context": context}
    flags = [f"{flag}={value}" for flag, value in given.items() if value]
    in_namespace(
        kubeconfig, context, namespace, lambda api, own: serve(api, Options(port, own, not namespace, flags), announce)
    )
