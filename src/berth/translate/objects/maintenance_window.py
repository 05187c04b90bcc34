"""The fields of a MaintenanceWindow."""

from typing import ClassVar

from msgspec import field

from berth.translate.objects.core import Object
from berth.translate.objects.virtual_cluster import Strict


class MaintenanceWindowSpec(Strict):
    node_selector: dict[str, str] = {}
    start: str = ""
    duration: str = ""
    every: str = ""


class MaintenanceWindow(Object):
    KIND: ClassVar = "MaintenanceWindow"

    spec: MaintenanceWindowSpec = field(default_factory=MaintenanceWindowSpec)
