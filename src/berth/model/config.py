"""What an operator can tune in the engine."""

from dataclasses import dataclass

HOLD_AFTER = 600
"""Seconds that a gang waits before room is held for it."""


@dataclass(frozen=True)
class EngineConfig:
    evicts: bool = True
    hold_after: float = HOLD_AFTER
