"""Which Xids take a card out of service, by the immediate action that NVIDIA's catalogue gives for each."""

from dataclasses import dataclass

_IGNORE = {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
_RESTART_APPLICATION = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94),
    *range(96, 106),
    *range(126, 136),
    139,
}
_CAUSED_BY_PROGRAMS = {45, 109}
"""45 is the clean-up after a program or another Xid. The catalogue resets a card for 109, a context switch that
timed out, but any program can cause one, and NVIDIA's device plugin ignores it too."""

_DRIVER_DECIDES = {*range(144, 151), 154}
"""NVLink 5's errors, of which only some are fatal, and the notice that the card's recovery action has changed."""

_HARMLESS = _IGNORE | _RESTART_APPLICATION | _CAUSED_BY_PROGRAMS


@dataclass(frozen=True, slots=True)
class XidRules:
    """An administrator's exceptions to the catalogue."""

    ignored: frozenset[int] = frozenset()
    fatal: frozenset[int] = frozenset()

    def is_fatal(self, xid: int, driver_gives_action: bool) -> bool:
        """One that the catalogue does not know is fatal."""
        if xid in self.fatal or xid in self.ignored:
            return xid in self.fatal
        return xid not in _HARMLESS and not (driver_gives_action and xid in _DRIVER_DECIDES)
