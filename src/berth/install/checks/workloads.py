"""Guarantees, pods, and the other programs that act on them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from berth.cache.cluster import Cluster
from berth.install.checks.survey import ADMISSION, Findings, Survey, error, ok, some, title, warning
from berth.model.errors import BadInput
from berth.model.node_rules import Taint
from berth.translate.nodes.reader import has_agent
from berth.translate.nodes.vendors import GPU_VENDORS, vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import Node, Object, Pod, PodSpec, ResourceSlice
from berth.translate.objects.pod_resources import pod_requests
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads.operators import KINDS as OPERATED
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, owning_job
from berth.translate.workloads.spec.device_request import device_resources
from berth.translate.workloads.spec.gpu_claim import claim_of
from berth.translate.workloads.spec.node_constraints import node_rules
from berth.translate.workloads.spec.scheduler_name import is_for_berth

_KUEUE = "kueue.x-k8s.io"


async def guarantees(survey: Survey) -> Findings:
    teams = await survey.all(VirtualCluster)
    for team in teams:
        name = team.metadata.name
        if team.status is None:
            yield warning(f"No scheduler has seated VirtualCluster {name} yet.", "Start Berth's scheduler.")
        for problem in team.status.problems if team.status else ():
            fix = f"Add or free such nodes, or ask for less with `kubectl edit virtualcluster {name}`."
            yield error(f"VirtualCluster {name}: {problem}.", fix)
    if teams and all(team.status and not team.status.problems for team in teams):
        yield ok(f"Every guarantee is seated, for {some(team.metadata.name for team in teams)}.")


async def foreign_pods(survey: Survey) -> Findings:
    """Seats the guarantees with and without other schedulers' pods, and blames those that make the difference."""
    if not (teams := await survey.all(VirtualCluster)):
        return
    settings, pods = await survey.settings(), [pod for pod in await survey.all(Pod) if pod.spec.node_name]
    foreign = {
        pod.identity: pod
        for pod in pods
        if not (pod.finished or pod.comes_with_node or is_for_berth(pod.spec, settings))
    }
    fixed = [*await survey.all(Node), *await survey.all(ResourceSlice), *teams]
    actual = _settled(settings, [*fixed, *pods])
    ideal = _settled(settings, [*fixed, *(pod for pod in pods if pod.identity not in foreign)])
    for name in ideal.tenants.items:
        now, then = actual.tenants.status(name), ideal.tenants.status(name)
        if now.unseated > then.unseated or len(now.problems) > len(then.problems):
            hosts = {seat.node for _, cell in ideal.engine.cells(name) for seat in cell.seats}
            near = [pod for pod in foreign.values() if pod.spec.node_name in hosts] or list(foreign.values())
            blamed = [pod for pod in near if _asks_for_devices(pod)] or near
            yield error(
                f"Other schedulers' pods block a guarantee of VirtualCluster {name}: {some(map(title, blamed))}.",
                "Berth never evicts them. End them, or create them again with `schedulerName: berth`.",
            )


async def missed_admission(survey: Survey) -> Findings:
    if not await survey.webhook():
        return
    ours = (await survey.settings()).scheduler_names
    agents = any(has_agent(node, published=False) for node in await survey.all(Node))
    pods = (pod for pod in await survey.all(Pod) if pod.spec.scheduler_name in ours and pod.active)
    if missed := [title(pod) for pod in pods if _is_unmutated(pod, agents)]:
        yield warning(
            f"These pods lack the toleration, SKU or claim that the webhook adds: {some(missed)}.",
            "Create them again if they wait. If new pods lack it too, restore the webhook with `berth install`.",
        )


async def kueue(survey: Survey) -> Findings:
    if not await survey.get(f"/apis/{_KUEUE}"):
        return
    settings, both = await survey.settings(), []
    kinds: list[type[Object]] = [Job, Pod, *(each.type for each in OPERATED)]
    for kind in kinds:
        for item in await survey.all(kind):
            queued = f"{_KUEUE}/queue-name" in item.metadata.labels or f"{_KUEUE}/managed" in item.metadata.labels
            if queued and any(is_for_berth(spec, settings) for spec in _live_specs(item)):
                both.append(f"{kind.KIND} {title(item)}")
    if both:
        yield warning(
            f"Kueue also manages {some(both)}. Each can hold back or evict what the other has admitted.",
            f"Give each to one: replace its {_KUEUE}/queue-name with {names.VIRTUAL_CLUSTER}, or stop naming Berth.",
        )
    else:
        yield ok("Kueue is installed, and no workload is in a queue of both.")


async def tpu_webhooks(survey: Survey) -> Findings:
    for configuration in (await survey.get(f"{ADMISSION}/mutatingwebhookconfigurations"))["items"]:
        name = configuration["metadata"]["name"]
        if name != "berth" and any(_mutates_tpu_pods(name, each) for each in configuration.get("webhooks", ())):
            yield warning(
                f"The webhook {name} seems to give TPU pods their identity too. Two can disagree on a worker's ID.",
                "Uninstall it. Or set webhook.tpu=false in the chart, and keep it away from pods that name Berth.",
            )


def _settled(settings: Settings, items: Iterable[Object]) -> Cluster:
    cluster = Cluster(settings)
    for item in items:
        with suppress(BadInput):  # Other checks report these.
            cluster.put(item)
    cluster.settle()
    return cluster


def _asks_for_devices(pod: Pod) -> bool:
    return bool(device_resources(pod_requests(pod)))


def _is_unmutated(pod: Pod, agents: bool) -> bool:
    annotations = pod.metadata.annotations
    if names.SKU in annotations and names.SKU_APPLIED not in annotations:
        return True
    resources = [*device_resources(pod_requests(pod))] or [names.GPU] * (names.GPU_MEMORY in annotations)
    if agents and names.GPU in resources and not pod.spec.node_name and not claim_of(pod):
        return True
    taints = (Taint(vendor.resource, "present") for vendor in map(vendor_of, resources) if vendor in GPU_VENDORS)
    return not all(map(node_rules(pod).tolerates, taints))


def _live_specs(item: Object) -> Iterator[PodSpec]:
    """The pod specs of unfinished Jobs and pods. A Job's own pods are left out, so that it is reported once."""
    match item:
        case Pod() if item.active and not owning_job(item):
            yield item.spec
        case Workload() if not item.finished:
            with suppress(BadInput):
                yield from (pod_set.template.spec for pod_set in item.pod_sets())


def _mutates_tpu_pods(configuration: str, webhook: Any) -> bool:
    """A configuration does not say what its webhook does, so guess from its names."""
    words = configuration, webhook["name"], webhook["clientConfig"].get("service", {}).get("name", "")
    on_pods = any("pods" in rule.get("resources", ()) for rule in webhook.get("rules", ()))
    return on_pods and any("tpu" in word.replace(".", "-").split("-") for word in words)
