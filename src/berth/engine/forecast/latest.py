"""Which starts of a play can be promised. In that play every gang runs to its max-runtime, or else for ever.

The cluster will differ from the play in two ways. Gangs will arrive, so a start counts only if its room is freed all
at once, or is under a hold that does not lapse. And work will end early, so it counts only if every gang that is ahead
of it, and could use that room, has a promised start too and will leave room enough for it.
"""

from collections import Counter
from functools import cache
from itertools import takewhile
from math import inf

import numpy as np

from berth.engine.cycle.decisions import Start
from berth.engine.cycle.idle_budget import FIRM_AFTER
from berth.engine.engine import Engine
from berth.engine.forecast.play import Step
from berth.model.gang import Gang


class LatestStarts:
    def __init__(self, engine: Engine, notice: float) -> None:
        self._engine, self._notice, self._began = engine, notice, engine.now + FIRM_AFTER
        self.times: dict[str, float] = {}
        in_order = sorted(engine.waiting_gangs(), key=lambda gang: (-gang.policy.priority, gang.created))
        self._waiting = {gang.key: gang for gang in in_order if not gang.blocked}
        self._rows_for = cache(engine.rows_that_could_serve)
        self._freed: dict[tuple[str, int], float] = {}
        self._held: dict[str, dict[tuple[str, int] | None, float]] = {}
        """By gang, since when it has held each device. None stands for its tenant's seats."""
        self._largest_on_row = np.full(len(engine.nodes), inf)
        """The most devices that a gang can be promised there: those of the smallest gang that came before it."""
        self._largest_in_cells: dict[str | None, float] = {}
        self._moment, self._is_date = -inf, False
        self._spare: Counter[str | None] = Counter()
        """By tenant, the devices that were freed at this moment, less those taken."""
        self._last_start: dict[str | None, float] = {}
        """By tenant, of a gang in its cells."""

    def add(self, step: Step) -> None:
        # A gang that evicts starts a step or two after whatever let it, once its victims have gone.
        if step.time > self._moment + self._notice:
            self._moment, self._is_date, self._spare = step.time, False, Counter()
        self._is_date |= step.is_date
        for pod in step.ended:
            self._freed |= {(pod.node, gpu): step.time for gpu in pod.gpus}
            self._spare[pod.policy.tenant] += len(pod.gpus)
        started = [(gang, start) for start in step.starts if (gang := self._waiting.get(start.gang))]
        keys = {gang.key for gang, _ in started}
        for gang, start in started:
            in_cells, nodes = not self._engine.borrows(start.assignments[0]), [pod.node for pod in start.assignments]
            was_safe = self._is_date or (self._had_its_seats(start) if in_cells else self._had_its_devices(start))
            if was_safe and self._is_undisputed(gang, in_cells, nodes, keys):
                self.times[gang.key] = step.time
        for gang, _ in started:
            # One with no promise may take the place of any behind it.
            size, rows, tenant = (
                gang.group.devices if gang.key in self.times else -1,
                self._rows_for(gang.group),
                gang.policy.tenant,
            )
            self._largest_on_row[rows] = np.minimum(self._largest_on_row[rows], size)
            self._largest_in_cells[tenant] = min(size, self._largest_in_cells.get(tenant, inf))
            del self._waiting[gang.key]
        self._note_holds(step.time)

    def _had_its_devices(self, start: Start) -> bool:
        held, devices = (
            self._held.get(start.gang, {}),
            [(pod.node, gpu) for pod in start.assignments for gpu in pod.gpus],
        )
        return all(self._freed.get(each, self._began) >= held.get(each, self._moment) for each in devices)

    def _had_its_seats(self, start: Start) -> bool:
        """Seats move, and borrowers in them are evicted, so only the tenant's own count of devices tells."""
        tenant = start.assignments[0].policy.tenant
        self._spare[tenant] -= sum(len(pod.gpus) for pod in start.assignments)
        previous, self._last_start[tenant] = self._last_start.get(tenant, -inf), start.at
        held_since = self._held.get(start.gang, {}).get(None, self._moment)
        return self._spare[tenant] >= 0 or held_since <= max(previous, self._began)

    def _is_undisputed(self, gang: Gang, in_cells: bool, nodes: list[str], besides: set[str]) -> bool:
        before = takewhile(lambda other: other is not gang, self._waiting.values())
        tenant, ahead = gang.policy.tenant, (each for each in before if each.key not in besides)
        if in_cells:
            return gang.group.devices <= self._largest_in_cells.get(tenant, inf) and all(
                each.policy.tenant != tenant for each in ahead
            )
        rows = [self._engine.layout.rows_of[node][0] for node in nodes]
        is_small_enough = gang.group.devices <= self._largest_on_row[rows].min()
        return is_small_enough and not any(self._rows_for(each.group)[rows].any() for each in ahead)

    def _note_holds(self, now: float) -> None:
        holds, before, self._held = self._engine.firm_holds(), self._held, {}
        for key, plan in holds.items():
            devices = [(each.node, gpu) for each in plan.proposal for gpu in each.gpus]
            self._held[key] = {
                each: before.get(key, {}).get(each, now) for each in ([None] if plan.guaranteed else devices)
            }
            gang = self._waiting.get(key)
            if gang and now <= self._began and self._is_undisputed(gang, plan.guaranteed, [*plan.nodes], set()):
                self.times[key] = max(now, plan.ready) + self._notice
