"""How a cluster's objects are to be read."""

from dataclasses import dataclass

from berth.model.config import HOLD_AFTER, EngineConfig
from berth.model.node_rules import Requirement
from berth.model.topology import Level
from berth.translate.objects import names


@dataclass(frozen=True)
class Settings:
    levels: tuple[Level, ...] | None = None
    """Detected from node labels, unless given."""
    node_selector: tuple[Requirement, ...] = ()
    offline: bool = False
    """The objects come from files alone. `berth.cache.source` has all that this changes."""
    evicts: bool = True
    hold_after: float = HOLD_AFTER
    repair_within: float = 600
    scheduler_names: frozenset[str] = frozenset({names.SCHEDULER})
    gke_gate: bool = False
    pin_timeout: float = 120
    agent_nodes: tuple[Requirement, ...] = ()
    """Selects the nodes that run the agent, including those that an autoscaler has yet to add."""

    @property
    def engine_config(self) -> EngineConfig:
        return EngineConfig(self.evicts, self.hold_after)
