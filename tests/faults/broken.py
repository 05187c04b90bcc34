"""`python -m tests.faults.broken FLAW[,FLAW] scheduler ...` is Berth with flaws put in."""

import sys

from berth.cli import main
from berth.engine.cycle.decisions import Cause, Evict, Start
from berth.engine.engine import Engine
from berth.scheduler.binder import Binder


def forgets_bound_pods():
    Engine.put_assignment = lambda engine, assignment: engine.release(assignment.uid)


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

    Binder.start = without_head


if __name__ == "__main__":
    for flaw in sys.argv.pop(1).split(","):
        globals()[flaw]()
    main()
