"""The nodes that a gang goes to only if it has no free place elsewhere."""

from collections.abc import Collection
from operator import itemgetter

from berth.engine.cycle.failures import Failures
from berth.engine.cycle.maintenance import Maintenance
from berth.engine.guarantees.bookings import Bookings
from berth.model.gang import Gang
from berth.model.node_rules import NODE_NAME, DerivedNodeRule, Requirement

LOOKAHEAD = 2 * 24 * 3600
"""A gang with no max-runtime is taken to overrun a date that is this near. To look further would cost tightness."""


class AvoidedNodes:
    def __init__(self, maintenance: Maintenance, bookings: Bookings) -> None:
        self._maintenance, self._bookings = maintenance, bookings
        self.failures = Failures()
        self.suspects: frozenset[str] = frozenset()

    def choices(self, gang: Gang, borrows: bool, now: float) -> list[tuple[DerivedNodeRule, ...]]:
        """Sets of rules to try, strictest first. They keep it from where work has failed, or would be cut short."""
        failed = self.suspects.union(self.failures.nodes(gang.key, now))
        always = (_not_on(failed),) if failed else ()
        end = now + (gang.policy.max_runtime or LOOKAHEAD)
        dated = list(self._maintenance.before(end))
        if borrows:
            dated += ((start, _not_on(nodes)) for start, nodes in self._bookings.before(end, gang.policy.tenant))
        if not dated:
            return [always] if always else []
        rules = [rule for _, rule in sorted(dated, key=itemgetter(0))]
        return [each for each in dict.fromkeys([(*always, *rules), (*always, rules[0]), always]) if each]


def _not_on(nodes: Collection[str]) -> DerivedNodeRule:
    return DerivedNodeRule("being avoided", ((Requirement(NODE_NAME, "NotIn", tuple(sorted(nodes))),),))
