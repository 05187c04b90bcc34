"""Takes back GPUs whose claim several pods name. To the engine they are one pod's, but all of them must go."""

from berth.cache.claims.store import Key
from berth.cache.claims.usage import Usage
from berth.engine.cycle.decisions import Cause, Evict
from berth.engine.engine import Engine


class Sharing:
    def __init__(self, engine: Engine, usage: Usage) -> None:
        self._engine, self._usage = engine, usage
        self._closed: set[Key] = set()

    def evict_along_with(self, eviction: Evict) -> None:
        cause = Cause.RECLAIM if eviction.cause is Cause.HURRY else eviction.cause
        for key in (key for uid in eviction.uids for key in self._usage.claims_of(uid)):
            if eviction.for_gang and self._is_reclaimed(key):
                users = filter(None, map(self._engine.assignment, sorted(self._usage.users[key])))
                for gang in dict.fromkeys(each.gang for each in users if each.gang and each.running):
                    self._engine.evict_for(eviction.for_gang, gang, cause)

    def admits_more(self, key: Key) -> bool:
        """A victim's replacement must not join its claim, which would then never be cleared."""
        if is_reclaimed := self._is_reclaimed(key):
            self._closed.add(key)
        return not is_reclaimed

    def take_reopened(self) -> set[Key]:
        reopened = {key for key in self._closed if not self._is_reclaimed(key)}
        self._closed -= reopened
        return reopened

    def _is_reclaimed(self, key: Key) -> bool:
        if not (holder := self._usage.holder_of(key)) or not holder.leaving:
            return False
        nominated = self._engine.nominations_on(holder.node)
        if gpus := set(self._usage.gpus_of(key)):
            return any(gpus.intersection(each.gpus) for each in nominated)
        return self._usage.is_one_gangs(key) and any(each.requirements.claims for each in nominated)
