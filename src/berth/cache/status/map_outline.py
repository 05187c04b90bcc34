"""What a map of the cluster shows, for `berth plan` and `berth status` alike."""

from collections.abc import Iterator
from itertools import chain

from berth.engine.state.topology_tree import Tree
from berth.model.node_info import NodeInfo
from berth.translate.nodes.reader import MODEL_LABELS

MOST_NODES = 64
"""A larger cluster is drawn as its domains."""

_MOST_DOMAINS = 40


def drawn_tier(tree: Tree) -> int:
    """The narrowest topology level above the nodes that has few enough domains for a line each."""
    return next(tier for tier in range(1, tree.top + 1) if len(tree.starts[tier]) <= _MOST_DOMAINS)


def telling_tiers(tree: Tree, lowest: int = 1) -> list[int]:
    """Widest first, without the tiers at which every node is on its own."""
    return [tier for tier in reversed(range(lowest, tree.top)) if len(tree.starts[tier]) < len(tree.starts[0])]


def heading(tree: Tree, tier: int, row: int) -> str:
    return f"{tree.levels[tier].name} {tree.name(tier, row).rpartition('/')[2]}"


def models(node: NodeInfo) -> str:
    named = ", ".join(dict.fromkeys(gpu.model for gpu in node.devices.gpus if gpu.model))
    return named or ", ".join(dict.fromkeys(filter(None, failed_models(node))))


def failed_models(node: NodeInfo) -> Iterator[str]:
    """For each failed device. The agent leaves it out, so its model is its neighbours', or the one in the labels."""
    gpus = node.devices.gpus
    for gpu in (each for each in gpus if not each.healthy):
        alike = (each.model for each in gpus if each.device_class == gpu.device_class)
        labelled = (node.labels.get(key) for key in MODEL_LABELS)
        yield gpu.model or next(filter(None, chain(alike, labelled)), "")
