"""The fields of resource.k8s.io that Berth honours. Any other could change what may be allocated, and is an error."""

from typing import Any, Literal

import msgspec

from berth.translate.objects.core import NodeTerms, Part


class _Known(Part, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Attribute(_Known):
    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")
    string: str | None = None
    version: str | None = None


class ValidRange(_Known):
    min: str = "0"
    max: str | None = None
    step: str | None = None


class RequestPolicy(_Known):
    default: str | None = None
    valid_values: list[str] = []
    valid_range: ValidRange | None = None


class Capacity(_Known):
    value: str
    request_policy: RequestPolicy | None = None


class Counter(_Known):
    value: str


class CounterSet(_Known):
    name: str
    counters: dict[str, Counter] = {}


class CounterUse(_Known):
    counter_set: str
    counters: dict[str, Counter] = {}


class Taint(_Known):
    key: str
    effect: str
    value: str = ""
    time_added: Any = None


class _Located(_Known, kw_only=True):
    node_name: str = ""
    node_selector: NodeTerms | None = None
    all_nodes: bool = False


class Device(_Located):
    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    consumes_counters: list[CounterUse] = []
    taints: list[Taint] = []
    binds_to_node: bool = False
    binding_conditions: list[str] = []
    binding_failure_conditions: list[str] = []
    allow_multiple_allocations: bool = False


class Pool(Part):
    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class Slice(_Located):
    driver: str
    pool: Pool
    devices: list[dict[str, Any]] = []
    """Each is read by itself, so that one with an unknown field does not hide the others."""
    per_device_node_selection: bool = False
    shared_counters: list[CounterSet] = []


class TaintSelector(_Known):
    driver: str | None = None
    pool: str | None = None
    device: str | None = None


class TaintRule(_Known):
    taint: Taint
    device_selector: TaintSelector | None = None


class Cel(_Known):
    expression: str


class Selector(_Known):
    cel: Cel


class Opaque(_Known):
    driver: str
    parameters: Any


class Config(_Known):
    opaque: Opaque
    requests: list[str] = []


class Class(_Known):
    selectors: list[Selector] = []
    config: list[Config] = []
    extended_resource_name: str = ""


class Toleration(_Known):
    key: str = ""
    operator: Literal["", "Equal", "Exists"] = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None


class CapacityRequests(_Known):
    requests: dict[str, str] = {}


class Wanted(_Known, kw_only=True):
    device_class_name: str
    selectors: list[Selector] = []
    allocation_mode: str = ""
    count: int | None = None
    tolerations: list[Toleration] = []
    capacity: CapacityRequests | None = None


class Exactly(Wanted):
    admin_access: bool = False


class Alternative(Wanted):
    name: str


class Request(_Known):
    name: str
    exactly: Exactly | None = None
    first_available: list[Alternative] = []


class Constraint(_Known):
    requests: list[str] = []
    match_attribute: str = ""
    distinct_attribute: str = ""


class Devices(_Known):
    requests: list[Request] = []
    constraints: list[Constraint] = []
    config: list[Config] = []


class Claim(_Known):
    devices: Devices = msgspec.field(default_factory=Devices)
