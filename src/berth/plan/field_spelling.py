"""Misspelt fields in a pod spec. The API server would refuse them; `berth plan` would silently skip them."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from berth.model.errors import BadInput, located, quoted, suggestion
from berth.translate.objects.core import REQUIRED, Affinity, PodSpec
from berth.translate.objects.decode import from_document

_RESOURCES = ("requests", "limits", "claims")


def check_spelling(spec: Any) -> None:
    """`spec` has been read as a PodSpec already, so its parts have the right types or are empty."""
    _check_near_misses(spec, PodSpec.__struct_encode_fields__, "spec")
    affinity = spec.get("affinity") or {}
    _check_near_misses(affinity, Affinity.__struct_encode_fields__, "spec.affinity")
    for name in Affinity.__struct_encode_fields__:
        known = REQUIRED, "preferredDuringSchedulingIgnoredDuringExecution"
        _check_near_misses(affinity.get(name) or {}, known, f"spec.affinity.{name}")
    for kind in ("containers", "initContainers"):
        for position, container in enumerate(filter(None, spec.get(kind) or ())):
            _check_near_misses(container, ("resources", "ports"), f"spec.{kind}[{position}]")
            check_resources(container.get("resources") or {}, f"spec.{kind}[{position}].resources")


def check_resources(resources: dict[str, Any], where: str) -> None:
    for key in resources:
        if key not in _RESOURCES:
            raise BadInput(f"{where}: {quoted(key)} is not a field here; {suggestion(key, _RESOURCES)}")


def check_pod_specs(part: Any, where: str) -> None:
    """Check the pod templates of a workload, wherever its kind keeps them."""
    if isinstance(part, list):
        for position, item in enumerate(part):
            check_pod_specs(item, f"{where}[{position}]")
    elif isinstance(part, dict) and isinstance(spec := part.get("spec"), dict) and spec.get("containers"):
        with located(where):
            from_document(spec, PodSpec)
            check_spelling(spec)
    elif isinstance(part, dict):
        for key, value in part.items():
            check_pod_specs(value, f"{where}.{key}")


def _check_near_misses(part: dict[str, Any], known: tuple[str, ...], where: str) -> None:
    # Berth reads only some fields, so an unknown one is a mistake only if it is very like one of those.
    for key in part:
        if key not in known and (meant := _near_miss(key[:80], known)):
            raise BadInput(f"{where}: {quoted(key)} is not a field; did you mean {meant!r}?")


@lru_cache(maxsize=1024)
def _near_miss(key: str, known: tuple[str, ...]) -> str | None:
    by_lower = {name.lower(): name for name in known}
    return next((by_lower[name] for name in get_close_matches(key.lower(), by_lower, n=1, cutoff=0.88)), None)
