"""ResourceClaims, their templates, DeviceClasses and DeviceTaintRules. `translate.dra` reads their specs."""

from typing import Any, ClassVar

import msgspec

from berth.model.errors import BadInput, located, quoted
from berth.model.quantity import MIB, parse_quantity
from berth.translate.objects import names
from berth.translate.objects.core import Condition, Metadata, NodeTerms, Object, Part


class Result(Part):
    request: str = ""
    driver: str = ""
    pool: str = ""
    device: str = ""
    admin_access: bool = False
    share_id: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, str] = {}
    binding_conditions: list[str] = []
    binding_failure_conditions: list[str] = []


class Opaque(Part):
    driver: str = ""
    parameters: Any = None


class Config(Part):
    requests: list[str] = []
    opaque: Opaque | None = None


class Devices(Part):
    results: list[Result] = []
    config: list[Config] = []


class Allocation(Part):
    devices: Devices = msgspec.field(default_factory=Devices)
    node_selector: NodeTerms | None = None
    allocation_timestamp: str | None = None


class Consumer(Part):
    uid: str = ""
    name: str = ""


class DeviceStatus(Part):
    driver: str = ""
    pool: str = ""
    device: str = ""
    share_id: str | None = msgspec.field(default=None, name="shareID")
    conditions: list[Condition] = []


class ClaimStatus(Part):
    allocation: Allocation | None = None
    reserved_for: list[Consumer] = []
    devices: list[DeviceStatus] = []


class ResourceClaim(Object):
    KIND: ClassVar = "ResourceClaim"

    status: ClaimStatus = msgspec.field(default_factory=ClaimStatus)
    spec: dict[str, Any] = {}
    """Nothing is skipped, since a field that Berth does not know must be refused."""

    @property
    def devices(self) -> Devices:
        return self.status.allocation.devices if self.status.allocation else Devices()

    @property
    def results(self) -> list[Result]:
        """The results that take up one of the agent's devices. Admin access is for monitors, which take nothing."""
        return [each for each in self.devices.results if each.driver == names.DRIVER and not each.admin_access]

    def share(self, request: str) -> int:
        """Bytes on each of the request's devices, or 0 for whole devices."""
        # An allocator that chose among alternatives writes request/alternative.
        spellings = {request, request.partition("/")[0]}
        # A class's configuration comes before the claim's own, which overrides it.
        for config in reversed(self.devices.config):
            match config.opaque:
                case Opaque(names.DRIVER, {"memory": size}) if not config.requests or spellings & {*config.requests}:
                    with located("parameters.memory"):
                        if (share := parse_quantity("memory", str(size))) < MIB:
                            raise BadInput(f"{quoted(str(size))} will not do; give from 1Mi")
                    return share
        return 0


class TemplateSpec(Part):
    metadata: Metadata = msgspec.field(default_factory=Metadata)
    spec: dict[str, Any] = {}


class ResourceClaimTemplate(Object):
    KIND: ClassVar = "ResourceClaimTemplate"

    spec: TemplateSpec = msgspec.field(default_factory=TemplateSpec)


class DeviceClass(Object):
    KIND: ClassVar = "DeviceClass"

    spec: dict[str, Any] = {}


class DeviceTaintRule(Object):
    KIND: ClassVar = "DeviceTaintRule"

    spec: dict[str, Any] = {}
