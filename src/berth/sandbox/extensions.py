"""What Berth adds to a cluster's API, from the chart: VirtualClusters, the webhook, and tenants' right to look."""

from base64 import b64encode
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from berth.sandbox.chart import CHART, manifests, render
from berth.sandbox.control_plane import LOOPBACK, free_ports, write_private
from berth.sandbox.fleet import Manifest
from berth.serving.certificates import Authority

_ANY_PORT = f"https://{LOOPBACK}"


def virtual_cluster_definition() -> Manifest:
    (definition,) = manifests((CHART / "crds" / "virtualclusters.yaml").read_text(encoding="utf-8"))
    return definition


def readers_rights() -> list[Manifest]:
    """The RBAC objects that let any user read Berth's status. Without them, Berth would seem not to be installed."""
    rights = manifests(render({"image": "unused"}, "--show-only=templates/scheduler-rights.yaml"))
    return [each for each in rights if each["metadata"]["name"] == "berth-status-reader"]


@dataclass(frozen=True, slots=True)
class Webhook:
    arguments: list[str]
    """The arguments of the `berth` command that starts it."""
    configurations: list[Manifest]


def configure_webhook(data: Path, kubeconfig: Path, scheduler_names: Sequence[str] = ()) -> Webhook:
    """Write its certificate and key under `data`, and find it a port."""
    authority = Authority("berth-webhook")
    identity = authority.server("webhook", LOOPBACK)
    (port,) = free_ports(1)
    flags = {
        "kubeconfig": kubeconfig,
        "host": LOOPBACK,
        "port": port,
        "cert-file": write_private(data / "webhook.crt", identity.certificate),
        "key-file": write_private(data / "webhook.key", identity.key),
    }
    given = [*flags.items(), *(("scheduler-name", name) for name in scheduler_names)]
    configurations = deepcopy(_configurations(tuple(scheduler_names)))
    for client in (webhook["clientConfig"] for each in configurations for webhook in each["webhooks"]):
        client["url"] = client["url"].replace(_ANY_PORT, f"{_ANY_PORT}:{port}")
        client["caBundle"] = b64encode(authority.certificate).decode()
    return Webhook(["webhook", *(f"--{flag}={value}" for flag, value in given)], configurations)


@cache
def _configurations(scheduler_names: tuple[str, ...]) -> list[Manifest]:
    values = {"image": "unused", "schedulerNames": scheduler_names, "webhook": {"url": _ANY_PORT}}
    return manifests(render(values, "--show-only=templates/webhook-configurations.yaml"))
