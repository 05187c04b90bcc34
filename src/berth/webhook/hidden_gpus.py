"""Makes a container see the cards that it was given: no more, as CUDA images ask of NVIDIA's runtime, and no fewer."""

from collections.abc import Iterator
from typing import Any

from berth.translate.nodes.vendors import vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import Container, Pod
from berth.translate.workloads.compat.hived import ISOLATION_FIELDS
from berth.webhook.patch import Operation

_HIDDEN = {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}


def hide_gpus(document: dict[str, Any], admitted: Pod) -> Iterator[Operation]:
    """It patches the pod as it was sent, since a parsed one has lost most of its variables."""
    spec = admitted.spec
    for field, containers in (("initContainers", spec.init_containers), ("containers", spec.containers)):
        for position, container in enumerate(containers):
            env, asked = document["spec"][field][position].get("env") or [], _asked_for(container)
            if not (container.resources.claims or any(vendor_of(name) or "gpu" in name for name in asked)):
                value = [*(each for each in env if each.get("name") != _HIDDEN["name"]), _HIDDEN]
            elif names.TPU not in asked:  # A TPU container's variables have a patch of their own.
                value = [each for each in env if not _chooses_cards(each)]
            else:
                continue
            if value != env:
                yield {"op": "add", "path": f"/spec/{field}/{position}/env", "value": value}


def _asked_for(container: Container) -> list[str]:
    resources = container.resources
    return [name for name, amount in (resources.requests | resources.limits).items() if amount != "0"]


def _chooses_cards(variable: dict[str, Any]) -> bool:
    """A container's own variable overrides the one by which a device plugin hands over its cards.

    One that is filled from HiveD's annotation would be empty, which to CUDA and ROCm also means no card.
    """
    name = variable.get("name", "")
    source = ((variable.get("valueFrom") or {}).get("fieldRef") or {}).get("fieldPath")
    hides = variable.get("value") in ("void", "none")
    return (name == _HIDDEN["name"] and not hides) or (name.endswith("_VISIBLE_DEVICES") and source in ISOLATION_FIELDS)
