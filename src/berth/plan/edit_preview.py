"""What applying a VirtualCluster would do to a running cluster: the warnings that `kubectl apply` prints."""

from collections.abc import Iterable
from contextlib import suppress

from berth.cache.cluster import Cluster
from berth.engine.forecast.starts import finish
from berth.model.errors import BadInput
from berth.translate.objects.core import Object
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster

_MAX_PROBLEMS = 8
_MAX_GANGS = 5
"""The API server drops warnings once they come to 4,096 characters."""


def warnings_for(edited: VirtualCluster, stored: Iterable[Object], settings: Settings, now: float) -> list[str]:
    """`stored` must have its pods last, since a running pod's gang is fixed when the pod is first parsed."""
    cluster, name = Cluster(settings), edited.metadata.name
    for item in stored:
        with suppress(BadInput):  # The scheduler skips these too.
            cluster.put(item)
    _settle(cluster, now)
    known, guaranteed = set(_problems(cluster)), _guaranteed_gangs(cluster)
    try:
        cluster.put(edited)
    except BadInput as error:
        return [f"VirtualCluster {name}: this spec will not be in force: {error}"]
    _settle(cluster, now)
    problems = [each for each in _problems(cluster) if each[0] == name or each not in known]
    warnings = [f"VirtualCluster {tenant}: {problem}" for tenant, problem in problems[:_MAX_PROBLEMS]]
    if more := len(problems[_MAX_PROBLEMS:]):
        warnings.append(f"{more} more guarantees cannot be kept; `berth plan --live` lists them")
    if demoted := sorted(guaranteed[gang] for gang in guaranteed.keys() - _guaranteed_gangs(cluster).keys()):
        others = f" and {len(demoted) - _MAX_GANGS} more" if demoted[_MAX_GANGS:] else ""
        names = ", ".join(demoted[:_MAX_GANGS]) + others
        warnings.insert(0, f"running work loses its guarantee, and can then be evicted: {names}")
    return warnings


def _settle(cluster: Cluster, now: float) -> None:
    cluster.settle(now)
    finish(cluster.check_bookings())


def _problems(cluster: Cluster) -> list[tuple[str, str]]:
    tenants = cluster.tenants
    return [(name, problem) for name in sorted(tenants.items) for problem in tenants.status(name).problems]


def _guaranteed_gangs(cluster: Cluster) -> dict[str, str]:
    """By key, the name of each gang that has a running pod in its tenant's cells."""
    engine = cluster.engine
    assignments = (each for node in engine.nodes for each in engine.assignments_on(node))
    gangs = {each.gang for each in assignments if not each.leaving and engine.in_seat(each.uid)}
    return {gang: cluster.pods.title(gang) for gang in gangs if gang}
