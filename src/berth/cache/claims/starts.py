"""Checks a gang's start, or the evictions for it, before the shell hears: the engine chooses devices node by node."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth.cache.claims.store import pools_of
from berth.cache.nodes import NodeCache
from berth.cache.owners import is_placeholder
from berth.cache.pods import PodCache
from berth.engine.cycle.decisions import Decision, Evict, Start
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment, room_left
from berth.model.reasons import ClaimsClash
from berth.translate.dra.slices import PoolId

_CLAIMS_MADE_WITHIN = 60


class _Clash(NamedTuple):
    """A gang that was taken back. It waits for a change that could help."""

    uids: list[str]
    pools: set[PoolId]
    state: object


class Starts:
    def __init__(self, engine: Engine, nodes: NodeCache, pods: PodCache) -> None:
        self._engine, self._nodes, self._pods = engine, nodes, pods
        self._clashed: list[_Clash] = []
        self._awaiting_claims: list[tuple[Start, float]] = []

    def settle(self, start: Start) -> Start | None:
        """The start with devices that do not clash. If there are none, the gang waits until more are free."""
        if not any(each.requirements.claims for each in start.assignments):
            return start
        if settled := self._without_clashes(start.assignments):
            for assignment in filter(self._spans_nodes, settled):
                self._engine.put_assignment(assignment)
            return Start(start.gang, tuple(settled))
        self._take_back(start.assignments)
        return None

    def without_vain_evictions(self, turn: list[Decision]) -> list[Decision]:
        """Nobody is evicted for a gang whose members would clash even then."""
        evictions = [each for each in turn if isinstance(each, Evict) and each.in_the_way]
        for gang in dict.fromkeys(each.for_gang for each in evictions if self._nodes.inventory.spanning):
            nominated = list(filter(None, map(self._engine.nomination, self._pods.gangs.get(gang or "", ()))))
            if any(each.requirements.claims for each in nominated) and not self._without_clashes(nominated):
                vain = [each for each in evictions if each.for_gang == gang]
                self._engine.cancel_evictions(uid for each in vain for uid in each.uids)
                self._take_back(nominated)
                turn = [each for each in turn if each not in vain]
        return turn

    def _take_back(self, assignments: Sequence[Assignment]) -> None:
        for assignment in assignments:
            self._engine.release(assignment.uid)
        uids = [each.uid for each in assignments if not is_placeholder(each.uid)]
        for uid in uids:
            self._pods.take_back(uid, ClaimsClash())
        pools = {pool for each in assignments for pool in self._scarce_pools(each)}
        self._clashed.append(_Clash(uids, pools, self._state(pools)))

    def retry_clashes(self) -> None:
        for clash in [each for each in self._clashed if each.state != self._state(each.pools)]:
            self._clashed.remove(clash)
            for uid in clash.uids:
                self._pods.lift_refusal(uid)

    def of_former_placeholders(self, now: float) -> list[Start]:
        """A new pod that has taken over a placeholder's room keeps it while its claims are being made."""
        new, self._pods.placeholder_starts = self._pods.placeholder_starts, []
        starts, self._awaiting_claims = [*self._awaiting_claims, *((start, now) for start in new)], []
        ready = []
        for start, since in starts:
            uid, node = start.assignments[0].uid, start.assignments[0].node
            if not (assignment := self._engine.assignment(uid)) or assignment.node != node:
                continue
            if self._pods.claims.exist(self._pods.by_uid[uid].pod) or now >= since + _CLAIMS_MADE_WITHIN:
                ready.append(start)
            else:
                self._awaiting_claims.append((start, since))
        return ready

    def _scarce_pools(self, assignment: Assignment) -> set[PoolId]:
        """Those in which it may have clashed."""
        if assignment.allocation is not None:
            return pools_of(assignment.allocation) & self._nodes.inventory.spanning
        claimable = self._engine.nodes[assignment.node].claimable
        return {each.id[:2] for each in claimable.devices} if claimable else set()

    def _state(self, pools: set[PoolId]) -> object:
        freed = sum(self._pods.claims.usage.freed[pool] for pool in pools)
        return freed, self._nodes.claimable.version, self._nodes.inventory.version

    def _without_clashes(self, assignments: Sequence[Assignment]) -> list[Assignment] | None:
        """A pod gets other devices if a member on another node has taken those that were chosen for it."""
        settled, spanning = {each.uid: each for each in assignments if not each.reserved}, list[Assignment]()
        for assignment in assignments:
            if assignment.reserved or self._spans_nodes(assignment):
                elsewhere = [each._replace(gpus=()) for each in spanning if each.node != assignment.node]
                others = (*self._neighbours(assignment, settled), *elsewhere)
                room = room_left(self._engine.nodes[assignment.node], others)
                assignment = assignment._replace(
                    allocation=room.allocate(assignment.requirements.claims, assignment.gpus)
                )
            if assignment.allocation is None:
                return None
            settled[assignment.uid] = assignment
            spanning += [assignment] if self._spans_nodes(assignment) else []
        return list(settled.values())

    def _neighbours(self, pod: Assignment, members: Mapping[str, Assignment]) -> list[Assignment]:
        """Those on its node when it starts. A nominated pod starts once its victims have gone."""
        there = {
            each.uid: each for each in self._engine.assignments_on(pod.node) if not (pod.reserved and each.leaving)
        }
        there |= {uid: each for uid, each in members.items() if each.node == pod.node}
        return [each for uid, each in there.items() if uid != pod.uid]

    def _spans_nodes(self, assignment: Assignment) -> bool:
        return not self._nodes.inventory.spanning.isdisjoint(pools_of(assignment.allocation or ()))
