"""What a researcher asks `berth submit` for, checked before anything is sent."""

import random
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from berth.model.errors import BadInput, located, quoted, suggestion
from berth.model.quantity import format_quantity, parse_quantity, parse_size
from berth.translate.nodes.tpu_shapes import SliceType, parse_slice_type
from berth.translate.nodes.vendors import vendor_of
from berth.translate.objects import names
from berth.translate.status.dependencies import Dependency
from berth.translate.workloads.spec.annotations import MAX_PODS, read_annotations

_LONGEST_LABEL = 63
_NAME = r"[a-z0-9](?:[a-z0-9.-]{0,251}[a-z0-9])?"
_CHIPS_PER_HOST = 4
_ONE_OR_TWO_HOSTS = "2x4"
"""The one topology that comes both as two hosts of four chips and as one of eight."""

_GKE_GPUS = {
    "l4": ("L4", "nvidia-l4"),
    "a100-40gb": ("A100-40GB,tesla-a100", "nvidia-tesla-a100"),
    "a100-80gb": ("A100-80GB", "nvidia-a100-80gb"),
    "h100-80gb": ("H100-80GB", "nvidia-h100-80gb"),
    "h100-mega-80gb": ("H100-80GB", "nvidia-h100-mega-80gb"),
    "h200-141gb": ("H200", "nvidia-h200-141gb"),
    "b200": ("B200", "nvidia-b200"),
    "gb200": ("GB200", "nvidia-gb200"),
}
"""From xpk's name for a GPU to Berth's GPU type and GKE's accelerator label."""


class Devices(NamedTuple):
    """The accelerators of a job, and how many pods they come to."""

    pods: int = 1
    gpus: int = 0
    """For each pod."""
    gpu_type: str | None = None
    gke_accelerator: str = ""
    tpu: SliceType | None = None
    slices: int = 1
    resource: str = names.GPU
    """What `gpus` counts."""

    @property
    def chips(self) -> int:
        """For each pod."""
        return self.tpu.chips * self.slices // self.pods if self.tpu else 0


class Mount(NamedTuple):
    claim: str
    path: str
    read_only: bool


class Array(NamedTuple):
    size: int
    at_once: int


@dataclass(frozen=True)
class Order:
    name: str
    image: str
    command: list[str]
    devices: Devices
    annotations: dict[str, str] = field(default_factory=dict)
    """Berth's annotations."""
    requests: dict[str, str] = field(default_factory=dict)
    default_requests: dict[str, str] = field(default_factory=dict)
    """For what `requests` leaves out."""
    resources: dict[str, str] = field(default_factory=dict)
    claims: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: list[str] = field(default_factory=list)
    workdir: bytes = field(default=b"", repr=False)
    """A gzipped tar archive."""
    mounts: list[Mount] = field(default_factory=list)
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[tuple[str, str | None]] = field(default_factory=list)
    excluded_nodes: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    array: Array | None = None
    after: list[Dependency] = field(default_factory=list)
    priority: str | None = None
    service_account: str | None = None
    pull_secret: str | None = None
    max_restarts: int = 0
    restart_codes: list[int] = field(default_factory=list)
    grace_seconds: int | None = None
    ttl_seconds: int | None = None
    waits_for_nodes: bool = False
    restricted: bool = False
    """Whether its pods must meet Pod Security's standard of that name."""

    def __post_init__(self) -> None:
        # The name is the Service's, and with a rank appended it is each pod's hostname.
        check_name(self.name, _LONGEST_LABEL - len(f"-{(self.array.size if self.array else self.devices.pods) - 1}"))
        if not re.fullmatch(r"[A-Za-z0-9][\w.:/@\[\]-]*", self.image, re.ASCII) or "://" in self.image:
            raise BadInput(f"--image: {quoted(self.image)} is not an image; write it like example.com/team/train:v1")
        values = {f"the value of {name}": value for name, value in self.env.items()}
        for what, text in ({quoted(each): each for each in self.command} | values).items():
            if re.search("[\ud800-\udfff]", text):
                raise BadInput(f"{what} is not UTF-8, and Kubernetes takes nothing else; encode it")
        if self.array and self.devices.pods > 1:
            raise BadInput("each run of --array is one pod; for runs of several nodes, submit a job for each")
        if any(each.name == self.name for each in self.after):
            raise BadInput("--after: a job cannot follow itself; give this one another name")
        if self.restart_codes and not self.max_restarts:
            raise BadInput("--restart-on-exit-codes needs --max-restarts; add how many")
        self._check_devices()

    def _check_devices(self) -> None:
        devices, annotations = self.devices, self.annotations
        counted = vendor_of(names.TPU if devices.tpu else devices.resource) if devices.gpus or devices.tpu else None
        if twice := next((name for name in self.resources if counted and vendor_of(name) is counted), None):
            raise BadInput(f"--resource: {twice} counts devices that this job already asks for; leave one out")
        about_gpus = [key for key in (names.GPU_MEMORY, names.GPU_TYPE, names.GPU_LINK) if key in annotations]
        if names.SKU in annotations:
            if devices.gpus or devices.tpu or self.requests or names.GPU_MEMORY in annotations:
                raise BadInput("--sku sets the GPUs, CPU and memory; leave those out, and for more use --sku-count")
        elif names.SKU_COUNT in annotations:
            raise BadInput("--sku-count needs --sku; add the name of a SKU")
        elif about_gpus and devices.tpu:
            raise BadInput(f"{flag_of(about_gpus[0])} is for GPUs, and this job is on TPUs; leave one out")
        elif about_gpus and not devices.gpus and names.GPU_MEMORY not in annotations:
            raise BadInput(f"{flag_of(about_gpus[0])} needs GPUs; add --gpus")


