"""How often a waiting pod gets an Event."""

import asyncio

from berth.scheduler import pod_events
from berth.scheduler.pod_events import FREE_CHANGES, REPEAT_SECONDS, SETTLE_SECONDS, PodEvents
from tests.build import node, pod
from tests.scheduler.test_recovery import Script
from tests.world import World


class Recorder:
    def __init__(self, *names):
        self.world, self._api, self.now = World(*(pod(name, 1) for name in names)), Script(), 0
        self._events = PodEvents(self._api, self.world.cluster, lambda: self.now)

    def waits(self, name, message):
        self._events.waits(self.world.cluster.pods.by_uid[name].pod, message)

    def sent(self):
        while asyncio.run(self._events.send()):
            pass
        requests, self._api.requests = self._api.requests, []
        return [f"{body['involvedObject']['name']}: {body['message']}" for _, _, body in requests]

    def after(self, message, seconds=0):
        self.now += seconds
        self.waits("p", message)
        return self.sent()


def test_only_new_words_make_an_event_until_the_last_is_about_to_expire():
    events = Recorder("p")
    assert events.after("room for 2") == ["p: room for 2"]
    assert events.after("room for 1", REPEAT_SECONDS - 1) == []
    assert events.after("room for 1", 1) == ["p: room for 1"]
    assert events.after("held") == ["p: held"]


def test_a_reason_that_flaps_is_slowed_and_its_last_state_is_told():
    events = Recorder("p")
    assert sum(len(events.after("ab"[n % 2])) for n in range(100)) == FREE_CHANGES
    assert events.after("b", SETTLE_SECONDS) == ["p: b"]


def test_the_queue_is_bounded_and_those_left_out_have_their_turn(monkeypatch):
    monkeypatch.setattr(pod_events, "MOST_QUEUED", 2)
    events, rounds = Recorder("a", "b", "c"), []
    for _ in range(3):
        for name in "abc":
            events.waits(name, "no room")
        rounds.append(events.sent())
    assert rounds == [["a: no room", "b: no room"], ["c: no room"], []]


def test_a_pod_that_was_bound_meanwhile_is_not_told_that_it_failed():
    events = Recorder("p")
    events.waits("p", "no room")
    events.world.apply(node("n"))
    assert events.sent() == []
