"""Which stand-ins the waiting gangs need.

An autoscaler adds nothing for a pod with Berth's claim, and cannot see what a guarantee asks of a node.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from berth.cache.autoscaling.unseated_cells import UnseatedCells
from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder
from berth.model.gang import Gang, PodRequirements, PodSet
from berth.model.node_rules import NodeRules, Operator, Requirement
from berth.model.reasons import Holding, NoCell, OverLimit
from berth.translate.nodes.node_pools import KARPENTER_GPUS, KARPENTER_POOL, Term, pool_of, type_terms
from berth.translate.nodes.reader import MODEL_LABELS
from berth.translate.objects.core import Pod
from berth.translate.workloads.spec.gpu_claim import CLAIMS_GPUS, claim_of
from berth.translate.workloads.stand_in import Shape, for_a_node, for_a_pod

_ENOUGH_ALIKE = 128
_ENOUGH = 512
"""Past these numbers of pods, later gangs wait their turn. A gang is never cut short, or it might never start."""

_OPPOSITE: dict[str, Operator] = {"In": "NotIn", "NotIn": "In", "Exists": "DoesNotExist", "DoesNotExist": "Exists"}


class Option(NamedTuple):
    """One kind of node that would do."""

    shape: Shape
    each: Fraction
    """How many stand-ins one pod is worth."""
    absorbed: int = 0
    """How many an autoscaler would put in room that only looks free, before it adds a node."""


@dataclass
class Need:
    options: list[Option]
    pods: int = 0


@dataclass
class Demand:
    needs: list[Need] = field(default_factory=list)
    ask_directly: set[str] = field(default_factory=set)
    """The gangs whose cells lack just the nodes that their own pods ask for, so that those can be Unschedulable."""


def demand_of(cluster: Cluster) -> Demand:
    return _Survey(cluster).run()


class _Survey:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._engine, self._agents = cluster, cluster.engine, cluster.agent_nodes
        self._cells = UnseatedCells(cluster.engine)
        self._needs: dict[tuple[PodRequirements, str, bool], Need] = {}
        self._ask_directly: set[str] = set()
        self._total = 0
        self._type_terms = cache(lambda types: type_terms(types, cluster.nodes.model_labels(types) if types else {}))

    def run(self) -> Demand:
        for gang in self._engine.in_turn():
            if not gang.blocked and gang.key in self._cluster.pods.waiting:
                self._add_gang(gang)
        return Demand([need for need in self._needs.values() if need.options], self._ask_directly)

    def _add_gang(self, gang: Gang) -> None:
        sets = [(each, self._first_pod(gang, each)) for each in gang.group.pod_sets()]
        claiming = [(each, pod) for each, pod in sets if claim_of(pod)] if self._total < _ENOUGH else []
        if not claiming and not self._cells.may_help(gang):
            return
        reason = self._engine.why(gang.key)
        if isinstance(reason.cause if isinstance(reason, Holding) else reason, NoCell | OverLimit):
            if gang.group.devices and self._cells.may_help(gang):
                self._add_seats(gang, *max(sets, key=lambda each: each[0].requirements.gpus.count))
        elif reason and reason.more_nodes_would_help:
            needs = [(self._need(pod, each.requirements, is_seat=False), each.pods) for each, pod in claiming]
            for need, pods in needs if any(need.pods < _ENOUGH_ALIKE for need, _ in needs) else ():
                need.pods += pods
                self._total += pods if need.options else 0

    def _add_seats(self, gang: Gang, largest: PodSet, pod: Pod) -> None:
        seats = self._cells.take(gang, largest)
        if seats and self._pods_describe_seats(largest, pod, seats):
            self._ask_directly.add(gang.key)
        else:
            for seat, count in seats.items():
                self._need(pod, seat, is_seat=True).pods += count

    def _pods_describe_seats(self, pods: PodSet, pod: Pod, seats: Counter[PodRequirements]) -> bool:
        own = pods.requirements
        terms = [(*own.rules.selector, *term) for term in own.rules.affinity or [()]]
        return (
            not (pod.spec.resource_claims or pod.spec.scheduling_gates or is_placeholder(pod.identity))
            and all(any(each.key in MODEL_LABELS for each in term) for term in terms)
            and all(each.operator != "In" or each in own.rules.selector for s in seats for each in s.rules.selector)
            and all(seat.gpus.count == own.gpus.count and seat.gpus.types == own.gpus.types for seat in seats)
            and seats.total() == pods.pods
            and not self._engine.slots(own)
        )

    def _first_pod(self, gang: Gang, pods: PodSet) -> Pod:
        return self._cluster.pods.by_uid[gang.members[pods.order][0]].pod

    def _need(self, pod: Pod, requirements: PodRequirements, *, is_seat: bool) -> Need:
        key = requirements, pod.spec.priority_class_name, is_seat
        if key not in self._needs:
            typed = self._type_terms(requirements.gpus.types)
            options = (
                self._with_device_plugin(pod, requirements, typed, is_seat),
                self._with_agent(pod, requirements, typed, is_seat) if claim_of(pod) else None,
            )
            self._needs[key] = Need([each for each in options if each])
        return self._needs[key]

    def _with_device_plugin(
        self, pod: Pod, requirements: PodRequirements, typed: tuple[Term, ...], is_seat: bool
    ) -> Option | None:
        if requirements.gpus.shares:
            return None
        # Karpenter never removes a node that lacks the resource which it was added for, as an agent's node would.
        nodes = self._cluster.nodes
        pools = sorted({nodes.labels_of(name).get(KARPENTER_POOL, "") for name in nodes.agents} - {""})
        other_pools = [(Requirement(KARPENTER_POOL, "NotIn", tuple(pools)),)] if pools else []
        no_agent = [(each._replace(operator=_OPPOSITE[each.operator]),) for each in self._agents.selector]
        if not (shape := for_a_pod(pod, requirements, [typed, other_pools, no_agent])):
            return None
        free = self._engine.slots(requirements) if is_seat else {}
        taken = (free.keys() & self._engine.kept_nodes()) - nodes.agents if free else set()
        return Option(shape, Fraction(1), sum(free[name] for name in taken))

    def _with_agent(
        self, pod: Pod, requirements: PodRequirements, typed: tuple[Term, ...], is_seat: bool
    ) -> Option | None:
        agents, nodes = self._agents, self._cluster.nodes
        slots = agents.slots(requirements)
        pools = sorted({(*pool_of(nodes.labels_of(name)), *agents.selector) for name in slots} - {()})
        if pools and (shape := for_a_node(pod, _of_any_model(requirements.rules), [pools])):
            # Count by the largest node. If smaller ones come, the pods that are left ask again.
            taken = slots.keys() & self._engine.kept_nodes() if is_seat else set()
            return Option(shape, Fraction(1, max(slots.values())), sum(map(self._looks_idle, taken)))
        if agents.matching(requirements) or not agents.may_be_added(requirements.rules):
            return None
        # No such node is left to show how large they are, so ask for one to begin with.
        large_enough = [(Requirement(KARPENTER_GPUS, "Gt", (str(requirements.gpus.count - 1),)),), ()]
        shape = for_a_node(pod, requirements.rules, [[agents.selector], typed, large_enough])
        return Option(shape, Fraction(0), 1) if shape else None

    def _looks_idle(self, node: str) -> bool:
        pods = (self._cluster.pods.by_uid.get(each.uid) for each in self._engine.assignments_on(node))
        return not any(info and CLAIMS_GPUS in info.pod.metadata.labels for info in pods)


def _of_any_model(rules: NodeRules) -> NodeRules:
    """A pool settles the model. Pods that differ only in naming it can share a node, and so must share stand-ins."""

    def rest(term: Term) -> Term:
        return tuple(each for each in term if each.key not in MODEL_LABELS)

    return replace(rules, selector=rest(rules.selector), affinity=rules.affinity and tuple(map(rest, rules.affinity)))
