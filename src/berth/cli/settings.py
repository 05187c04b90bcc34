"""The options that say how a cluster is reached and read, shared by the commands."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.model.config import HOLD_AFTER
from berth.model.errors import BadInput, located, quoted

if TYPE_CHECKING:
    from berth.translate.objects.settings import Settings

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
AgentNodesOption = Annotated[
    str,
    typer.Option(
        metavar="SELECTOR", show_default=False, help="The nodes that run the agent, or will once they are added."
    ),
]
KubeconfigOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="By default kubectl's, or the pod's service account.")
]
ContextOption = Annotated[str | None, typer.Option(metavar="NAME", help="The kubeconfig's context.")]
SchedulerNamesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--scheduler-name", metavar="NAME", help="Answer to this schedulerName as well as berth. Can be repeated."
    ),
]
NoEvictOption = Annotated[bool, typer.Option("--no-evict", help="Evict, delete and suspend nothing, for any cause.")]
HoldAfterOption = Annotated[
    str, typer.Option(metavar="DURATION", help="How long a gang waits before room is held for it.")
]
DEFAULT_HOLD_AFTER = f"{HOLD_AFTER / 60:g}m"


def read_settings(
    levels: str | None,
    node_selector: str = "",
    scheduler_names: list[str] | None = None,
    *,
    offline: bool = False,
    evicts: bool = True,
    hold_after: str = DEFAULT_HOLD_AFTER,
    agent_nodes: str = "",
) -> "Settings":
    from berth.model.quantity import parse_duration
    from berth.translate.nodes.topology_levels import parse_levels
    from berth.translate.objects.names import SCHEDULER
    from berth.translate.objects.selectors import parse_selector
    from berth.translate.objects.settings import Settings

    with located("--levels"):
        configured = None if levels is None else parse_levels(levels)
    with located("--node-selector"):
        selector = parse_selector(node_selector)
    with located("--agent-nodes"):
        agents = parse_selector(agent_nodes)
    with located("--hold-after"):
        seconds = parse_duration(hold_after)
    for name in scheduler_names or ():
        if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
            raise BadInput(f"--scheduler-name: {quoted(name)} is not a scheduler's name; give the flag once for each")
    ours = frozenset({SCHEDULER, *(scheduler_names or ())})
    return Settings(configured, selector, offline, evicts, seconds, scheduler_names=ours, agent_nodes=agents)
