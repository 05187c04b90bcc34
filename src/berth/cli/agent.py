"""`berth agent`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from berth.cli.files import display_name, read_text
from berth.cli.serving import HttpOption, LogFormat, LogFormatOption, start_serving
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.cli.topo import MAX_TABLE_BYTES
from berth.model.errors import BadInput, located, quoted
from berth.model.shares import OverShare


def agent(
    node: Annotated[
        str, typer.Option(metavar="NAME", help="This node. By default $NODE_NAME, or else the host's name.")
    ] = "",
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    topology: Annotated[
        str | None, typer.Option(metavar="FILE", help="Take the links from saved output of `nvidia-smi topo -m`.")
    ] = None,
    memory_threshold: Annotated[
        str, typer.Option(metavar="AMOUNT", help="Evict when less memory is available: 5%, 2Gi or off.")
    ] = "5%",
    over_share: Annotated[
        OverShare, typer.Option(help="What to do about a pod that stays over its share of a GPU's memory.")
    ] = OverShare.EVICT,
    ignore_xids: Annotated[str, typer.Option(metavar="N,N", help="Xids that leave a card in service.")] = "",
    fatal_xids: Annotated[str, typer.Option(metavar="N,N", help="Xids that take a card out of service.")] = "",
    no_devices: Annotated[bool, typer.Option("--no-devices", help="Offer no GPUs; only guard memory.")] = False,
    kubelet_dir: Annotated[Path, typer.Option(metavar="DIR", help="The kubelet's.")] = Path("/var/lib/kubelet"),
    cdi_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where to write CDI files.")] = Path("/run/cdi"),
    toolkit_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where to look for NVIDIA's CDI spec, besides --cdi-dir.")
    ] = Path("/etc/cdi"),
    containerd_config: Annotated[Path, typer.Option(metavar="FILE", help="Read for its socket and for CDI.")] = Path(
        "/etc/containerd/config.toml"
    ),
    cgroup_root: Annotated[Path, typer.Option(metavar="DIR", help="The host's cgroups.")] = Path("/sys/fs/cgroup"),
    host_root: Annotated[
        Path, typer.Option(metavar="DIR", help="The host's /, in which to find the driver and nvidia-ctk.")
    ] = Path("/"),
    dcgm_mapping_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Name each card's pods there, for NVIDIA's DCGM exporter.")
    ] = None,
    http: HttpOption = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Publish this node's GPUs, hand them to pods, keep pods to their shares, and guard host memory."""
    if not all(map(find_spec, ("grpc", "pynvml", "google", "google.protobuf"))):
        raise BadInput("the agent needs more packages; install them with: pip install 'berth-scheduler[agent]'")

    import asyncio
    import socket

    from berth.agent.driver.client import DriverReplaced
    from berth.agent.loop import GpuSettings, serve
    from berth.agent.paths import Paths
    from berth.agent.pressure import parse_threshold
    from berth.formats.nvidia_smi import read_links
    from berth.nvml.xid_catalog import XidRules

    links = None
    if topology is not None:
        text = read_text(topology, MAX_TABLE_BYTES)
        with located(display_name(topology)):
            links = read_links(text)
    with located("--memory-threshold"):
        threshold = None if memory_threshold == "off" else parse_threshold(memory_threshold)
    xids = XidRules(_xids("--ignore-xids", ignore_xids), _xids("--fatal-xids", fatal_xids))
    if both := xids.ignored & xids.fatal:
        raise BadInput(f"Xid {min(both)} is in both --ignore-xids and --fatal-xids; keep it in one")
    paths = Paths(kubelet_dir, cdi_dir, toolkit_dir, containerd_config, host_root, dcgm_mapping_dir)
    settings = None if no_devices else GpuSettings(paths, links, xids, over_share)
    if settings and not os.path.isdir(paths.socket.parent):
        raise BadInput(f"there is no directory {paths.socket.parent}; run as root on a node, and check --kubelet-dir")
    node = node or os.environ.get("NODE_NAME") or socket.gethostname().lower()
    address = start_serving(http, log_format)
    try:
        asyncio.run(serve(kubeconfig, context, node, settings, threshold, cgroup_root, address))
    except* DriverReplaced:
        os.execv(sys.executable, [sys.executable, "-m", "berth", *sys.argv[1:]])


def _xids(flag: str, text: str) -> frozenset[int]:
    words = text.replace(",", " ").split()
    if not all(word.isascii() and word.isdecimal() and len(word) < 10 for word in words):
        raise BadInput(f"{flag}: {quoted(text)} is not a list of Xids; write it like 94,109")
    return frozenset(map(int, words))
