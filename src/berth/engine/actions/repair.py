"""Finds room for a gang that has lost members: where they were, away from where it failed, or anywhere as a whole."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.context import Context
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.actions.plan import Plan, Planner
from berth.model.gang import Capacity, Gang
from berth.model.node_rules import NODE_NAME, DerivedNodeRule, Requirement


def back_on(nodes: Collection[str], gang: Gang, plan: Planner) -> Plan | None:
    """The nodes count as its peers', since it is no newcomer there, and the rules for newcomers do not apply."""
    rejoining = replace(gang, group=gang.group._replace(peers=tuple(sorted({*gang.group.peers, *nodes}))))
    rule = DerivedNodeRule("its last attempt", ((Requirement(NODE_NAME, "In", tuple(sorted(nodes))),),))
    return restricted_by([rule], rejoining, plan)


def restricted_by(rules: Iterable[DerivedNodeRule], gang: Gang, plan: Planner) -> Plan | None:
    found = plan(gang.also(*rules))
    return found and found.as_asked_by(gang)


def as_a_whole(whole: Gang, context: Context, guaranteed: GuaranteedAction, borrow: BorrowAction) -> Plan | None:
    """Where the gang could start again once its running members have gone."""
    seat_map, cluster, policy = context.seat_map, context.cluster, whole.policy
    with cluster.transaction():
        seat_map.demote(whole.key)
        for assignment in list(cluster.of_gang(whole.key)):
            cluster.release(assignment.uid)
        if policy.capacity is not Capacity.BORROWED and policy.tenant in seat_map.cells:
            # A cell that has lost a node can change its domain only once no work is in it.
            for cell in seat_map.cells[policy.tenant or ""]:
                if cell.seats and cell.seated_gpus < cell.guarantee.gpus and not cell.retiring:
                    context.allocator.seat([cell])
            if plan := guaranteed.place(whole, evicts=policy.preempts):
                return plan
        return borrow.place(whole, evicts=False) if policy.capacity is not Capacity.GUARANTEED else None
