"""Requests that the chart's admission policies must refuse, and those that they must leave alone."""

from collections import namedtuple

from berth.translate.nodes.marks import QUARANTINED, SUSPECT
from berth.translate.nodes.protection import ON_PODS, node_changes
from berth.translate.nodes.vendors import VENDORS
from berth.translate.objects import names
from berth.translate.workloads import compat
from berth.translate.workloads.spec.annotations import _READERS, WRITTEN_BY_BERTH
from tests.agents import agent_node
from tests.build import container, pod

TEAM, NODE, NEIGHBOUR = "vision", "agent-0", "agent-1"
OUTSIDE = "monitoring"
"""A namespace that is in no virtual cluster."""
GROUPS = f"/apis/scheduling.volcano.sh/v1beta1/namespaces/{TEAM}/podgroups"
JOBSETS = f"/apis/jobset.x-k8s.io/v1alpha2/namespaces/{TEAM}/jobsets"
PODS = f"/api/v1/namespaces/{TEAM}/pods"
CLAIMS = f"/apis/resource.k8s.io/v1/namespaces/{TEAM}/resourceclaims"
CONFIG_MAPS = f"/api/v1/namespaces/{TEAM}/configmaps"
JOBS = f"/apis/batch/v1/namespaces/{TEAM}/jobs"
CRON_JOB = f"/apis/batch/v1/namespaces/{TEAM}/cronjobs/nightly"
SLICES = "/apis/resource.k8s.io/v1/resourceslices"
UNUSED_CLAIM = "berth-00000000-0000-0000-0000-000000000000"
OTHER = {"schedulerName": "elsewhere"}
GATED = {"schedulerName": "default-scheduler", "schedulingGates": [{"name": "gke.io/topology-aware-auto-g"}]}
HELD = {"schedulerName": "elsewhere", "schedulingGates": [{"name": "example.com/held"}]}
DEFAULTS = [
    {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    for key in ("not-ready", "unreachable")
]
"""The tolerations that every pod is given."""
TERM = {
    "matchExpressions": [{"key": names.PINNED, "operator": "NotIn", "values": ["gate-g"]}],
    "matchFields": [{"key": "metadata.name", "operator": "In", "values": [NODE]}],
}
PIN = {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [TERM]}}}}

Request = namedtuple("Request", "who method path body", defaults=[None])
"""`<claim>`, anywhere in it, stands for the running pod's claim."""


def annotate(path, key, value="1", who="tenant", field="annotations"):
    return Request(who, "PATCH", path, {"metadata": {field: {key: value}}})


def create(*args, who="tenant", owners=(), **options):
    manifest = pod("new", *args, **options)
    manifest["metadata"]["ownerReferences"] = list(owners)
    return Request(who, "POST", PODS, manifest)


def limited(resource, amount="1", kind="containers"):
    return create(spec={**OTHER, kind: [container("limited", resources={"limits": {resource: amount}})]})


def outside(request):
    return request._replace(who="operator", path=request.path.replace(TEAM, OUTSIDE))


def preempt(name):
    preempted = {"type": names.DISRUPTION_TARGET, "status": "True", "reason": "PreemptionByScheduler"}
    return Request("controller", "PATCH", f"{PODS}/{name}/status", {"status": {"conditions": [preempted]}})


def evict(who, name, query=""):
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    return Request(who, "POST", f"{PODS}/{name}/eviction{query}", body)


def mark_disrupted(name):
    status = {"conditions": [{"type": names.DISRUPTION_TARGET, "status": "True"}]}
    return Request("agent", "PATCH", f"{PODS}/{name}/status", {"status": status})


def patch_spec(path, who="tenant", **spec):
    return Request(who, "PATCH", path, {"spec": spec})


def bind(who, annotations, path=f"{PODS}/waiting/binding"):
    metadata = {"name": "waiting", "annotations": annotations}
    return Request(who, "POST", path, {"kind": "Binding", "metadata": metadata, "target": {"name": NODE}})


def pin(term):
    patch = {"metadata": {"annotations": {names.TERM: term}}, "spec": {**PIN, "schedulingGates": []}}
    return Request("scheduler", "PATCH", f"{PODS}/held", patch)


def join(entry, **spec):
    return create(spec={"resourceClaims": [{"name": entry, "resourceClaimName": "<claim>"}], **spec})


