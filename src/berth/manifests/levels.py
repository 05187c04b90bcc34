"""Which node labels describe the network."""

import re
from collections.abc import Iterable, Mapping

from berth.model.errors import BadInput, quoted, suggestion
from berth.model.topology import NODE, Level

_GKE = "cloud.google.com/gce-topology-"
_OLD_GKE = "topology.gke.io/"
_EKS_LAYER = "topology.k8s.aws/network-node-layer-"
_TOPOGRAPH_TIER = "fabric.topograph.run/tier-"
_OLD_TOPOGRAPH = "network.topology.nvidia.com/"
_OCI = "oci.oraclecloud.com/host."

_MOST_LAYERS = 9
_LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


def _by_key(keys: Iterable[str]) -> list[Level]:
    return [Level(key, (key,)) for key in keys]


def _known_levels(eks_depth: int) -> tuple[Level, ...]:
    """Widest first. EKS numbers its layers from the top, so which one is the sub-block depends on their number."""
    layers = [f"{_EKS_LAYER}{layer}" for layer in range(1, _MOST_LAYERS + 1)]
    return (
        *_by_key(["topology.kubernetes.io/region"]),
        Level("zone", ("topology.kubernetes.io/zone", "topology.k8s.aws/zone-id")),
        *_by_key(f"{_TOPOGRAPH_TIER}{tier}" for tier in range(_MOST_LAYERS, 1, -1)),
        *_by_key([f"{_OLD_TOPOGRAPH}core", *layers[: eks_depth - 2]]),
        Level(
            "block",
            (
                f"{_GKE}block",
                f"{_OLD_GKE}cluster",
                layers[eks_depth - 2],
                f"{_TOPOGRAPH_TIER}1",
                f"{_OLD_TOPOGRAPH}spine",
                f"{_OCI}network_block_id",
            ),
        ),
        Level(
            "subblock",
            (
                f"{_GKE}subblock",
                f"{_OLD_GKE}rack",
                layers[eks_depth - 1],
                f"{_TOPOGRAPH_TIER}0",
                f"{_OLD_TOPOGRAPH}leaf",
                f"{_OCI}rack_id",
            ),
        ),
        *_by_key(layers[eks_depth:]),
        Level(
            "nvlink-domain",
            (
                "nvidia.com/gpu.clique",
                "topology.k8s.aws/ultraserver-id",
                "accelerator.topograph.run/domain",
                f"{_OLD_TOPOGRAPH}accelerator",
            ),
        ),
        *_by_key(["accelerator.topograph.run/sub-domain"]),
        Level(f"{_GKE}host", (f"{_GKE}host", f"{_OLD_GKE}host")),
    )


_USUAL = _known_levels(3)
_NAMES = (NODE.name, "nvlink-domain", "subblock", "block", "zone")
_WORDS = frozenset(word for level in (NODE, *_USUAL) for word in (level.name, *level.keys))


def detect_levels(nodes: Iterable[Mapping[str, str]]) -> tuple[Level, ...]:
    """The levels that some node has a label for, each with the keys that are in use first."""
    keys: set[str] = set()
    depths = []
    for labels in nodes:
        keys.update(labels)
        if f"{_EKS_LAYER}3" in labels:
            depths.append(max(n for n in range(3, _MOST_LAYERS + 1) if f"{_EKS_LAYER}{n}" in labels))
    return tuple(
        Level(level.name, tuple(sorted(level.keys, key=lambda key: key not in keys)))
        for level in _known_levels(min(depths, default=3))
        if keys.intersection(level.keys)
    )


def parse_levels(text: str) -> tuple[Level, ...]:
    """Configured levels, widest first: `block=example.com/pod,example.com/rack`."""
    levels: list[Level] = []
    for entry in text.split(","):
        name, _, key = entry.strip().rpartition("=")
        if not _LABEL_KEY.fullmatch(key):
            raise BadInput(f"{quoted(key)} is not a label key; list keys, widest first, with commas between")
        if NODE.answers_to(key):
            continue  # The node is always the last level, and lists written for Kueue end with it.
        name = name or next((level.name for level in _USUAL if key in level.keys), key)
        if any(level.answers_to(name) or level.answers_to(key) for level in (NODE, *levels)):
            raise BadInput(f"{quoted(entry)} repeats a level; name each one once")
        levels.append(Level(name, (key,)))
    return tuple(levels)


def check_level(word: str, configured: tuple[Level, ...] | None) -> str:
    """The level's name. One that this cluster lacks is fine, since nodes may be added; an unknown one is not."""
    if not word.startswith(_EKS_LAYER) or configured:  # What an EKS layer is called depends on the cluster.
        for level in (NODE, *(configured or ()), *_USUAL):
            if level.answers_to(word):
                return level.name
    if word in _WORDS:
        return word
    own = [name for level in configured or () for name in (level.name, *level.keys)]
    fix = suggestion(word, [*own, *sorted(_WORDS)])
    if not fix.endswith("?"):
        fix = f"use one of {', '.join(dict.fromkeys([*_NAMES, *own]))}, or name the label in --levels"
    raise BadInput(f"{quoted(word)} is not a topology level; {fix}")
