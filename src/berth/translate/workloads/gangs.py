"""From the members of a gang to the pod sets and groups that the engine places."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from berth.model.gang import Capacity, Gang, Group, PodRequirements, PodSet, SchedulingPolicy
from berth.model.reasons import Incomplete, Invalid, Outgrown, Reason
from berth.translate.nodes import tpu_shapes
from berth.translate.nodes.vendors import TPU
from berth.translate.objects import names
from berth.translate.objects.core import Pod, seconds
from berth.translate.workloads.operators.job import Job, completion_index, finished_pods, owning_job, pods_wanted
from berth.translate.workloads.pod_info import PodInfo, least_size
from berth.translate.workloads.ranks import ranks_of
from berth.translate.workloads.restarts import restart_pending


class _TopologyRule(NamedTuple):
    """A required or preferred topology level, shared by the members that have the same `name`."""

    require: str | None
    prefer: str | None
    name: Hashable


class Together(NamedTuple):
    """The members that have this are kept in one domain of the level, because of their claims."""

    level: str
    name: Hashable
    optional: bool = False
    """Whether subgroups override it."""


_RuleChain: TypeAlias = tuple[_TopologyRule, ...]
"""A member's topology rules, outermost first: its annotations, its subgroups, then its TPU slice."""


def assemble(
    members: Mapping[str, PodInfo],
    jobs: Sequence[Job],
    missing: int,
    node_of: Callable[[PodInfo], str],
    requirements_of: Callable[[PodInfo, Sequence[Pod]], PodRequirements | Reason],
    together: Callable[[Pod, Sequence[Pod]], Iterable[Together]],
) -> Gang | None:
    """The gang, if any pod of it is pending. `missing` counts the pods that its workload has yet to create."""
    ranks = ranks_of(members.values())
    active = [members[uid] for uid in ranks]
    hosts, pods = {uid: node_of(members[uid]) for uid in ranks}, [member.pod for member in active]
    rules = dict(zip(ranks, _rules(active, ranks.values(), _first_ranks(members.values())), strict=True))
    if shared := {pod.identity: list(together(pod, pods)) for pod in pods if pod.spec.resource_claims}:
        rules = _with_claim_rules(rules, shared, active)
    peers: dict[_RuleChain, set[str]] = {}
    for uid, node in hosts.items():
        if node:
            peers.setdefault(rules[uid], set()).add(node)
    waiting = [members[uid] for uid, node in hosts.items() if not node]
    if not waiting:
        return None
    fault = _disagreement(active) or restart_pending(waiting, members.values())
    fault = fault or _shortfall(members.values(), active, jobs, missing, started=bool(peers))

    def gang_of(some: list[PodInfo]) -> Gang:
        pod_sets: dict[tuple[_RuleChain, PodRequirements], list[str]] = {}
        obstacle: Reason | None = None
        for member in some:
            if isinstance(requirements := requirements_of(member, pods), Reason):
                obstacle, requirements = obstacle or requirements, member.requirements
            pod_sets.setdefault((rules[member.pod.identity], requirements), []).append(member.pod.identity)
        by_rule: dict[_RuleChain, list[PodSet]] = {rule: [] for rule in peers}
        for order, ((rule, requirements), uids) in enumerate(pod_sets.items()):
            by_rule.setdefault(rule, []).append(PodSet(requirements, len(uids), order))
        return Gang(
            key=some[0].gang,
            group=_nest(_groups(by_rule, peers, 0)),
            members=tuple(map(tuple, pod_sets.values())),
            policy=_policy(active),
            created=_created(jobs, active),
            title=some[0].title,
            blocked=next((member.blocked for member in some if member.blocked), None) or obstacle or fault,
        )

    fewest = _min_to_place(active, waiting)
    gang = gang_of(waiting[:fewest])
    if _only_grows(active, waiting) and gang.policy.capacity is Capacity.ANY:
        # A gang has one standing, and a worker that it can do without is not worth its guarantee.
        gang = replace(gang, policy=gang.policy._replace(capacity=Capacity.GUARANTEED))
    if fewest < len(waiting) and not peers and not (whole := gang_of(waiting)).blocked:
        return replace(gang, whole=whole)
    return gang


def _only_grows(active: list[PodInfo], waiting: list[PodInfo]) -> bool:
    """Whether it is an operator's elastic gang that has its minimum."""
    first = active[0]
    is_elastic = first.annotations.elastic and first.membership and first.membership.elastic
    if waiting[0].leads_elastic_gang:
        return False
    return bool(is_elastic) and len(active) - len(waiting) >= (first.annotations.gang_size or 1)


