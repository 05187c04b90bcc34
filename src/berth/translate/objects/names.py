"""The names that Berth reads from, and writes to, Kubernetes objects."""

SCHEDULER = "berth"
DRIVER = "gpu.berth.dev"
GPU = "nvidia.com/gpu"
TPU = "google.com/tpu"
COMPLETION_INDEX = "batch.kubernetes.io/job-completion-index"

PREFIX = "berth.dev/"
GANG = "berth.dev/gang"
GANG_SIZE = "berth.dev/gang-size"
RANK = "berth.dev/rank"
REQUIRE_TOPOLOGY = "berth.dev/require-topology"
PREFER_TOPOLOGY = "berth.dev/prefer-topology"
GPU_LINK = "berth.dev/gpu-link"
GPU_TYPE = "berth.dev/gpu-type"
GPU_MEMORY = "berth.dev/gpu-memory"
SKU = "berth.dev/sku"
SKU_COUNT = "berth.dev/sku-count"
VIRTUAL_CLUSTER = "berth.dev/virtual-cluster"
CAPACITY = "berth.dev/capacity"
MAX_RUNTIME = "berth.dev/max-runtime"
RESTART = "berth.dev/restart"
MIXED_GPU_TYPES = "berth.dev/mixed-gpu-types"
USER = "berth.dev/user"

GPUS = "berth.dev/gpus"
GPUS_CHOSEN_BY = "berth.dev/gpus-chosen-by"
STANDING = "berth.dev/standing"
SKU_APPLIED = "berth.dev/sku-applied"
REQUEUED_FOR = "berth.dev/requeued-for"
IGNORED = "berth.dev/ignored"
DOMAINS = "berth.dev/domains"
WEAKEST_LINK = "berth.dev/weakest-link"
TERM = "berth.dev/term"
PLACED = "berth.dev/placed"
TERMS = "scheduler.berth.dev/placed-as"

# On workloads. Their pods inherit `berth.dev/` annotations, and an earlier release would refuse those it does not know.
ENDED = "scheduler.berth.dev/ended"
WAITS_FOR_QUOTA = "scheduler.berth.dev/waits-for-quota"
RESUME_WITH = "scheduler.berth.dev/resume-with"
RESTARTS = "scheduler.berth.dev/restarts"
LAST_FAILURE = "scheduler.berth.dev/last-failure"
STARTED = "scheduler.berth.dev/started"
AFTER = "scheduler.berth.dev/after"
LAST_LINES = "scheduler.berth.dev/last-lines"

# On pods, for history.
RUN = "scheduler.berth.dev/run"
STANDING_SINCE = "scheduler.berth.dev/standing-since"
EVICTED = "scheduler.berth.dev/evicted"

MAINTENANCE_AT = "scheduler.berth.dev/maintenance-at"
"""On a running pod: when a maintenance window will requeue its gang."""

SUMMARY_NAMESPACE = "scheduler.berth.dev/summary-namespace"
"""On the Lease: where its holder keeps the summary."""

DELETED_IN_TERM = "scheduler.berth.dev/deleted-in-term"
"""On a pod that the leader is about to delete."""

PINNED = "berth.dev/pinned"
"""In the node affinity of a pod that came through GKE's gate. No node has this label."""

GPU_TOPOLOGY = "berth.dev/gpu-topology"
SHARE_ENFORCEMENT = "berth.dev/share-enforcement"

CLAIM = "berth-gpus"
"""The name, in a pod's spec.resourceClaims, of the claim for its GPUs."""

AGENT_CONDITION = "BerthAgentOffersGPUs"
"""On a Node. It outlasts the ResourceSlice, which the kubelet deletes whenever it or the agent restarts."""

VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"
REPLICA_INDEX = "training.kubeflow.org/replica-index"

SIZE_VARIABLES = frozenset(
    {"WORLD_SIZE", "NNODES", "PET_NNODES", "NUM_NODES", "PADDLE_TRAINERS_NUM", "DMLC_NUM_WORKER"}
)
PEER_VARIABLES = SIZE_VARIABLES | {
    *("RANK", "NODE_RANK", "PET_NODE_RANK", "MASTER_ADDR", "PET_MASTER_ADDR", "PET_RDZV_ENDPOINT"),
    *("TF_CONFIG", "COORDINATOR_ADDRESS", "JAX_COORDINATOR_ADDRESS", "TPU_WORKER_HOSTNAMES"),
}
"""How the frameworks for distributed training tell a process about the others."""

DISRUPTION_TARGET = "DisruptionTarget"
"""The condition of a pod that is ended through no fault of its own, as by a drain."""

LOST_POD = "BerthLostPod"
"""The condition of a Kubeflow job that was kept from failing for a disrupted pod. It outlasts that pod."""

TEAM_LABEL = "scheduler.berth.dev/team"
"""On a namespace: a virtual cluster that lists it."""

CERTIFICATE_EXPIRES = "berth.dev/certificate-expires"
"""On the webhook's two configurations."""

JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
"""A Job counts the end of a pod only if the pod has this."""

ENDED_BY_AGENT = "BerthAgentEndsPod"
"""The condition of a pod that the agent is about to delete, for history. Its reason is one of these."""
OVER_SHARE, HOST_MEMORY, DRIVER_UPGRADE = "OverGPUShare", "HostMemoryShortage", "DriverUpgrade"


def job_labels(job: str) -> dict[str, str]:
    """What the Job controller puts on each pod."""
    return {"job-name": job, "batch.kubernetes.io/job-name": job}
