"""The fields of Kubernetes objects that Berth reads. The rest are skipped unparsed."""

from datetime import UTC, datetime
from typing import Any, ClassVar, NamedTuple

import msgspec

from berth.formats.documents import as_typed_text
from berth.model.errors import BadInput, quoted
from berth.translate.objects import names


class Part(msgspec.Struct, rename="camel", gc=False):
    """msgspec copies an empty default for each instance, so `= {}` below shares nothing."""


def _empty(kind: Any) -> Any:
    return msgspec.field(default_factory=kind)


class Owner(Part):
    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""


class Metadata(Part):
    name: str = ""
    generate_name: str = ""
    namespace: str = "default"
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[Owner] = []
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int = 0
    generation: int = 0


class Object(Part):
    KIND: ClassVar[str]
    """Its `kind` in the API."""

    metadata: Metadata = _empty(Metadata)

    @property
    def identity(self) -> str:
        """Objects that were never stored have no UID."""
        return self.metadata.uid or f"{self.metadata.namespace}/{self.metadata.name}"


class Kind(NamedTuple):
    """Where the API server keeps objects of one type."""

    type: type[Object]
    api_version: str
    plural: str
    namespaced: bool = True
    older: tuple[str, ...] = ()
    """Versions with the same fields, for a cluster that does not serve this one. The newest is first."""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def older_paths(self) -> list[str]:
        return [self._replace(api_version=f"{self.group}/{version}").path() for version in self.older]

    def path(self, namespace: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"/{'apis' if self.group else 'api'}/{self.api_version}{scope}/{self.plural}"


class Condition(Part):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


class Expression(Part):
    key: str
    operator: str
    values: list[str] = []


class LabelSelector(Part):
    match_labels: dict[str, str] = {}
    match_expressions: list[Expression] = []


class Taint(Part):
    key: str
    effect: str
    value: str = ""


class NodeSpec(Part):
    taints: list[Taint] = []
    unschedulable: bool = False


class NodeStatus(Part):
    allocatable: dict[str, str] = {}
    capacity: dict[str, str] = {}
    conditions: list[Condition] = []
    declared_features: list[str] = []

    def __post_init__(self) -> None:
        # The kubelet's own conditions would be kept for every node, and never read.
        self.conditions = [each for each in self.conditions if each.type == names.AGENT_CONDITION]


class Node(Object):
    KIND: ClassVar = "Node"

    spec: NodeSpec = _empty(NodeSpec)
    status: NodeStatus = _empty(NodeStatus)


class Namespace(Object):
    KIND: ClassVar = "Namespace"


class Attribute(Part):
    number: int | None = msgspec.field(default=None, name="int")
    string: str = ""


class Capacity(Part):
    value: str = "0"


class Device(Part):
    name: str = ""
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    taints: list[Taint] = []


class SliceSpec(Part):
    driver: str = ""
    node_name: str = ""
    devices: list[Device] = []


class ResourceSlice(Object):
    KIND: ClassVar = "ResourceSlice"

    whole_spec: dict[str, Any] = msgspec.field(default={}, name="spec")
    """Nothing is skipped, since a device with a field that Berth does not know must be passed over."""

    @property
    def driver(self) -> str:
        return str(self.whole_spec.get("driver", ""))

    @property
    def node_name(self) -> str:
        return str(self.whole_spec.get("nodeName") or "")

    @property
    def spec(self) -> SliceSpec:
        """As much as is read of the agent's own slices. It is converted anew each time."""
        try:
            return msgspec.convert(self.whole_spec, SliceSpec)
        except msgspec.ValidationError:
            pass
        try:
            return msgspec.convert(as_typed_text(self.whole_spec), SliceSpec, strict=False)
        except msgspec.ValidationError as error:
            raise BadInput(f"spec: {error}") from None


class ClaimUse(Part):
    name: str = ""
    request: str | None = None


class Resources(Part):
    requests: dict[str, str] = {}
    limits: dict[str, str] = {}
    claims: list[ClaimUse] = []


class ContainerPort(Part):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = msgspec.field(default="", name="hostIP")


class EnvVar(Part):
    name: str = ""
    value: str = ""
    value_from: dict[str, Any] | None = None


class RestartRule(Part):
    action: str = ""


class VolumeMount(Part):
    bind_mount_options: list[str] = []


class Container(Part):
    name: str = ""
    resources: Resources = _empty(Resources)
    ports: list[ContainerPort] = []
    restart_policy: str = ""
    env: list[EnvVar] = []
    restart_policy_rules: tuple[RestartRule, ...] = ()
    volume_mounts: tuple[VolumeMount, ...] = ()

    def __post_init__(self) -> None:
        if self.volume_mounts:  # Nearly every container has some, and only these options are read.
            self.volume_mounts = tuple(each for each in self.volume_mounts if each.bind_mount_options)
        # It can be the larger part of a pod. Except in a TPU container, it is read only for signs of a gang.
        if self.env and names.TPU not in self.resources.limits and names.TPU not in self.resources.requests:
            signs = (each for each in self.env if each.name in names.PEER_VARIABLES)
            self.env = [EnvVar(each.name, each.value if each.name in names.SIZE_VARIABLES else "") for each in signs]


class Toleration(Part):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class NodeTerm(Part):
    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeTerms(Part):
    node_selector_terms: list[NodeTerm] = []


class PodTerm(Part):
    topology_key: str = ""
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    mismatch_label_keys: list[str] = []


REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class NodeAffinity(Part):
    required: NodeTerms | None = msgspec.field(default=None, name=REQUIRED)


class PodAffinity(Part):
    required: list[PodTerm] = msgspec.field(default=[], name=REQUIRED)


class Affinity(Part):
    node_affinity: NodeAffinity | None = None
    pod_affinity: PodAffinity | None = None
    pod_anti_affinity: PodAffinity | None = None


class Spread(Part):
    when_unsatisfiable: str = "DoNotSchedule"
    topology_key: str = ""
    max_skew: int = 0
    min_domains: int | None = None
    label_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    node_affinity_policy: str = ""
    node_taints_policy: str = ""


class Named(Part):
    name: str = ""


class PodClaim(Named):
    resource_claim_name: str | None = None
    resource_claim_template_name: str | None = None


class SchedulingGroup(Part):
    pod_group_name: str = ""


class WorkloadRef(Named):
    pod_group: str = ""
    pod_group_replica_key: str = ""


class SecurityContext(Part):
    supplemental_groups_policy: str = ""


class PodSpec(Part):
    containers: list[Container] = []
    init_containers: list[Container] = []
    resources: Resources | None = None
    overhead: dict[str, str] = {}
    node_name: str = ""
    scheduler_name: str = "default-scheduler"
    priority: int | None = None
    priority_class_name: str = ""
    runtime_class_name: str = ""
    preemption_policy: str = ""
    restart_policy: str = ""
    active_deadline_seconds: int | None = None
    termination_grace_period_seconds: int = 30
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    tolerations: list[Toleration] = []
    host_network: bool = False
    host_users: bool | None = None
    os: Named | None = None
    topology_spread_constraints: list[Spread] = []
    volumes: list[dict[str, Any]] = []
    resource_claims: list[PodClaim] = []
    scheduling_gates: list[Named] = []
    scheduling_group: SchedulingGroup | None = None
    workload_ref: WorkloadRef | None = None
    security_context: SecurityContext | None = None
    hostname: str = ""
    subdomain: str = ""

    @property
    def all_containers(self) -> tuple[Container, ...]:
        """In the order in which they start."""
        return *self.init_containers, *self.containers

    def __post_init__(self) -> None:
        # Nearly every pod has a projected volume for its token. It is never read, and would be a third of the pod.
        # Its name goes too, which is random and would make the pods of one template differ.
        for volume in self.volumes:
            if "projected" in volume:
                volume.pop("name", None)
                volume["projected"] = None


class Terminated(Part):
    exit_code: int = 0
    finished_at: str | None = None
    message: str = ""


class ContainerState(Part):
    terminated: Terminated | None = None


class ContainerStatus(Part):
    name: str = ""
    restart_count: int = 0
    state: ContainerState | None = None
    allocated_resources: dict[str, str] = {}
    resources: Resources | None = None


class GeneratedClaim(Named):
    resource_claim_name: str | None = None


class MappedResource(Named):
    quantity: str = "0"


class ClaimOverhead(Named):
    per_pod: str = "0"
    per_container: str = "0"


class ClaimedResources(Part):
    """The CPU, memory and huge pages of its node that a pod holds through one claim."""

    containers: list[str] = []
    mapping: list[MappedResource] = []
    overhead: list[ClaimOverhead] = []
    resources: dict[str, str] = {}
    """Kubernetes 1.36 has this in place of the two above."""


class PodStatus(Part):
    phase: str = ""
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    allocated_resources: dict[str, str] = {}
    resources: Resources | None = None
    start_time: str | None = None
    resource_claim_statuses: list[GeneratedClaim] = []
    node_allocatable_resource_claim_statuses: tuple[ClaimedResources, ...] = ()


class Pod(Object):
    KIND: ClassVar = "Pod"

    spec: PodSpec = _empty(PodSpec)
    status: PodStatus = _empty(PodStatus)

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def last_transition(self) -> float:
        return max((seconds(each.last_transition_time) for each in self.status.conditions), default=0)

    @property
    def active(self) -> bool:
        """Whether it has neither finished nor begun to terminate."""
        return not self.finished and not self.metadata.deletion_timestamp

    @property
    def ready(self) -> bool:
        return any((each.type, each.status) == ("Ready", "True") for each in self.status.conditions)

    @property
    def comes_with_node(self) -> bool:
        """Whether it is a DaemonSet's pod or a static one."""
        meta = self.metadata
        static = "kubernetes.io/config.mirror" in meta.annotations
        return static or any(owner.kind in ("DaemonSet", "Node") for owner in meta.owner_references)


def pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}"


