"""Which node labels describe the network."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import islice

from berth.model.errors import BadInput, quoted, suggestion
from berth.model.topology import NODE, NVLINK_DOMAIN, Level, path_of
from berth.translate.nodes.tpu_shapes import SLICE, SLICE_LEVEL

_GKE = "cloud.google.com/gce-topology-"
_OLD_GKE = "topology.gke.io/"
_EKS_LAYER = "topology.k8s.aws/network-node-layer-"
_TOPOGRAPH_TIER = "fabric.topograph.run/tier-"
_OLD_TOPOGRAPH = "network.topology.nvidia.com/"
_OCI = "oci.oraclecloud.com/host."

AGENT_CLIQUE = "clique found by the agent"
"""A key that no real label can have. Its values are those that `nvidia.com/gpu.clique` would have."""

_NVLINK_PART = "accelerator.topograph.run/sub-domain"
_IMPLIED = "implied by neighbours: "
"""Starts a key that no real label or selector can have."""

_SLICES = Level(SLICE_LEVEL, (SLICE,))

_MOST_LAYERS = 9
_MOST_ADDED = 8
_LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?")


def _by_key(keys: Iterable[str]) -> list[Level]:
    return [Level(key, (key,)) for key in keys]


def _known_levels(eks_depth: int) -> tuple[Level, ...]:
    """Widest first. EKS numbers its layers from the top, so which one is the sub-block depends on their number."""
    layers = [f"{_EKS_LAYER}{layer}" for layer in range(1, _MOST_LAYERS + 1)]
    return (
        *_by_key(["topology.kubernetes.io/region"]),
        Level("zone", ("topology.kubernetes.io/zone", "topology.k8s.aws/zone-id")),
        _SLICES,  # A large slice spans sub-blocks.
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
            NVLINK_DOMAIN,
            (
                "nvidia.com/gpu.clique",
                "topology.k8s.aws/ultraserver-id",
                "accelerator.topograph.run/domain",
                f"{_OLD_TOPOGRAPH}accelerator",
                AGENT_CLIQUE,
            ),
        ),
        *_by_key([_NVLINK_PART]),
        Level(f"{_GKE}host", (f"{_GKE}host", f"{_OLD_GKE}host")),
    )


_USUAL = _known_levels(3)
_NAMES = (NODE.name, NVLINK_DOMAIN, "subblock", "block", "zone")
_WORDS = frozenset(word for level in (NODE, *_USUAL) for word in (level.name, *level.keys))


def detect_levels(nodes: Collection[Mapping[str, str]]) -> tuple[Level, ...]:
    """The levels that some node has a label for, each with the keys that are in use first."""
    keys: set[str] = set()
    depths = []
    for labels in nodes:
        keys.update(labels)
        if f"{_EKS_LAYER}3" in labels:
            depths.append(max(n for n in range(3, _MOST_LAYERS + 1) if f"{_EKS_LAYER}{n}" in labels))
    levels = tuple(
        Level(level.name, tuple(sorted(level.keys, key=lambda key: key not in keys)))
        for level in _known_levels(min(depths, default=3))
        if keys.intersection(level.keys)
    )
    return _nest_nvlink(levels, nodes)


def _nest_nvlink(levels: tuple[Level, ...], nodes: Collection[Mapping[str, str]]) -> tuple[Level, ...]:
    """NVLink is cabled apart from the network, so its level goes above those whose domains it is seen to join."""
    usual = next((depth for depth, level in enumerate(levels) if level.name == NVLINK_DOMAIN), 0)
    if not usual:
        return levels
    paths = {path for labels in nodes if (path := path_of(levels[: usual + 1], labels))[usual]}
    seen = usual
    for depth in reversed(range(usual)):
        pairs = {(path[: depth + 1], path[usual]) for path in paths if path[depth]}
        if _as_mapping(pairs) is None:
            break  # A domain here holds several NVLink domains, and would be cut up by them.
        if _as_mapping((nvlink, domain[-1]) for domain, nvlink in pairs) is None:
            seen = depth
    return (*levels[:seen], levels[usual], *levels[seen:usual], *levels[usual + 1 :])


def imply_domains(
    levels: tuple[Level, ...], nodes: Mapping[str, Mapping[str, str]]
) -> tuple[tuple[Level, ...], dict[str, dict[str, str]]]:
    """Labels that put a node in the wider domains of its neighbours, by node, and levels that read them too.

    A rack implies its block only if no rack name occurs in two blocks. NVLink domains and TPU slices imply nothing.
    """
    network = [level for level in levels if level.name not in (NVLINK_DOMAIN, _NVLINK_PART, SLICE_LEVEL)]
    names = [{node: name for node, labels in nodes.items() if (name := level.domain(labels))} for level in network]
    implied: dict[str, dict[str, str]] = {}
    for depth, (level, wider) in enumerate(zip(network, names, strict=True)):
        for narrower in names[depth + 1 :]:
            lacking = narrower.keys() - wider.keys()
            if lacking and (above := _as_mapping((narrower[node], wider[node]) for node in narrower.keys() - lacking)):
                for node in lacking:
                    if narrower[node] in above:
                        implied.setdefault(node, {}).setdefault(_IMPLIED + level.name, above[narrower[node]])
    used = {key for labels in implied.values() for key in labels}
    return tuple(Level(name, (*keys, *used & {_IMPLIED + name})) for name, keys in levels), implied


def _as_mapping(pairs: Iterable[tuple[Hashable, str]]) -> dict[Hashable, str] | None:
    """The pairs as a mapping, unless a key comes with two values."""
    distinct = set(pairs)
    mapping = dict(distinct)
    return mapping if len(mapping) == len(distinct) else None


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
    return tuple(levels) if any(level.name == SLICE_LEVEL for level in levels) else (_SLICES, *levels)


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


def check_any_level(word: str, configured: tuple[Level, ...] | None) -> str:
    """Other schedulers let a cluster name its own labels, so in their annotations any label key is a level."""
    if not _LABEL_KEY.fullmatch(word):
        raise BadInput(f"{quoted(word)} is not a node label's key")
    with suppress(BadInput):
        return check_level(word, configured)
    return word


def level_of_tier(tier: int, configured: tuple[Level, ...] | None) -> str | None:
    """Volcano numbers the network's levels from 1, upwards. Past the top there is no rule."""
    network = [level.name for level in reversed(configured or ()) if level.name != SLICE_LEVEL]
    tiers = [NODE.name, *(network if configured else ("subblock", "block", "zone"))]
    return tiers[tier] if tier < len(tiers) else None


def with_levels(
    levels: tuple[Level, ...], keys: Iterable[str], nodes: Collection[Mapping[str, str]]
) -> tuple[Level, ...]:
    """Add these node labels as levels, each as high as it can go without splitting a domain of another level."""
    unknown = (key for key in keys if not any(level.answers_to(key) for level in levels))
    for key in islice((key for key in unknown if any(key in labels for labels in nodes)), _MOST_ADDED):
        places = {(path_of(levels, labels), labels.get(key, "")) for labels in nodes}
        depth = len(levels)
        while depth and _as_mapping((path[:depth], name) for path, name in places if path[depth - 1]) is not None:
            depth -= 1
        levels = (*levels[:depth], Level(key, (key,)), *levels[depth:])
    return levels


def is_usual(word: str) -> bool:
    return word in _WORDS
