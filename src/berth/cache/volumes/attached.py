"""Charges the volumes on a node to its assignments, so that the engine can evict for an attach limit.

Only a node that is near a limit is charged. On any other, every gang's volumes fit.
"""

from collections.abc import Mapping
from dataclasses import replace

from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment, State
from berth.model.gang import PodRequirements
from berth.model.node_info import ATTACHABLE, Volumes
from berth.translate.volumes.attach_limits import Attachments

_DETACH_SECONDS = 600
"""For a victim's volume to detach, before the gang that waits for it looks elsewhere."""


def with_volumes(requirements: PodRequirements, named: Volumes, counts: Mapping[str, int]) -> PodRequirements:
    """In place of those that it had. `counts` has the rest, by driver."""
    others = {name: amount for name, amount in requirements.requests if not name.startswith(ATTACHABLE)}
    requests = others | {ATTACHABLE + driver: count for driver, count in counts.items() if count}
    return replace(requirements, requests=tuple(sorted(requests.items())), volumes=named)


class AttachedVolumes:
    def __init__(self, engine: Engine, attachments: Attachments) -> None:
        self._engine, self._attachments = engine, attachments
        self._charges: dict[str, dict[str, Volumes]] = {}
        """By node and UID."""
        self._unused: dict[str, set[str]] = {}
        """By node, the assignments that stand for volumes which no pod uses."""
        self._changed: set[str] = set()
        self._most_wanted = 0

    def changed(self, node: str | None = None) -> None:
        """With no node, a claim or a volume has."""
        self._changed.update([node] if node else self._charges)

    def charged(self, uid: str, node: str, requirements: PodRequirements) -> PodRequirements:
        volumes = self._charges.get(node, {}).get(uid)
        return with_volumes(requirements, volumes, {}) if volumes else requirements

    def sync(self, now: float) -> bool:
        """Returns whether any assignment has changed."""
        if self._most_wanted != self._attachments.most_wanted:
            self._most_wanted = self._attachments.most_wanted
            self._changed.update(self._attachments.tight_hosts())
        nodes, self._changed = sorted(self._changed), set()
        results = [self._charge(node, now) for node in nodes]
        return any(results)

    def _charge(self, node: str, now: float) -> bool:
        engine, is_tight = self._engine, self._attachments.is_tight(node)
        before = list(engine.assignments_on(node))
        pods = {each.uid: each for each in before}
        charges = dict.fromkeys(self._charges.pop(node, ()), Volumes())
        unused, was_unused = dict[str, Volumes](), self._unused.pop(node, set())
        for driver, volume, users in self._attachments.users(node) if is_tight else ():
            named = frozenset({(ATTACHABLE + driver, volume)})
            if present := [uid for uid in users if uid in pods]:
                charges |= {uid: named.union(charges.get(uid, ())) for uid in present}
            else:
                unused[f"volume/{driver}/{volume}/{node}"] = named
        for uid in sorted(charges.keys() & pods.keys()):
            requirements = with_volumes(pods[uid].requirements, charges[uid], {})
            engine.put_assignment(pods[uid]._replace(requirements=requirements))
        for uid in sorted(was_unused - unused.keys()):
            engine.release(uid)
        for uid in sorted(unused.keys() - was_unused):
            assignment = Assignment(uid, node, PodRequirements((), volumes=unused[uid]))
            if engine.has_hold_on(node):  # A gang that evicted for this room must wait for it, and not evict again.
                assignment = assignment._replace(gang=uid, state=State.TERMINATING, grace_ends=now + _DETACH_SECONDS)
            engine.put_assignment(assignment)
        if is_tight:
            self._charges[node] = {uid: volumes for uid, volumes in charges.items() if volumes}
            self._unused[node] = set(unused)
        return before != list(engine.assignments_on(node))