def claim_status(name, **status):
    return Request("controller", "PATCH", f"{CLAIMS}/{name}/status", {"status": status})


def claim(name, namespace=TEAM):
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "anything"}}]
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    return {**kind, "metadata": {"name": name, "namespace": namespace}, "spec": {"devices": {"requests": requests}}}


def unprotect(name):
    return Request("tenant", "PATCH", f"{CLAIMS}/{name}", {"metadata": {"finalizers": None}})


def allocation(driver):
    return {"devices": {"results": [{"request": "gpu", "driver": driver, "pool": NODE, "device": "gpu-0"}]}}


def condition(node, who="agent"):
    status = {"conditions": [{"type": names.AGENT_CONDITION, "status": "False"}]}
    return Request(who, "PATCH", f"/api/v1/nodes/{node}/status", {"status": status})


def event(who, kind, name, namespace=""):
    body = {"metadata": {"name": "e"}, "involvedObject": {"kind": kind, "name": name, "namespace": namespace}}
    return Request(who, "POST", f"/api/v1/namespaces/{namespace or 'default'}/events", body)


def config_map(name, method="POST"):
    path = CONFIG_MAPS if method == "POST" else f"{CONFIG_MAPS}/{name}"
    return Request("webhook", method, path, {"metadata": {"name": name}, "data": {"0-0": "1"}})


RUNNING = f"{PODS}/running"
FORGED, FIXED, ONE_POD, OWN_NODE = "only Berth writes", "cannot change once", "is for one pod", "its own node"
ONLY_BERTH, RUNS, NODES_ONLY = "only Berth gives out", "while its pods run", "only a node's protection"
DAEMON_SET = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}]
ADOPTION = {"metadata": {"ownerReferences": DAEMON_SET}}
REPELS = {"topologyKey": "topology.kubernetes.io/zone", "labelSelector": {}}
ACCELERATORS = [
    *(name for vendor in VENDORS for name in vendor.resources),
    *("nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared", "amd.com/cpx_nps4"),
    "deviceclass.resource.kubernetes.io/gpu.nvidia.com",
    *sorted(compat.RESOURCES),
]
NOT_ON_PODS = {
    *(names.ENDED, names.WAITS_FOR_QUOTA, names.RESUME_WITH, names.RESTARTS, names.LAST_FAILURE, names.STARTED),
    *(names.AFTER, names.LAST_LINES, names.SUMMARY_NAMESPACE, names.TEAM_LABEL),
}
SCHEDULERS_OWN = sorted(
    {each for each in vars(names).values() if isinstance(each, str) and each.startswith("scheduler.berth.dev/")}
    - NOT_ON_PODS
)
"""Worked out by exception, so that a new annotation cannot be left unguarded by oversight."""
RESERVED = *WRITTEN_BY_BERTH, *SCHEDULERS_OWN
GANG_NAMES = {
    "annotations": ["scheduling.k8s.io/group-name", "pod-group-name", "gang.scheduling.koordinator.sh/name"],
    "labels": ["scheduling.x-k8s.io/pod-group", "kueue.x-k8s.io/pod-group-name", "yunikorn.apache.org/app-id"],
}


def repelling(**term):
    rule = {"requiredDuringSchedulingIgnoredDuringExecution": [REPELS | term]}
    return create(spec={**OTHER, "affinity": {"podAntiAffinity": rule}})


def tolerating(**toleration):
    return create(cpu=1, spec={**OTHER, "tolerations": [{"operator": "Exists", **toleration}]})


