"""`berth sandbox`: a local cluster to try Berth on."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from berth.sandbox.errors import SandboxError

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Run a real Kubernetes control plane on this machine, with simulated GPU nodes.",
)

Directory = Annotated[
    Path | None,
    typer.Option("--dir", help="Where the sandbox keeps its files. By default, in your state directory."),
]


@app.command()
def up(
    directory: Directory = None,
    busy: Annotated[
        bool, typer.Option("--busy", help="Add generated teams, a past week of history and a steady flow of jobs.")
    ] = False,
) -> None:
    """Start the sandbox, with Berth scheduling in it, and print how to point kubectl at it."""
    from berth.sandbox.binaries import fetch_binaries
    from berth.sandbox.lifecycle import Sandbox

    sandbox = Sandbox(directory)
    with _failure_reported():
        binaries = fetch_binaries()
        started = sandbox.up()
        made_busy = busy and sandbox.make_busy()
    # Only the exports go to standard output, so that a shell can eval it.
    print(f"The sandbox is {'up' if started else 'already up'}, logging to {sandbox.logs}", file=sys.stderr)
    if busy:
        state = "now has" if made_busy else "already has"
        print(f"It {state} generated teams, history and jobs. Try `berth dashboard`.", file=sys.stderr)
    print("To point kubectl at it:", file=sys.stderr)
    print(f"export KUBECONFIG={shlex.quote(str(sandbox.kubeconfig))}")
    print(f'export PATH={shlex.quote(str(binaries))}:"$PATH"')


@app.command()
def down(directory: Directory = None) -> None:
    """Stop the sandbox and delete its cluster."""
    from berth.sandbox.lifecycle import Sandbox

    sandbox = Sandbox(directory)
    with _failure_reported():
        stopped = sandbox.down()
    print("The sandbox is down." if stopped else f"There is no sandbox in {sandbox.directory}", file=sys.stderr)


@contextmanager
def _failure_reported() -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        print(f"berth: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
