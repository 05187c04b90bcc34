"""Connects a short-lived command to a cluster."""

import re
import sys
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from berth.cli.hints import Hints
from berth.model.errors import BadInput, quoted

if TYPE_CHECKING:
    from berth.kube.api import Api

_T = TypeVar("_T")

NamespaceOption = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="By default the context's.")
]
WhoseJobsOption = Annotated[
    str | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="Whose jobs. By default all, or else the context's."),
]


def on_cluster(
    kubeconfig: Path | None, context: str | None, work: Callable[["Api"], Awaitable[_T]], namespace: str | None = None
) -> _T:
    """A cluster that cannot be reached, or a right that is missing, is one line and exit status 1."""
    import asyncio

    from berth.kube.api import ApiError, connect

    async def run() -> _T:
        async with connect(kubeconfig, context) as api:
            return await work(api)

    hints = Hints(kubeconfig, context, namespace)
    try:
        return asyncio.run(run())
    except BadInput as error:
        raise BadInput(hints.complete(str(error))) from None
    except ApiError as error:
        advice: dict[int, str] = {
            0: "; check the cluster, KUBECONFIG and --context",
            HTTPStatus.UNAUTHORIZED: "; log in to the cluster again",
            HTTPStatus.FORBIDDEN: "; ask an administrator for that right",
        }
        print(f"berth: {hints.complete(error.cause)}{advice.get(error.status, '')}", file=sys.stderr)
        raise typer.Exit(1) from None


def in_namespace(
    kubeconfig: Path | None, context: str | None, namespace: str | None, work: Callable[["Api", str], Awaitable[_T]]
) -> _T:
    from berth.kube.credentials import default_namespace

    def chosen() -> str:
        return check_namespace(default_namespace(kubeconfig, context) if namespace is None else namespace)

    return on_cluster(kubeconfig, context, lambda api: work(api, chosen()), namespace)


def check_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise BadInput(f"{quoted(name)} is not a namespace's name; use lower-case letters, digits and hyphens")
    return name
