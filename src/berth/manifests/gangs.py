"""From the members of a gang to the roles and groups that the engine places."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from berth.manifests import names
from berth.manifests.jobs import completion_index, finished_pods, owning_job, pods_wanted
from berth.manifests.pods import Member
from berth.manifests.schema import Job, seconds
from berth.model.gang import Gang, Group, Role, Shape
from berth.model.reasons import Incomplete, Invalid, Reason

_Rule = tuple[str | None, str | None]


def ranks_of(members: Collection[Member]) -> dict[str, int]:
    """Each active member's rank by UID, in rank order. Where theirs are missing or repeat, they are numbered."""
    stated = {}
    for member in members:
        if member.active:
            rank = member.wishes.rank
            stated[member.pod.identity] = completion_index(member.pod) if rank is None else rank
    times = Counter(stated.values())
    unique = {uid: rank for uid, rank in stated.items() if rank is not None and times[rank] == 1}
    if len(unique) + times[None] < len(stated):  # Several Jobs in one gang each count from 0.
        owners = {m.pod.identity: (owner.name if (owner := owning_job(m.pod)) else "") for m in members}
        ordered = sorted(stated, key=lambda uid: (owners[uid], stated[uid] or 0))
        return {uid: rank for rank, uid in enumerate(ordered)}
    unused = (rank for rank in range(len(stated)) if rank not in times)
    ranks = {uid: unique[uid] if uid in unique else next(unused) for uid in stated}
    return dict(sorted(ranks.items(), key=lambda entry: entry[1]))


def assemble(
    members: Mapping[str, Member],
    jobs: Sequence[Job],
    host_of: Callable[[Member], str],
    shape_of: Callable[[Member], Shape],
) -> Gang | None:
    """The gang, if any of it waits. Members with the same topology annotations form a group."""
    active = [members[uid] for uid in ranks_of(members.values())]
    roles: dict[tuple[_Rule, Shape], list[str]] = {}
    peers: dict[_Rule, set[str]] = {}
    waiting = []
    for member in active:
        rule = member.wishes.require, member.wishes.prefer
        if host := host_of(member):
            peers.setdefault(rule, set()).add(host)
        else:
            waiting.append(member)
            roles.setdefault((rule, shape_of(member)), []).append(member.pod.identity)
    if not waiting:
        return None
    by_rule: dict[_Rule, list[Role]] = {}
    for order, ((rule, shape), uids) in enumerate(roles.items()):
        by_rule.setdefault(rule, []).append(Role(shape, len(uids), order))
    groups = [Group(tuple(parts), *rule, tuple(sorted(peers.get(rule, ())))) for rule, parts in by_rule.items()]
    root = groups[0] if len(by_rule.keys() | peers.keys()) == 1 else _around(groups, set().union(*peers.values()))
    return Gang(
        key=waiting[0].gang,
        group=root,
        members=tuple(map(tuple, roles.values())),
        priority=max(member.pod.spec.priority or 0 for member in active),
        created=min(seconds(part.metadata.creation_timestamp) for part in (*jobs, *(m.pod for m in active))),
        blocked=next((m.blocked for m in waiting if m.blocked), None) or _shortfall(members.values(), active, jobs),
    )


def _around(groups: list[Group], peers: set[str]) -> Group:
    parts = (part for group in groups for part in ((group,) if group.require or group.prefer else group.parts))
    return Group(tuple(parts), peers=tuple(sorted(peers)))


def _shortfall(members: Collection[Member], active: list[Member], jobs: Sequence[Job]) -> Reason | None:
    if active[0].gang_name is None:
        return None
    sizes = {member.wishes.gang_size: member for member in active if member.wishes.gang_size}
    if len(sizes) > 1:
        (size, first), (other_size, other) = list(sizes.items())[:2]
        message = f"its {names.GANG_SIZE} is {other_size}, but that of {first.pod.metadata.name} is {size}."
        return Invalid(other.pod.metadata.name, message)
    if sizes:
        succeeded = sum(member.pod.status.phase == "Succeeded" for member in members)
        size = next(iter(sizes)) - max(succeeded, sum(map(finished_pods, jobs)))
    else:
        size = sum(map(pods_wanted, jobs))
    return Incomplete(len(active), size) if len(active) < size else None
