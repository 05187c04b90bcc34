"""The nodes on which each gang has lately failed."""

_MEMORY_SECONDS = 1800


class Failures:
    """Records expire by age and not with a gang's pods, since a gang that restarts has no pods for a moment."""

    def __init__(self) -> None:
        self._failures: dict[str, dict[str, float]] = {}
        """By gang and node, when each is forgotten. The gang that failed longest ago is first."""

    def add(self, gang: str, node: str, now: float) -> None:
        failures = self._failures
        while failures and max(failures[oldest := next(iter(failures))].values()) <= now:
            del failures[oldest]
        failures[gang] = failures.pop(gang, {}) | {node: now + _MEMORY_SECONDS}

    def nodes(self, gang: str, now: float) -> list[str]:
        return [node for node, until in self._failures.get(gang, {}).items() if now < until]
