"""What admission needs to know of a cluster."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from berth.model.gang import PodRequirements
from berth.translate.tenants.spec import TenantSpec
from berth.translate.workloads.compat.context import ClusterFacts


class NodeFacts(Protocol):
    def largest_node_memory(self, requirements: PodRequirements) -> int:
        """Among the nodes that could run such a pod if they were empty; 0 if there are none."""

    def model_labels(self, types: tuple[str, ...]) -> Mapping[str, Collection[str]]:
        """The label values that select every node of these GPU types. Empty if a node or a type would be missed."""


class AdmissionFacts(NamedTuple):
    cluster: ClusterFacts
    nodes: NodeFacts
    tenant_of: Callable[[str, str | None], TenantSpec | None]
    """Takes a pod's namespace and the virtual cluster that it names. Raises BadInput if that is not open to it."""
    agent_could_run: Callable[[PodRequirements], bool]
    """Whether such a pod might go to a node that runs Berth's agent."""
