"""The generated departments, teams and users, and their calendar."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from berth.sandbox.fleet import Manifest

GENERATED = {"sandbox.berth.dev/generated": "true"}
"""The label on all that `--busy` creates."""

HOUR, DAY = 3600, 86400

VISION, LANGUAGE, SPEECH = "demo-vision", "demo-language", "demo-speech"
RANKING, SERVING, INTERNS = "demo-ranking", "demo-serving", "demo-interns"
_RESEARCH, _PRODUCT = "demo-research", "demo-product"

USERS = {
    team: (f"generated-user-{2 * number + 1}", f"generated-user-{2 * number + 2}")
    for number, team in enumerate((VISION, LANGUAGE, SPEECH, RANKING, SERVING, INTERNS))
}
"""By team. A team's namespace has the team's name."""


def namespaces() -> list[Manifest]:
    return [_object("v1", "Namespace", team) for team in USERS]


def role_bindings() -> Iterator[Manifest]:
    """A team's users may edit its namespace, and have no other right."""
    group = "rbac.authorization.k8s.io"
    for team, users in USERS.items():
        binding = _object(f"{group}/v1", "RoleBinding", "generated-users")
        binding["metadata"]["namespace"] = team
        yield binding | {
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "edit"},
            "subjects": [{"apiGroup": group, "kind": "User", "name": user} for user in users],
        }


def virtual_clusters(now: float) -> list[Manifest]:
    """Parents come first. They promise 96 of the 128 H100s, and one more MI300X node than there is."""
    booked = {"from": _on_day(now, 3, hour=8), "until": _on_day(now, 5, hour=8)}
    return [
        _virtual_cluster(_RESEARCH, borrowing={"weight": 2}),
        _virtual_cluster(_PRODUCT, borrowing={"limits": {"H100": 16}}),
        _virtual_cluster(
            VISION,
            _guarantee("H100", 32, within="subblock"),
            _guarantee("GB200", 32, within="nvlink-domain") | booked,
            parent=_RESEARCH,
        ),
        _virtual_cluster(
            LANGUAGE,
            _guarantee("H100", 32, within="subblock"),
            _guarantee("GB200", 32, within="nvlink-domain"),
            parent=_RESEARCH,
            borrowing={"weight": 2},
        ),
        _virtual_cluster(SPEECH, _guarantee("H100", 16), _guarantee("A100", 2, within="NVLINK"), parent=_RESEARCH),
        _virtual_cluster(
            RANKING,
            _guarantee("H100", 8, within="node", count=2),
            _guarantee("MI300X", 8, within="node", count=2),
            parent=_PRODUCT,
        ),
        _virtual_cluster(SERVING, _guarantee("1g.10gb", 7), _guarantee("A100", 2), parent=_PRODUCT),
        _virtual_cluster(INTERNS, borrowing={"weight": 0.5}),
    ]


def maintenance_window(now: float) -> Manifest:
    nodes = {"cloud.google.com/gce-topology-subblock": "b2"}
    spec = {"nodeSelector": nodes, "start": _on_day(now, 2, hour=6), "duration": "4h", "every": "7d"}
    return _object("berth.dev/v1alpha1", "MaintenanceWindow", "demo-firmware") | {"spec": spec}


def _virtual_cluster(name: str, *guarantees: Manifest, **spec: Any) -> Manifest:
    spec |= {"namespaces": [name] if name in USERS else [], "guarantees": list(guarantees)}
    return _object("berth.dev/v1alpha1", "VirtualCluster", name) | {"spec": spec}


def _guarantee(gpu_type: str, gpus: int, **shape: Any) -> Manifest:
    return {"gpuType": gpu_type, "gpus": gpus, **shape}


def _object(api_version: str, kind: str, name: str) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "labels": GENERATED}}


def _on_day(now: float, days_ahead: int, hour: int) -> str:
    moment = (now // DAY + days_ahead) * DAY + hour * HOUR
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