def _min_to_place(active: list[PodInfo], waiting: list[PodInfo]) -> int:
    """How many must be placed at once. When an elastic gang has its minimum, the others try one at a time."""
    if not active[0].annotations.elastic:
        return len(waiting)
    return max(1, (active[0].annotations.gang_size or 1) - (len(active) - len(waiting)))


def _first_ranks(members: Iterable[PodInfo]) -> dict[str, int]:
    """The lowest rank of each role. Finished pods count, so that the subgroups do not shift as pods end."""
    first: dict[str, int] = {}
    for annotations in (member.annotations for member in members):
        if annotations.subgroups and annotations.rank is not None:
            first[annotations.scope] = min(annotations.rank, first.get(annotations.scope, annotations.rank))
    return first


def _rules(members: list[PodInfo], ranks: Collection[int], first_ranks: Mapping[str, int]) -> Iterator[_RuleChain]:
    alike: Counter[str] = Counter()
    for earlier, (member, rank, tpu_slice) in enumerate(zip(members, ranks, _tpu_slices(members, ranks), strict=True)):
        annotations, membership = member.annotations, member.membership
        rule = [_TopologyRule(annotations.require, annotations.prefer, annotations.scope)]
        if annotations.subgroups:
            if membership and membership.gang and membership.rank is not None:
                role, position = membership.role, membership.rank - membership.role_start
            else:  # A pod of another role, such as a driver, takes a rank but no place in these subgroups.
                role = annotations.scope
                position = rank - first_ranks.get(role, earlier - alike[role])
                alike[role] += 1
            rule += (
                _TopologyRule(s.require, s.prefer, s.name or (role, position // s.size)) for s in annotations.subgroups
            )
        yield (*rule, _TopologyRule(tpu_shapes.SLICE_LEVEL, None, tpu_slice)) if tpu_slice else tuple(rule)


def _with_claim_rules(
    rules: Mapping[str, _RuleChain], shared: Mapping[str, list[Together]], members: list[PodInfo]
) -> dict[str, _RuleChain]:
    """Inside the level that the gang requires. If it requires none they are outermost, so that they join its roles."""
    depth = int(any(member.annotations.require for member in members))
    has_subgroups = any(each.require for member in members for each in member.annotations.subgroups)
    chains = {}
    for uid, chain in rules.items():
        kept = sorted(shared.get(uid, ()), key=lambda each: not each.optional)
        added = (_TopologyRule(each.level, None, each.name) for each in kept if not (each.optional and has_subgroups))
        chains[uid] = (*chain[:depth], *added, *chain[depth:])
    return chains


def _tpu_slices(members: list[PodInfo], ranks: Iterable[int]) -> Iterator[tuple[str, int] | None]:
    """Which multi-host TPU slice of the gang each member is in. This must agree with the identity that it is given."""
    alike: Counter[str] = Counter()
    for earlier, (member, rank) in enumerate(zip(members, ranks, strict=True)):
        pod, place = member.pod, member.membership
        owner, index = owning_job(pod), completion_index(pod)
        if (
            TPU.plugin_class not in member.requirements.gpus.classes
            or (hosts := tpu_shapes.hosts_per_slice(pod.spec)) == 1
        ):
            yield None
        # A Job has its slices to itself. Any other pod set that does not fill its own, as a leader's does not, shares.
        elif place and place.pod_set and (owner or index is not None or place.pod_set_size % hosts == 0):
            yield place.pod_set, (place.rank or 0) - place.position % hosts
        elif owner and index is not None:
            yield owner.name, index // hosts
        else:  # A launcher, or a pod for another kind of slice, takes a rank but none of these hosts.
            kind = f"{pod.spec.node_selector.get(tpu_shapes.ACCELERATOR)}/{pod.spec.node_selector[tpu_shapes.TOPOLOGY]}"
            yield kind, (rank - (earlier - alike[kind])) // hosts
            alike[kind] += 1


def _groups(
    by_rule: Mapping[_RuleChain, list[PodSet]], peers: Mapping[_RuleChain, set[str]], depth: int
) -> dict[_TopologyRule, Group]:
    """A group for each rule at this depth of the chains, with the groups of deeper rules nested inside it."""
    by_level: dict[_TopologyRule, dict[_RuleChain, list[PodSet]]] = {}
    for rule, pod_sets in by_rule.items():
        if depth < len(rule):
            by_level.setdefault(rule[depth], {})[rule] = pod_sets
    groups = {}
    for rule_here, some in by_level.items():
        own = [role for rule, pod_sets in some.items() if len(rule) == depth + 1 for role in pod_sets]
        inner = [group for group in _groups(some, peers, depth + 1).values() if group.parts]
        hosts = {node for rule in some for node in peers.get(rule, ())}
        groups[rule_here] = Group((*own, *inner), rule_here.require, rule_here.prefer, tuple(sorted(hosts)))
    return groups


def _created(jobs: Sequence[Job], active: list[PodInfo]) -> float:
    """A gang is as old as its workload, so that it keeps its age when it is requeued."""
    stamps = [seconds(part.metadata.creation_timestamp) for part in (*jobs, *(member.pod for member in active))]
    stamps += (
        member.membership.created for member in active if member.membership and member.membership.gang == member.gang
    )
    return min(filter(None, stamps), default=0)


def _nest(groups: Mapping[_TopologyRule, Group]) -> Group:
    """Nest the members' groups by the level that they require, and inside that by the level that they prefer."""

    def around(some: list[Group], require: str | None) -> Group:
        if len(some) == 1:
            return some[0]
        parts: list[PodSet | Group] = []
        for group in some:
            own_rule = group.prefer or group.require != require
            parts += (group,) if own_rule and group.parts else group.parts
        return Group(tuple(parts), require, None, tuple(sorted({node for group in some for node in group.peers})))

    by_requirement: dict[tuple[str | None, Hashable], list[Group]] = {}
    for rule_here, group in groups.items():
        by_requirement.setdefault((rule_here.require, rule_here.name), []).append(group)
    return around([around(some, require) for (require, _), some in by_requirement.items()], None)


def _policy(active: list[PodInfo]) -> SchedulingPolicy:
    """The gang's policy: a priority, capacity or max-runtime that any member sets applies to all."""
    if len(active) == 1:
        return active[0].policy
    each = {member.policy for member in active}
    return SchedulingPolicy(
        active[0].tenant,
        max(policy.priority for policy in each),
        max(policy.capacity for policy in each),
        all(policy.preempts for policy in each),
        max(policy.max_runtime for policy in each),
        any(policy.mixes_models for policy in each),
        max(policy.user for policy in each),
    )


def _disagreement(active: list[PodInfo]) -> Reason | None:
    stated: dict[str, Callable[[PodInfo], object]] = {
        names.GANG_SIZE: lambda member: not _is_a_replica(member) and member.annotations.gang_size,
        names.VIRTUAL_CLUSTER: lambda member: member.tenant,
        names.CAPACITY: lambda member: member.annotations.capacity is not Capacity.ANY and member.annotations.capacity,
    }
    for key, value_of in stated.items() if len(active) > 1 else ():
        values = {value: member.pod.metadata.name for member in active if (value := value_of(member))}
        if len(values) > 1:
            (value, name), (other_value, other) = list(values.items())[:2]
            return Invalid(other, f"its {key} is {other_value}, but that of {name} is {value}.")
    return None


def _is_a_replica(member: PodInfo) -> bool:
    """A rolling update can change the size that such pods state. The newest pod's counts."""
    return any(owner.kind in ("ReplicaSet", "StatefulSet") for owner in member.pod.metadata.owner_references)


def _shortfall(
    members: Collection[PodInfo], active: list[PodInfo], jobs: Sequence[Job], missing: int, started: bool
) -> Reason | None:
    if any(member.membership and member.membership.surplus and not member.pod.spec.node_name for member in active):
        return Outgrown()
    if active[0].gang_name is None:
        return None
    if elastic := active[0].membership and not active[0].annotations.gang and active[0].membership.elastic:
        # Once the gang has started, optional members that run may be standing in for those that it has lost.
        asked = 0 if started or active[0].optional_in else max(least_size(member.annotations) for member in active)
        size = max(len(active) + missing, min(asked, elastic.most))
    elif sized := [member for member in active if member.annotations.gang_size]:
        size = max(sized, key=lambda member: member.pod.metadata.creation_timestamp or "").annotations.gang_size or 0
        # With no member running, pods that have succeeded may be left from an earlier run of the same name.
        succeeded = sum(member.pod.status.phase == "Succeeded" for member in members) if started else 0
        size -= max(succeeded, sum(map(finished_pods, jobs)))
    elif active[0].membership:
        size = len(active) + missing
    else:
        size = sum(map(pods_wanted, jobs))
        if jobs and len(active) > size:
            return Outgrown()
    return Incomplete(len(active), size) if len(active) < size else None
