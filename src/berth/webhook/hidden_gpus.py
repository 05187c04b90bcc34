"""Keeps NVIDIA's runtime from giving every card to a container that asked for none, as CUDA images tell it to."""

from collections.abc import Iterator
from typing import Any

from berth.translate.nodes.vendors import vendor_of
from berth.translate.objects.core import Container, Pod
from berth.webhook.patch import Operation

_HIDDEN = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def hide_gpus(document: dict[str, Any], admitted: Pod) -> Iterator[Operation]:
    """It patches the pod as it was sent, since a parsed one has lost most of its variables."""
    spec = admitted.spec
    for field, containers in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for position, container in enumerate(containers):
            env = document["spec"][field][position].get("env") or []
            if not _has_devices(container) and env[-1:] != [_HIDDEN]:
                value = [*(each for each in env if each.get("name") != _HIDDEN["name"]), _HIDDEN]
                yield {"op": "add", "path": f"/spec/{field}/{position}/env", "value": value}


def _has_devices(container: Container) -> bool:
    """A container's own variable would override the one by which a device plugin hands over its card."""
    resources = container.resources
    asked = (name for name, amount in (resources.requests | resources.limits).items() if amount != "0")
    return bool(resources.claims) or any(vendor_of(name) or "gpu" in name for name in asked)
