"""`berth scheduler`."""

import gc
import os
from typing import Annotated

import typer

from berth.cli.cluster import check_namespace
from berth.cli.serving import HttpOption, LogFormat, LogFormatOption, start_serving
from berth.cli.settings import (
    DEFAULT_HOLD_AFTER,
    AgentNodesOption,
    ContextOption,
    HoldAfterOption,
    KubeconfigOption,
    LevelsOption,
    NodeSelectorOption,
    NoEvictOption,
    SchedulerNamesOption,
    read_settings,
)
from berth.model.errors import located


def scheduler(
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    levels: LevelsOption = None,
    node_selector: NodeSelectorOption = "",
    agent_nodes: AgentNodesOption = "",
    no_evict: NoEvictOption = False,
    scheduler_names: SchedulerNamesOption = None,
    gke_gate: Annotated[
        bool, typer.Option("--gke-gate", help="Also place the pods that are gated with gke.io/topology-aware-auto-*.")
    ] = False,
    pin_timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long kube-scheduler has to bind a pod whose gate was lifted.")
    ] = "120s",
    hold_after: HoldAfterOption = DEFAULT_HOLD_AFTER,
    repair_within: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a gang that has lost a member waits to be made whole.")
    ] = "10m",
    reclaim_notice: Annotated[
        str,
        typer.Option(metavar="DURATION", help="How long a borrower has to leave, whatever its grace period or budget."),
    ] = "120s",
    volume_timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long a gang keeps its room while its volumes are provisioned.")
    ] = "120s",
    namespace: Annotated[
        str, typer.Option(metavar="NAME", help="Where to keep the summary, which names every waiting job.")
    ] = "kube-system",
    http: HttpOption = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Schedule the pods that have `schedulerName: berth`, until stopped."""
    # Berth multiplies no large matrices, and numpy's library would start a spinning thread for each core of the node.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # What is imported lasts for ever, so it is not worth collecting, now or later.
    import asyncio
    from dataclasses import replace

    from berth.model.quantity import parse_duration
    from berth.scheduler.leadership import Replica

    gc.freeze()
    gc.enable()

    settings = read_settings(
        levels, node_selector, scheduler_names, evicts=not no_evict, hold_after=hold_after, agent_nodes=agent_nodes
    )
    with located("--repair-within"):
        settings = replace(settings, repair_within=parse_duration(repair_within))
    with located("--pin-timeout"):
        settings = replace(settings, gke_gate=gke_gate, pin_timeout=parse_duration(pin_timeout))
    with located("--reclaim-notice"):
        notice = parse_duration(reclaim_notice)
    with located("--volume-timeout"):
        patience = parse_duration(volume_timeout)
    replica = Replica(kubeconfig, context, settings, notice, patience, check_namespace(namespace))
    asyncio.run(replica.serve(start_serving(http, log_format)))
