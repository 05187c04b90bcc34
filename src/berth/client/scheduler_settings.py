"""How the cluster's own scheduler is set up, as far as the caller may see."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from berth.client.overview import visible_summary
from berth.informer.snapshot import list_once
from berth.kube.api import Api, if_allowed
from berth.model.errors import located
from berth.model.quantity import parse_duration
from berth.translate.nodes.topology_levels import parse_levels
from berth.translate.objects import names
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_json
from berth.translate.objects.selectors import parse_selector
from berth.translate.objects.settings import Settings


class _Container(Part):
    args: list[str] = msgspec.field(default_factory=list)


class _PodSpec(Part):
    containers: list[_Container]


class _Template(Part):
    spec: _PodSpec


class _Spec(Part):
    template: _Template
    replicas: int = 1


class _Status(Part):
    ready_replicas: int = 0


class Component(Object, kw_only=True):
    """One of the chart's Deployments."""

    spec: _Spec
    status: _Status = msgspec.field(default_factory=_Status)


async def read_component(api: Api, name: str) -> Component | None:
    selector = f"app.kubernetes.io/name=berth,app.kubernetes.io/component={name}"
    items = await list_once(api, "/apis/apps/v1/deployments", {"labelSelector": selector})
    return from_json(items[0], Component) if items else None


async def deployed_settings(api: Api, namespace: str = "") -> Settings:
    """The defaults, where Berth is not installed. `namespace` is one whose summary the caller may read."""
    settings = Settings()
    if scheduler := await if_allowed(read_component(api, "scheduler")):
        with located(f"Deployment {scheduler.metadata.namespace}/{scheduler.metadata.name}"):
            settings = _from_flags(scheduler.spec.template.spec.containers[0].args)
    if summary := await visible_summary(api, namespace):
        ours = frozenset({names.SCHEDULER, *summary.scheduler_names})
        settings = replace(settings, scheduler_names=ours, gke_gate=summary.serves_gke_gate)
    return settings


def _from_flags(args: Sequence[str]) -> Settings:
    """The chart writes each as `--flag=value`."""
    pairs = [(flag, value) for flag, _, value in (arg.partition("=") for arg in args)]
    flags = dict(pairs)
    return Settings(
        levels=parse_levels(flags["--levels"]) if flags.get("--levels") else None,
        node_selector=parse_selector(flags.get("--node-selector", "")),
        evicts="--no-evict" not in flags,
        hold_after=parse_duration(flags["--hold-after"]) if flags.get("--hold-after") else Settings.hold_after,
        scheduler_names=frozenset({names.SCHEDULER, *(value for flag, value in pairs if flag == "--scheduler-name")}),
        gke_gate="--gke-gate" in flags,
        agent_nodes=parse_selector(flags.get("--agent-nodes", "")),
    )
