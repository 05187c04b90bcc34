"""The annotations in which the scheduler keeps what it has against a node. Each holds the time when that ends."""

from berth.model.errors import BadInput
from berth.translate.objects.core import Node, seconds

QUARANTINED = "scheduler.berth.dev/quarantined-until"
SUSPECT = "scheduler.berth.dev/suspect-until"


def marked_until(node: Node, annotation: str) -> float:
    """0 for no mark. One that is garbled is no cause to leave the node out."""
    try:
        return seconds(node.metadata.annotations.get(annotation))
    except BadInput:
        return 0
