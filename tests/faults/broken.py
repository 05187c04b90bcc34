"""`python -m tests.faults.broken FLAW scheduler ...` is Berth with one flaw put in."""

import sys

from berth.cli import main
from berth.engine.cycle.decisions import Cause, Evict, Start
from berth.engine.engine import Engine
from berth.scheduler.binder import Binder


def forgets_bound_pods():
    Engine.book = lambda engine, booking: engine.release(booking.uid)


def binds_one_member():
    start = Binder.start
    Binder.start = lambda binder, decision: start(binder, Start(decision.gang, decision.bookings[:1]))


def evicts_owners():
    decide = Engine.decide

    def decide_and_evict(engine, now):
        for decision in decide(engine, now):
            yield decision
            for gang in sorted(engine.seating.guaranteed) if isinstance(decision, Start) else ():
                pods = list(engine.ledger.of_gang(gang))
                if pods and pods[0].terms.tenant != decision.bookings[0].terms.tenant:
                    yield Evict(gang, tuple(each.uid for each in pods), Cause.RECLAIM, None)

    Engine.decide = decide_and_evict


def ignores_gangs():
    put = Engine.put_gang
    Engine.put_gang = lambda engine, gang: None if "/gang-" in gang.key else put(engine, gang)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    main()