PASSING_BERTH = {
    **{f"take {name}": (limited(name), ONLY_BERTH) for name in ACCELERATORS},
    "take a GPU in an init container": (limited(names.GPU, kind="initContainers"), ONLY_BERTH),
    "take a GPU by naming a node": (create(1, on=NODE, spec=OTHER), ONLY_BERTH),
    "take a share through KAI": (create(spec=OTHER, annotations={"gpu-fraction": "0.5"}), ONLY_BERTH),
    "take a GPU with a DaemonSet": (create(1, who="operator", owners=DAEMON_SET, spec=OTHER), ONLY_BERTH),
    "take a GPU with a DaemonSet for Berth": (create(1, who="operator", owners=DAEMON_SET), ONLY_BERTH),
    "take CPU by naming a node": (create(cpu=1, on=NODE, spec=OTHER), "cannot name its own node"),
    "tolerate an accelerator's taint": (tolerating(key=names.TPU), ONLY_BERTH),
    "tolerate every taint": (tolerating(), ONLY_BERTH),
    "repel other teams": (repelling(namespaceSelector={}), "cannot repel"),
    "take a system priority": (create(spec={"priorityClassName": "system-node-critical"}), "system priority"),
    "be too large to check": (
        create(spec={**OTHER, "containers": [container(f"c{n}", 1) for n in range(501)]}),
        "too large to be checked",
    ),
    "have too many tolerations to check": (
        create(cpu=1, spec={**OTHER, "tolerations": [{"key": f"k{n}", "operator": "Exists"} for n in range(501)]}),
        "too large to be checked",
    ),
}
REFUSED = {
    **PASSING_BERTH,
    "pose as a DaemonSet's pod": (create(owners=DAEMON_SET, spec=OTHER), "only Kubernetes makes"),
    "pose as a static pod": (
        create(on=NODE, spec=OTHER, annotations={"kubernetes.io/config.mirror": "1"}),
        "only Kubernetes makes",
    ),
    "have a DaemonSet adopt a running pod": (Request("operator", "PATCH", RUNNING, ADOPTION), ONLY_BERTH),
    "lift GKE's gate": (patch_spec(f"{PODS}/at-the-gate", schedulingGates=[]), ONLY_BERTH),
    "tolerate later": (patch_spec(f"{PODS}/held", tolerations=[{"operator": "Exists"}, *DEFAULTS]), ONLY_BERTH),
    **{
        f"have {vendor.driver} allocated": (claim_status("berth-own", allocation=allocation(vendor.driver)), ONLY_BERTH)
        for vendor in VENDORS
        if vendor.driver
    },
    "join a claim for GPUs": (
        claim_status("allocated", reservedFor=[{"resource": "pods", "name": "a", "uid": "a"}]),
        ONLY_BERTH,
    ),
    "preempt a guaranteed pod": (preempt("running"), "no other scheduler may preempt"),
    **{
        f"change {key}": (annotate(RUNNING, key, field=field), FIXED)
        for field, keys in GANG_NAMES.items()
        for key in keys
    },
    "reword a running Job": (annotate(f"{JOBS}/at-work", names.CAPACITY, "borrowed"), RUNS),
    "requeue a running Job": (annotate(f"{JOBS}/at-work", "kueue.x-k8s.io/queue-name", field="labels"), RUNS),
    "reword a running JobSet": (annotate(f"{JOBSETS}/at-work", names.CAPACITY, "borrowed"), RUNS),
    "edit a running PodGroup": (patch_spec(f"{GROUPS}/at-work", minMember=1), RUNS),
    "mark a pod elsewhere": (mark_disrupted("foreign"), OWN_NODE),
    "evict a pod elsewhere": (evict("agent", "foreign"), OWN_NODE),
    "cordon a node": (patch_spec(f"/api/v1/nodes/{NODE}", "scheduler", unschedulable=True), NODES_ONLY),
    "label a node": (annotate(f"/api/v1/nodes/{NODE}", "pool", who="scheduler", field="labels"), NODES_ONLY),
    "annotate a node": (annotate(f"/api/v1/nodes/{NODE}", names.GPU_TOPOLOGY, who="scheduler"), NODES_ONLY),
    "evict late": (evict("scheduler", "running", "?fieldManager=berth-term-0"), "term is over"),
    "suspend late": (
        patch_spec(f"{JOBS}/at-work?fieldManager=berth-term-0", "scheduler", suspend=True),
        "term is over",
    ),
    "allocate late": (
        Request("scheduler", "PATCH", f"{CLAIMS}/berth-own/status?fieldManager=berth-term-0", {"status": {}}),
        "term is over",
    ),
    "delete late": (Request("scheduler", "DELETE", f"{PODS}/doomed"), "term is over"),
    **{f"create with {key}": (create(spec=OTHER, annotations={key: "1"}), FORGED) for key in RESERVED},
    **{f"set {key}": (annotate(RUNNING, key, "7"), FORGED) for key in RESERVED},
    "create for Berth with its GPUs": (create(1, devices="0"), FORGED),
    "remove its GPUs": (annotate(RUNNING, names.GPUS, None), FORGED),
    "forge through status": (annotate(f"{RUNNING}/status", names.GPUS, "7", "controller"), FORGED),
    "forge through pods/binding": (bind("controller", {names.GPUS: "7"}), FORGED),
    "forge terms through pods/binding": (bind("controller", {names.TERMS: "{}"}), FORGED),
    "forge through bindings": (bind("controller", {names.GPUS: "7"}, f"/api/v1/namespaces/{TEAM}/bindings"), FORGED),
    "mark a Job as requeued": (annotate(f"{JOBS}/paused", names.REQUEUED_FOR), FORGED),
    **{f"change {key}": (annotate(RUNNING, key), FIXED) for key in _READERS},
    "change a waiting pod's user": (annotate(f"{PODS}/waiting", names.USER), FIXED),
    "drop a waiting pod's user": (annotate(f"{PODS}/waiting", names.USER, None), FIXED),
    "change the user of a CronJob's Jobs": (
        patch_spec(CRON_JOB, jobTemplate={"metadata": {"annotations": {names.USER: "1"}}}),
        FIXED,
    ),
    "drop its max-runtime": (annotate(RUNNING, names.MAX_RUNTIME, None), FIXED),
    "change Kueue's queue": (annotate(RUNNING, "kueue.x-k8s.io/queue-name", field="labels"), FIXED),
    "change Volcano's queue": (annotate(RUNNING, "scheduling.volcano.sh/queue-name"), FIXED),
    "create pinned": (create(spec={**OTHER, **PIN}), "only Berth pins"),
    "pin while gated": (Request("tenant", "PATCH", f"{PODS}/held", {"spec": PIN}), "only Berth pins"),
    "name its own node": (create(1, on=NODE), OWN_NODE),
    "join under another scheduler": (join(names.CLAIM, **OTHER), ONE_POD),
    "join with a node": (join("mine", nodeName=NODE, **OTHER), ONE_POD),
    "join under another entry": (join("mine"), ONE_POD),
    # In a team's namespace two policies refuse such a request, and either may answer.
    "join by reservation": (
        outside(claim_status(UNUSED_CLAIM, reservedFor=[{"resource": "pods", "name": "a", "uid": "a"}])),
        ONE_POD,
    ),
    "delete a claim": (Request("tenant", "DELETE", f"{CLAIMS}/<claim>"), FORGED),
    "delete every claim": (Request("tenant", "DELETE", CLAIMS), FORGED),
    "remove a finalizer": (Request("tenant", "PATCH", f"{CLAIMS}/<claim>", {"metadata": {"finalizers": []}}), FORGED),
    "unprotect a claim in use": (unprotect("in-use"), "its finalizer must stay"),
    "take a claim's name": (Request("tenant", "POST", CLAIMS, claim(UNUSED_CLAIM)), FORGED),
    "allocate Berth's devices": (
        outside(claim_status("berth-own", allocation=allocation(names.DRIVER))),
        "only Berth allocates",
    ),
    "open a namespace to privileged pods": (
        annotate(
            f"/api/v1/namespaces/{TEAM}", "pod-security.kubernetes.io/enforce", "privileged", "scheduler", "labels"
        ),
        "only a namespace's label",
    ),
    "write a neighbour's status": (condition(NEIGHBOUR), OWN_NODE),
    "label its node": (annotate(f"/api/v1/nodes/{NODE}/status", "pool", who="agent", field="labels"), OWN_NODE),
    "delete a neighbour's slice": (Request("agent", "DELETE", f"{SLICES}/{NEIGHBOUR}-gpus"), OWN_NODE),
    "publish for a neighbour": (Request("agent", "POST", SLICES, agent_node("agent-2")[1]), OWN_NODE),
    "delete a pod elsewhere": (Request("agent", "DELETE", f"{PODS}/waiting"), OWN_NODE),
    "act with no node": (condition(NODE, "nodeless agent"), "names no node"),
    "create another's ConfigMap": (config_map("settings"), "berth-tpu-ids-*"),
    "overwrite another's ConfigMap": (config_map("kube-root-ca.crt", "PUT"), "berth-tpu-ids-*"),
    "bind late": (bind("scheduler", {names.TERM: "0"}), "term is over"),
    "bind with no term": (bind("scheduler", {}), "term is over"),
    "pin late": (pin("0"), "term is over"),
}
ALLOWED = {
    **{f"outside Berth, {name}": outside(request) for name, (request, _) in PASSING_BERTH.items()},
    "use CPU without Berth": create(cpu=4, memory="1Gi", spec=OTHER),
    "ask for no GPUs in so many words": limited(names.GPU, "0"),
    "ask for another device": limited("vpc.amazonaws.com/pod-eni"),
    "tolerate another taint": tolerating(key="example.com/spot"),
    "keep one's own pods apart": repelling(),
    "run a DaemonSet": create(cpu=1, who="operator", owners=DAEMON_SET, spec=OTHER),
    "wait at GKE's gate": create(1, spec=GATED),
    "label a GPU pod from before the policies": annotate(f"{PODS}/foreign", "note", field="labels"),
    "preempt a pod with no guarantee": preempt("foreign"),
    "name a pod's group, as Volcano does": annotate(RUNNING, "scheduling.k8s.io/group-name", who="operator"),
    "annotate a running Job": annotate(f"{JOBS}/at-work", "example.com/note"),
    "suspend a running Job": patch_spec(f"{JOBS}/at-work", suspend=True),
    "scale a running Job": patch_spec(f"{JOBS}/at-work", parallelism=2, completions=2),
    "resume a Job": patch_spec(f"{JOBS}/paused", suspend=False),
    "reword a suspended Job": annotate(f"{JOBS}/paused", names.CAPACITY, "borrowed"),
    "scale a PodGroup, as an operator does": patch_spec(f"{GROUPS}/at-work", "operator", minMember=1),
    "edit a PodGroup that waits": patch_spec(f"{GROUPS}/waiting", minMember=1),
    "mark a pod on its node": mark_disrupted("running"),
    **{
        f"write a node's {key}": annotate(f"/api/v1/nodes/{NODE}", key, who="scheduler")
        for key in (*node_changes({}, protect=True), QUARANTINED, SUSPECT)
    },
    **{f"write a pod's {key}": annotate(RUNNING, key, who="scheduler") for key in (*ON_PODS, *SCHEDULERS_OWN)},
    "nominate a node": Request("scheduler", "PATCH", f"{PODS}/waiting/status", {"status": {"nominatedNodeName": NODE}}),
    **{f"tell a pod, as the {who}": event(who, "Pod", "running", TEAM) for who in ("scheduler", "agent")},
    "tell a node": event("agent", "Node", NODE),
    "hand a user down, as a controller does": annotate(f"{PODS}/waiting", names.USER, who="operator"),
    "reschedule a CronJob": patch_spec(CRON_JOB, schedule="0 1 * * *"),
    "evict in this term": evict("scheduler", "running", "?fieldManager=berth-term-1"),
    "annotate a running pod": annotate(RUNNING, "example.com/note"),
    "label a running pod": annotate(RUNNING, "note", field="labels"),
    "reword a pod that waits": annotate(f"{PODS}/waiting", names.CAPACITY, "borrowed"),
    "reword another scheduler's pod": annotate(f"{PODS}/foreign", "kueue.x-k8s.io/queue-name", field="labels"),
    "name a node without Berth": create(on=NODE, spec=OTHER),
    "use a claim of one's own": create(
        spec={"resourceClaims": [{"name": "a", "resourceClaimName": "berth-own"}], **OTHER}
    ),
    "delete a claim of one's own": Request("tenant", "DELETE", f"{CLAIMS}/berth-own"),
    "unprotect a claim that no pod uses": unprotect("berth-own"),
    "label a claim in use": annotate(f"{CLAIMS}/in-use", "note", field="labels"),
    "allocate other devices": claim_status("berth-own", allocation=allocation("example.com")),
    "report a status": Request("controller", "PATCH", f"{RUNNING}/status", {"status": {"message": "well"}}),
    "bind for another scheduler": bind("controller", {}),
    "release a claim": claim_status("<claim>", reservedFor=None, allocation=None),
    "collect a claim": Request("collector", "DELETE", f"{CLAIMS}/<claim>"),
    "write its own status": condition(NODE),
    "delete its own slice": Request("agent", "DELETE", f"{SLICES}/{NODE}-gpus"),
    "delete a pod on its node": Request("agent", "DELETE", RUNNING),
    "reserve TPU worker IDs": config_map("berth-tpu-ids-0"),
    "read a pod after a failed bind": Request("scheduler", "GET", RUNNING),
    "bind in this term": bind("scheduler", {names.TERM: "1"}),
    "pin in this term": pin("1"),
}
