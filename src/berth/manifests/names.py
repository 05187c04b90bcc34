"""The names that Berth reads from, and writes to, Kubernetes objects."""

SCHEDULER = "berth"
DRIVER = "gpu.berth.dev"
GPU = "nvidia.com/gpu"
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

GPUS = "berth.dev/gpus"
GPUS_CHOSEN_BY = "berth.dev/gpus-chosen-by"

GPU_TOPOLOGY = "berth.dev/gpu-topology"
