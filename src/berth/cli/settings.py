"""The options that say how a cluster is reached and read, shared by the commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.model.errors import located

if TYPE_CHECKING:
    from berth.manifests.settings import Settings

LevelsOption = Annotated[
    str | None,
    typer.Option(
        metavar="KEYS",
        help="Node labels of the network, widest first: block=example.com/pod,example.com/rack. Detected by default.",
    ),
]
NodeSelectorOption = Annotated[
    str,
    typer.Option(metavar="SELECTOR", show_default=False, help="Use only the nodes that match, as in kubectl's -l."),
]
KubeconfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="By default kubectl's, or the pod's service account.")
]
ContextOption = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")]
NoEvictOption = Annotated[
    bool, typer.Option("--no-evict", help="Evict nothing: not for an owner, a priority or max-runtime.")
]


def read_settings(
    levels: str | None, node_selector: str = "", *, offline: bool = False, evicts: bool = True
) -> "Settings":
    from berth.manifests.levels import parse_levels
    from berth.manifests.selectors import parse_selector
    from berth.manifests.settings import Settings

    with located("--levels"):
        configured = None if levels is None else parse_levels(levels)
    with located("--node-selector"):
        return Settings(configured, parse_selector(node_selector), offline, evicts)
