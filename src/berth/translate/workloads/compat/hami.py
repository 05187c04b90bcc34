"""HAMi: GPU memory as a resource, and device filters."""

from berth.translate.objects import names
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field

_MEMORY, _PERCENT, _CORES = "nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores"
_PRIORITY = "nvidia.com/priority"
RESOURCES = (_MEMORY, _PERCENT, _CORES, _PRIORITY)
PREFIXES = ("hami.io/", "nvidia.com/use-", "nvidia.com/nouse-", "nvidia.com/numa-bind", "nvidia.com/vgpu-mode")
RECORDS = tuple(
    f"hami.io/{key}"
    for key in (
        "bind-phase",
        "bind-time",
        "vgpu-node",
        "vgpu-time",
        "vgpu-devices-allocated",
        "vgpu-devices-to-allocate",
    )
)


def read(pod: PodContext) -> None:
    read_share(pod, names.GPU, _MEMORY, _PERCENT, _CORES)
    if types := pod.annotation("nvidia.com/use-gputype"):
        pod.annotate(types, gpu_types=types.types())
    for key in ("nouse-gputype", "use-gpuuuid", "nouse-gpuuuid"):
        pod.refuse(pod.annotation(f"nvidia.com/{key}"))
    read_mode(pod, pod.annotation("nvidia.com/vgpu-mode"))
    numa = pod.annotation("nvidia.com/numa-bind")
    if numa.text.lower() in ("true", "t", "1") and pod.requests.get(names.GPU, 0) > 1:
        pod.refuse(numa)
    for key in ("node-scheduler-policy", "gpu-scheduler-policy"):
        pod.ignore(pod.annotation(f"hami.io/{key}"), "Berth has one way of packing")
    for source in pod.resources(_PRIORITY).values():
        pod.ignore(source, "use priorityClassName")


def read_mode(pod: PodContext, mode: Field) -> None:
    if mode.text == "mig":
        pod.refuse(mode)
    else:
        pod.ignore(mode, "a share is counted, not enforced")


def read_share(pod: PodContext, count: str, memory: str, percent: str = "", cores: str = "") -> None:
    """Volcano's vGPUs are HAMi's, under other names."""
    by_size, by_percent, by_cores = map(pod.resources, (memory, percent, cores))
    sizes = {each.mib(): each for each in by_size.values()}
    parts = {each.part(100): each for name, each in by_percent.items() if name not in by_size}
    for name in sorted(by_percent.keys() & by_size.keys()):
        pod.ignore(by_percent[name], f"{memory} comes first")
    users = {name for name, each in pod.resources(count).items() if each.text != "0"}
    if users - by_size.keys() - by_percent.keys():
        for source in (*sizes.values(), *parts.values()):
            pod.ignore(source, "another container asks for whole GPUs, so all get whole ones")
    elif sharing := by_size | by_percent | {name: each for name, each in by_cores.items() if each.text != "0"}:
        container, source = next(iter(sharing.items()))
        _take_the_largest(pod, sizes, parts)
        if not sizes and not parts:
            pod.one_card_at_least(source)
        if not users and container != pod.pod.spec.containers[0].name:  # With no count, it asks for one card.
            pod.annotate(source, gpu_container=container)
    for source in by_cores.values():
        pod.ignore(source, "Berth does not divide compute")


def _take_the_largest(pod: PodContext, sizes: dict[int, Field], parts: dict[int, Field]) -> None:
    if sizes:
        pod.annotate(sizes[max(sizes)], gpu_memory=max(sizes))
    if parts:
        pod.share(parts[max(parts)], max(parts))
    for shares in (sizes, parts):
        if len(shares) > 1:
            pod.ignore(shares[min(shares)], "every container gets the largest share that any asks for")