def check_name(name: str, longest: int) -> None:
    if len(name) > longest or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        fix = _as_name(name, longest) or "train"
        raise BadInput(
            f"{quoted(name)} cannot name this job; use at most {longest} lower-case letters, digits and hyphens, "
            f"starting with a letter, such as {quoted(fix)}"
        )


def title_of(program: list[str], image: str) -> str:
    """What a job is about: its script, or else its image."""
    scripts = (found[1] for word in program if (found := re.search(r"([\w-]+)\.(?:py|sh)\b", word)))
    return next(scripts, None) or re.split("[:@]", image.rpartition("/")[2])[0]


def generated_name(title: str) -> str:
    stem = _as_name(title, 30) or "job"
    return f"{stem}-{''.join(random.choices('bcdfghjklmnpqrstvwxz2456789', k=5))}"  # Kubernetes' own letters.


def flag_of(annotation: str) -> str:
    return f"--{annotation.removeprefix(names.PREFIX)}"


def read_devices(
    *, gpus: int | None, nodes: int | None, gpu_type: str | None, device_type: str | None, slices: int | None
) -> Devices:
    """`device_type` is xpk's: a TPU slice such as `v5p-128`, or a node's GPUs such as `h100-80gb-8`."""
    if device_type is None:
        devices = Devices(nodes or 1, gpus or 0, gpu_type)
    elif gpus is not None or gpu_type is not None:
        raise BadInput(f"{quoted(device_type)} says which devices and how many; leave out --gpus and --gpu-type")
    elif re.match(r"\s*(v[0-9]|tpu)", device_type, re.IGNORECASE):
        devices = _on_tpus(device_type, slices or 1, nodes)
        if nodes not in (None, 1, devices.pods):
            raise BadInput(f"--nodes: {device_type} comes to {devices.pods}; leave it out, or use --num-slices")
    else:
        devices = _on_gke_gpus(device_type, nodes or 1)
    if (slices or 1) > 1 and not devices.tpu:
        raise BadInput("--num-slices is for TPUs; add --tpu-type, or use --nodes")
    if devices.pods > MAX_PODS:
        raise BadInput(f"this comes to {devices.pods} pods; ask for at most {MAX_PODS}")
    return devices


