"""Flaws to put into Berth, each of which the checker must notice."""

from math import inf

from berth.engine.cycle.decisions import Cause, Evict, Start
from berth.engine.cycle.idle_budget import IdleBudget
from berth.engine.engine import Engine
from berth.scheduler.backoff import Backoff
from berth.scheduler.binder import Binder
from berth.scheduler.main_gangs import MainGangs
from berth.scheduler.restarts.requeue import Requeuer


def forgets_where_pods_are():
    put = Engine.put_assignment
    Engine.put_assignment = lambda engine, assignment: put(engine, assignment._replace(node="h100-b2-3"))


def binds_one_member():
    start = Binder.start
    Binder.start = lambda binder, decision: start(binder, Start(decision.gang, decision.assignments[:1]))


def ends_owners():
    turns = Engine.turns

    def evictions(engine, start):
        for gang in sorted(engine._seat_map.guaranteed):
            pods = engine.assignments_of(gang)
            if pods and pods[0].policy.tenant != start.assignments[0].policy.tenant:
                yield Evict(gang, tuple(each.uid for each in pods), Cause.OVERTIME, None, 0)

    def turns_and_evictions(engine, now):
        for turn in turns(engine, now):
            yield turn + [each for start in turn if isinstance(start, Start) for each in evictions(engine, start)]

    Engine.turns = turns_and_evictions


def ignores_gangs():
    put = Engine.put_gang
    Engine.put_gang = lambda engine, gang: None if "/gang-" in gang.key else put(engine, gang)


def binds_no_head():
    start = Binder.start

    def without_head(binder, decision):
        pods = binder._cluster.pods.by_uid
        rest = [each for each in decision.assignments if "-head-" not in pods[each.uid].pod.metadata.name]
        if rest:
            start(binder, Start(decision.gang, tuple(rest)))

    Binder.start, MainGangs.binds_of = without_head, lambda *_: None


def evicts_without_checking():
    async def may_evict_for(_binder, _gang):
        return True

    Binder.may_evict_for, Backoff.failed = may_evict_for, lambda *_: 2


def holds_for_ever():
    IdleBudget.runs_out = inf


def resumes_no_guests():
    resume = Requeuer.resume

    async def all_but_guests(requeuer, item):
        return item.metadata.namespace != "guests" and await resume(requeuer, item)

    Requeuer.resume = all_but_guests
