"""`berth agent`."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from berth.cli.files import display_name, read_text
from berth.cli.serving import HttpOption, LogFormat, LogFormatOption, start_serving
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.cli.topo import MAX_TABLE_BYTES
from berth.model.errors import BadInput, located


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
    no_devices: Annotated[bool, typer.Option("--no-devices", help="Offer no GPUs; only guard memory.")] = False,
    kubelet_dir: Annotated[Path, typer.Option(metavar="DIR", help="The kubelet's.")] = Path("/var/lib/kubelet"),
    cdi_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where to write CDI files.")] = Path("/run/cdi"),
    toolkit_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where to look for NVIDIA's CDI spec, besides --cdi-dir.")
    ] = Path("/etc/cdi"),
    containerd_config: Annotated[Path, typer.Option(metavar="FILE", help="Read to see whether CDI is on.")] = Path(
        "/etc/containerd/config.toml"
    ),
    cgroup_root: Annotated[Path, typer.Option(metavar="DIR", help="The host's cgroups.")] = Path("/sys/fs/cgroup"),
    http: HttpOption = None,
    log_format: LogFormatOption = LogFormat.TEXT,
) -> None:
    """Publish this node's GPUs, hand each pod the ones chosen for it, and guard host memory, until stopped."""
    if not all(map(find_spec, ("grpc", "pynvml", "google", "google.protobuf"))):
        raise BadInput("the agent needs more packages; install them with: pip install 'berth-scheduler[agent]'")

    import asyncio
    import socket

    from berth.agent.loop import serve
    from berth.agent.paths import Paths
    from berth.agent.pressure import parse_threshold
    from berth.formats.nvidia_smi import read_links

    links = None
    if topology is not None:
        text = read_text(topology, MAX_TABLE_BYTES)
        with located(display_name(topology)):
            links = read_links(text)
    with located("--memory-threshold"):
        threshold = None if memory_threshold == "off" else parse_threshold(memory_threshold)
    paths = None if no_devices else Paths(kubelet_dir, cdi_dir, toolkit_dir, containerd_config)
    if paths and not os.path.isdir(paths.socket.parent):
        raise BadInput(f"there is no directory {paths.socket.parent}; run as root on a node, and check --kubelet-dir")
    node = node or os.environ.get("NODE_NAME") or socket.gethostname().lower()
    address = start_serving(http, log_format)
    asyncio.run(serve(kubeconfig, context, node, paths, links, threshold, cgroup_root, address))