def _on_tpus(name: str, slices: int, nodes: int | None) -> Devices:
    with located("--tpu-type"):
        tpu = parse_slice_type(name)
    on_one_host = nodes == 1 and tpu.topologies[0] == _ONE_OR_TWO_HOSTS
    return Devices(slices * (1 if on_one_host else max(1, tpu.chips // _CHIPS_PER_HOST)), tpu=tpu, slices=slices)


def _on_gke_gpus(name: str, nodes: int) -> Devices:
    model, _, count = name.strip().lower().rpartition("-")
    if model not in _GKE_GPUS or count not in ("1", "2", "4", "8", "16"):
        known = (f"{each}-{4 if each == 'gb200' else 8}" for each in _GKE_GPUS)
        raise BadInput(f"{quoted(name)} is neither a TPU type such as v5p-128 nor a GPU one; {suggestion(name, known)}")
    return Devices(nodes, int(count), *_GKE_GPUS[model])


def checked_annotations(given: dict[str, str | None]) -> dict[str, str]:
    """Those that were given, read as the scheduler will read them."""
    annotations = {key: text.strip() for key, text in given.items() if text is not None}
    for key, text in annotations.items():
        # A label's key may be a level that only this cluster has. The webhook knows.
        if key in (names.REQUIRE_TOPOLOGY, names.PREFER_TOPOLOGY) and re.fullmatch(r"[a-z0-9.-]+/[\w.-]+", text):
            continue
        try:
            read_annotations({key: text}, None)
        except BadInput as error:
            cause = str(error).removeprefix(f"metadata.annotations[{key}]")
            raise BadInput(flag_of(key) + cause.replace("name the label in --levels", "a node label's key")) from None
    return annotations


def read_requests(cpu: str | None, memory: str | None) -> dict[str, str]:
    requests = {}
    if cpu is not None:
        with located("--cpu"):
            requests["cpu"] = format_quantity("cpu", parse_quantity("cpu", cpu))
    if memory is not None:
        with located("--memory"):
            requests["memory"] = format_quantity("memory", parse_size(memory))
    return requests


def read_mount(text: str) -> Mount:
    if not (match := re.fullmatch(r"([a-z0-9][a-z0-9.-]*):(/[^:]*)(?::(ro|rw))?", text)):
        raise BadInput(f"--volume: {quoted(text)} will not do; name a PersistentVolumeClaim, as in datasets:/data:ro")
    return Mount(match[1], match[2], match[3] == "ro")


def read_node_selector(texts: list[str]) -> dict[str, str]:
    labels = {}
    for text in (each.strip() for listed in texts for each in listed.split(",")):
        if not (match := re.fullmatch(r"([\w./-]+)=([\w.-]*)", text, re.ASCII)):
            raise BadInput(f"--node-selector: {quoted(text)} will not do; write it like pool=training")
        labels[match[1]] = match[2]
    return labels


def read_exit_codes(text: str | None) -> list[int]:
    codes = [] if text is None else [each.strip() for each in text.split(",")]
    if not all(re.fullmatch(r"[0-9]{1,3}", each) and 0 < int(each) < 256 for each in codes):
        raise BadInput(f"--restart-on-exit-codes: {quoted(text or '')} will not do; list codes from 1 to 255: 42,137")
    return sorted(set(map(int, codes)))


def read_names(flag: str, texts: list[str] | None) -> list[str]:
    """Of Kubernetes objects. Each text may have several, with commas."""
    found = [each.strip() for listed in texts or () for each in listed.split(",")]
    for position, name in enumerate(found, 1):
        if not re.fullmatch(_NAME, name):
            # Someone may take --secret for a place to put the secret itself.
            what = f"{flag} number {position}" if flag == "--secret" else f"{flag}: {quoted(name)}"
            raise BadInput(f"{what} is not an object's name, which has lower-case letters, digits, dots and hyphens")
    return list(dict.fromkeys(found))


def read_dependencies(texts: list[str] | None) -> list[Dependency]:
    return list(map(Dependency, read_names("--after", [each.removeprefix("job/") for each in texts or ()])))


def read_tolerations(texts: list[str] | None) -> list[tuple[str, str | None]]:
    """A key without a value is tolerated whatever its value."""
    tolerations: list[tuple[str, str | None]] = []
    for text in texts or ():
        if not (match := re.fullmatch(r"([\w./-]+)(?:=([\w.-]*))?", text, re.ASCII)):
            raise BadInput(f"--toleration: {quoted(text)} will not do; write it like spot or pool=training")
        tolerations.append((match[1], match[2]))
    return tolerations


def read_resources(texts: list[str] | None) -> dict[str, str]:
    resources = {}
    for text in texts or ():
        name, equals, amount = text.partition("=")
        if name in ("cpu", "memory"):
            raise BadInput(f"--resource: for {name}, use --{name}")
        if not equals or not re.fullmatch(r"[\w./-]+", name, re.ASCII):
            raise BadInput(f"--resource: {quoted(text)} will not do; write it like vpc.amazonaws.com/efa=32")
        with located(f"--resource {name}"):
            parse_quantity(name, amount)
        resources[name] = amount.strip()  # As typed, so that half a device is refused and not rounded.
    return resources


def read_array(text: str | None) -> Array | None:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9][0-9]{0,8})(?:%([1-9][0-9]{0,8}))?", text)
    if not match or (size := int(match[1])) > MAX_PODS:
        raise BadInput(
            f"--array: {quoted(text)} will not do; write how many runs, up to {MAX_PODS}, "
            "and after % how many at once: 20 or 20%5. They are numbered from 0"
        )
    return Array(size, min(size, int(match[2] or size)))


def _as_name(text: str, longest: int) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")[:longest].rstrip("-")