class Template(Part):
    metadata: Metadata = _empty(Metadata)
    spec: PodSpec = _empty(PodSpec)


class PriorityClass(Object):
    KIND: ClassVar = "PriorityClass"

    value: int = 0
    global_default: bool = False
    preemption_policy: str = ""


IF_HEALTHY_BUDGET = "IfHealthyBudget"
ALWAYS_ALLOW = "AlwaysAllow"


class BudgetSpec(Part):
    selector: LabelSelector | None = None
    min_available: int | str | None = None
    max_unavailable: int | str | None = None
    unhealthy_pod_eviction_policy: str | None = None


class BudgetStatus(Part):
    disruptions_allowed: int | None = None
    current_healthy: int = 0
    desired_healthy: int = 0
    observed_generation: int = 0
    disrupted_pods: dict[str, str | None] = {}


class PodDisruptionBudget(Object):
    KIND: ClassVar = "PodDisruptionBudget"

    spec: BudgetSpec = _empty(BudgetSpec)
    status: BudgetStatus = _empty(BudgetStatus)


def seconds(timestamp: str | None) -> float:
    """A Kubernetes time as seconds since 1970, or 0 for none."""
    if not timestamp:
        return 0
    try:
        moment = datetime.fromisoformat(timestamp)
    except ValueError:
        raise BadInput(f"{quoted(timestamp)} is not a time; write it like 2026-01-31T08:00:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
