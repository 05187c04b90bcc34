"""Keeps the engine's maintenance windows in step, and finds the running gangs that one will interrupt."""

from math import inf
from typing import NamedTuple

from berth.engine.cycle.avoided_nodes import LOOKAHEAD
from berth.engine.cycle.maintenance import is_interruptible
from berth.engine.engine import Engine
from berth.model.quantity import format_time
from berth.translate.objects.core import Object
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.tenants.dates import read_window


class Interruption(NamedTuple):
    start: float
    window: str
    node: str

    def __str__(self) -> str:
        return (
            f"Node {self.node} is in the maintenance window {self.window} from {format_time(self.start)}. "
            "If its gang still runs then, it will be requeued."
        )


class WindowCache:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.items: dict[str, MaintenanceWindow] = {}

    def put(self, item: Object) -> None:
        """A bad edit leaves the last good spec in force."""
        assert isinstance(item, MaintenanceWindow)
        self.items[item.metadata.name] = item
        self._engine.put_window(item.metadata.name, read_window(item))

    def drop(self, item: Object) -> None:
        self.items.pop(item.metadata.name, None)
        self._engine.put_window(item.metadata.name, None)

    def objects(self, kind: type[Object]) -> list[MaintenanceWindow]:
        return list(self.items.values())

    def interruptions(self) -> dict[str, Interruption]:
        """By gang, the first window that it may still be running at."""
        engine, found = self._engine, dict[str, Interruption]()
        for start, name in sorted((window.opens(engine.now), name) for name, window in engine.windows.items()):
            nodes = filter(engine.windows[name].selects, engine.nodes.values()) if engine.now < start < inf else ()
            for pod in filter(is_interruptible, (pod for node in nodes for pod in engine.assignments_on(node.name))):
                if start < (pod.ends if pod.ends < inf else engine.now + LOOKAHEAD):
                    found.setdefault(pod.gang or "", Interruption(start, name, pod.node))
        return found if engine.config.evicts else {}
