"""Manifests as they were written, before they are decoded. Any field may be missing or of the wrong type."""

from typing import Any, TypeAlias

Manifest: TypeAlias = dict[str, Any]

Catalogue: TypeAlias = dict[tuple[str, str, str], Manifest]
"""By kind, namespace and name. A cluster-scoped object has an empty namespace."""

_USUAL_GROUPS = {"CronJob": "batch"}


class NotPlanned(Exception):
    """Says why a valid workload is left out of the plan, and what to do about it."""


def kind_of(manifest: Manifest) -> tuple[str, str]:
    """Its API group and kind."""
    version, kind = str(manifest.get("apiVersion") or ""), manifest["kind"]
    return version.rpartition("/")[0] if version else _USUAL_GROUPS.get(kind, ""), kind


def metadata_of(manifest: Manifest) -> Manifest:
    meta = manifest.get("metadata")
    return meta if isinstance(meta, dict) else {}


def describes_pods(part: object) -> bool:
    """Whether it has a pod template anywhere, or the image or resources that some kinds have in place of one."""
    if isinstance(part, list):
        return any(map(describes_pods, part))
    if not isinstance(part, dict):
        return False
    resources = part.get("resources")
    return bool(
        part.get("containers")
        or isinstance(part.get("image"), str)
        or (isinstance(resources, dict) and resources.get("limits"))
        or any(map(describes_pods, part.values()))
    )


def merged(base: Any, patch: Any) -> Any:
    """As a strategic merge patch has it for a workload: mappings merge, and so do lists whose items have names."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {key: merged(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list) and isinstance(patch, list) and patch and all(map(_is_named, patch)):
        changes = {each["name"]: each for each in patch}
        kept = [merged(each, changes.pop(each["name"], {})) if _is_named(each) else each for each in base]
        return [*kept, *changes.values()]
    return patch


def _is_named(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str)
