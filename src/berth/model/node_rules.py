"""The rules by which a pod accepts a node, and a node a pod."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

NODE_NAME = ""
"""Stands for the node's name where a requirement has a label key. No label can have this key."""

Operator: TypeAlias = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]


class Requirement(NamedTuple):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def allows(self, value: str | None) -> bool:
        """Whether a label with this value, or None for no such label, passes."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or not is_integer(value):
            return False
        return int(value) > int(self.values[0]) if self.operator == "Gt" else int(value) < int(self.values[0])


def is_integer(text: str) -> bool:
    return re.fullmatch(r"[+-]?[0-9]{1,19}", text) is not None


def is_plain_integer(text: str) -> bool:
    """Tolerations are stricter than node affinity: 64 bits, with no plus sign and no leading zero."""
    return is_integer(text) and str(int(text)) == text and -(2**63) <= int(text) < 2**63


class Taint(NamedTuple):
    key: str
    value: str = ""
    effect: str = "NoSchedule"


CORDON = Taint("node.kubernetes.io/unschedulable")
QUARANTINE = Taint("berth.dev/quarantine", effect="")
MAINTENANCE = Taint("berth.dev/maintenance", effect="")
"""No real taint lacks an effect. Nothing tolerates these two."""


class Toleration(NamedTuple):
    key: str = ""
    """Empty for every key."""
    value: str | None = None
    """None for every value."""
    effect: str = ""
    """Empty for every effect."""
    operator: str = "Equal"
    """Or `Gt` or `Lt`, for a taint whose number is above or below `value`."""

    def tolerates(self, taint: Taint) -> bool:
        return self.key in ("", taint.key) and self.effect in ("", taint.effect) and self._accepts(taint.value)

    def _accepts(self, value: str) -> bool:
        if self.value is None or self.operator == "Equal":
            return self.value in (None, value)
        if not is_plain_integer(value):
            return False
        return int(value) > int(self.value) if self.operator == "Gt" else int(value) < int(self.value)


class DerivedNodeRule(NamedTuple):
    """A rule that follows from something else, such as where a pod's volume is."""

    title: str
    alternatives: tuple[tuple[Requirement, ...], ...]


@dataclass(frozen=True, slots=True)
class NodeRules:
    selector: tuple[Requirement, ...] = ()
    affinity: tuple[tuple[Requirement, ...], ...] | None = None
    """Alternatives, each of which must hold in full. None accepts every node; no alternatives accept none."""
    tolerations: tuple[Toleration, ...] = ()
    demands: tuple[DerivedNodeRule, ...] = ()

    def tolerates(self, taint: Taint) -> bool:
        return bool(taint.effect) and any(toleration.tolerates(taint) for toleration in self.tolerations)


ANY_ADDRESS = "0.0.0.0"


class Port(NamedTuple):
    number: int
    protocol: str = "TCP"
    address: str = ANY_ADDRESS

    def clashes(self, other: "Port") -> bool:
        return (self.number, self.protocol) == (other.number, other.protocol) and (
            self.address == other.address or ANY_ADDRESS in (self.address, other.address)
        )
