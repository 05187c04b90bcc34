"""What Berth adds to a cluster, from the chart: its resources, the webhook, and the aggregated API."""

from base64 import b64encode
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from berth.sandbox.chart import CHART, NAMESPACE, manifests, render
from berth.sandbox.control_plane import LOOPBACK, free_ports, write_private
from berth.sandbox.fleet import Manifest
from berth.serving.certificates import Authority
from berth.translate.objects.reports_api import GROUP, VERSION

_ANY_PORT = f"https://{LOOPBACK}"


def definitions() -> list[Manifest]:
    """Of Berth's custom resources."""
    files = sorted((CHART / "crds").glob("*.yaml"))
    return [each for file in files for each in manifests(file.read_text(encoding="utf-8"))]


@dataclass(frozen=True, slots=True)
class Webhook:
    arguments: list[str]
    """The arguments of the `berth` command that starts it."""
    configurations: list[Manifest]
    history: list[Manifest]
    """What the recorder and the aggregated API need."""
    api_service: list[Manifest]
    """Create it once the webhook listens. If its first call fails, the API server is slow to try again."""


def configure_webhook(
    data: Path, kubeconfig: Path, scheduler_names: Sequence[str] = (), *, with_reports: bool = False
) -> Webhook:
    """Write its certificate and key under `data`, and find it ports."""
    authority = Authority("berth-webhook")
    identity = authority.server("webhook", LOOPBACK, f"berth-webhook.{NAMESPACE}.svc")
    port, api_port = free_ports(2)
    flags = {
        "kubeconfig": kubeconfig,
        "host": LOOPBACK,
        "port": port,
        "cert-file": write_private(data / "webhook.crt", identity.certificate),
        "key-file": write_private(data / "webhook.key", identity.key),
    }
    if with_reports:
        flags |= {"api-port": api_port, "recorder-namespace": NAMESPACE}
    given = [*flags.items(), *(("scheduler-name", name) for name in scheduler_names)]
    configurations = deepcopy(_configurations(tuple(scheduler_names)))
    for client in (webhook["clientConfig"] for each in configurations for webhook in each["webhooks"]):
        client["url"] = client["url"].replace(_ANY_PORT, f"{_ANY_PORT}:{port}")
        client["caBundle"] = b64encode(authority.certificate).decode()
    history = _history_objects(api_port, authority) if with_reports else []
    return Webhook(
        ["webhook", *(f"--{flag}={value}" for flag, value in given)], configurations, history[:-1], history[-1:]
    )


def configure_recorder(data: Path, kubeconfig: Path) -> list[str]:
    """The arguments of the `berth` command that starts it."""
    (port,) = free_ports(1)
    return [
        "recorder",
        f"--kubeconfig={kubeconfig}",
        f"--database={data / 'history.db'}",
        f"--listen={LOOPBACK}:{port}",
    ]


def _history_objects(port: int, authority: Authority) -> list[Manifest]:
    """The APIService is last."""
    values = {"image": "unused", "webhook": {"url": _ANY_PORT, "apiPort": port}}
    templates = (f"--show-only=templates/{name}.yaml" for name in ("aggregated-api", "recorder-rights"))
    by_kind = {(each["kind"], each["metadata"]["name"]): each for each in manifests(render(values, *templates))}
    api_service = by_kind["APIService", f"{VERSION}.{GROUP}"]
    api_service["spec"]["caBundle"] = b64encode(authority.certificate).decode()
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
    needed = ("ClusterRole", "berth-view"), ("Secret", "berth-recorder"), ("Service", "berth-webhook")
    return [namespace, *map(by_kind.__getitem__, needed), api_service]


@cache
def _configurations(scheduler_names: tuple[str, ...]) -> list[Manifest]:
    values = {"image": "unused", "schedulerNames": scheduler_names, "webhook": {"url": _ANY_PORT}}
    return manifests(render(values, "--show-only=templates/webhook-configurations.yaml"))
