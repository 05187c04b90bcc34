"""The objects from which the API server fills in a new pod. Only `berth plan` has to do that itself."""

from typing import ClassVar

from msgspec import field

from berth.translate.objects.core import Kind, Object, Part, Toleration


class Limit(Part):
    type: str = ""
    default: dict[str, str] = {}
    default_request: dict[str, str] = {}
    max: dict[str, str] = {}
    min: dict[str, str] = {}
    max_limit_request_ratio: dict[str, str] = {}


class LimitRangeSpec(Part):
    limits: list[Limit] = []


class LimitRange(Object):
    KIND: ClassVar = "LimitRange"

    spec: LimitRangeSpec = field(default_factory=LimitRangeSpec)


class Overhead(Part):
    pod_fixed: dict[str, str] = {}


class RuntimeScheduling(Part):
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []


class RuntimeClass(Object):
    KIND: ClassVar = "RuntimeClass"

    overhead: Overhead = field(default_factory=Overhead)
    scheduling: RuntimeScheduling = field(default_factory=RuntimeScheduling)


KINDS = (Kind(LimitRange, "v1", "limitranges"), Kind(RuntimeClass, "node.k8s.io/v1", "runtimeclasses", False))
