"""The scheduler's tasks, for one term as leader."""

import asyncio
import gc
import logging
import time
from collections.abc import Coroutine

from berth.cache.cluster import Cluster
from berth.cache.takeover import restore_counts, take_over
from berth.engine.cycle.decisions import Start
from berth.informer.watching import SOURCES, Informer
from berth.kube.api import Api, ApiError
from berth.model.reasons import Reason
from berth.scheduler import metrics
from berth.scheduler.api_service import ApiServiceKeeper
from berth.scheduler.autoscaling.protector import Protector
from berth.scheduler.autoscaling.stand_ins import StandInKeeper
from berth.scheduler.binder import Binder
from berth.scheduler.device_seconds import DeviceSeconds
from berth.scheduler.evictor import Evictor
from berth.scheduler.forecaster import Forecaster
from berth.scheduler.handover import Handover, Memory
from berth.scheduler.jobs.dependencies import DependencyKeeper
from berth.scheduler.jobs.last_lines import LastLinesKeeper
from berth.scheduler.pod_conditions import ConditionWriter
from berth.scheduler.quotas.keeper import QuotaKeeper
from berth.scheduler.restarts.restarter import Restarter
from berth.scheduler.status_writer import StatusWriter
from berth.scheduler.stranded_pods import StrandedPodDeleter
from berth.scheduler.summary_writer import SummaryWriter
from berth.scheduler.team_labels import TeamLabeller
from berth.scheduler.volcano_podgroups import VOLCANO, Enqueuer
from berth.translate.objects.core import Metadata, Node, Object, Pod
from berth.translate.objects.settings import Settings

log = logging.getLogger(__name__)

_TIME_BUDGET_SECONDS = 0.02
"""Deciding pauses this often, so that binds and watches keep moving."""

_GATHER_SECONDS = 0.02
"""While binds are queueing, changes gather for this long. Otherwise each bind would set off a cycle."""

_REPORT_SECONDS = 0.5
_BUSY_REPORT_SECONDS = 2
"""While binds are queueing, what is reported is soon out of date."""

_REPORT_SHARE = 0.1
"""The most of its time that the scheduler spends working out what to report."""

_COUNTS_SECONDS = 60
"""Users' counts and holds' budgets change all the time, so they are stored only this often."""

_SHUTDOWN_SECONDS = 20
_RETRY_SECONDS = 0.5

_YOUNG_OBJECTS = 20_000
_COLLECT_SECONDS = 20


async def _collect_garbage() -> None:
    """Run full collections on a timer. By default Python would run many while a large cluster is being listed."""
    gc.set_threshold(_YOUNG_OBJECTS)
    while True:
        await asyncio.sleep(_COLLECT_SECONDS)
        gc.collect()


class Scheduler:
    def __init__(
        self, api: Api, settings: Settings, notice: float, volume_timeout: float, term: int, namespace: str
    ) -> None:
        self._cluster = Cluster(settings)
        self._changed = asyncio.Event()
        self._informer = Informer(api, self._cluster, self._changed)
        # Binds, evictions and restarts must not queue behind the conditions of thousands of waiting pods.
        self._binder = Binder(api.with_own_queue(), self._cluster, self._changed, volume_timeout, term)
        self._evictor = Evictor(api.with_own_queue(), self._cluster, self._changed, notice, self._binder.may_evict_for)
        self._restarter = Restarter(api.with_own_queue(), self._cluster, lambda: self.current, self._spawn)
        self._dependencies = DependencyKeeper(api, self._cluster.pods.owners)
        self._last_lines = LastLinesKeeper(api, self._cluster.pods.owners)
        self._informer.observer = self._observe
        self._quotas = QuotaKeeper(api, self._cluster, self._evictor.requeuer)
        self._stand_ins = StandInKeeper(api, self._cluster)
        self._protector = Protector(api, self._cluster, self._binder.delayed)
        self._condition_writer = ConditionWriter(
            api, self._cluster, self._binder.events, self._binder.delayed, self._qualify
        )
        self._status_writer = StatusWriter(api, self._cluster)
        self._stranded_pods = StrandedPodDeleter(api, self._cluster)
        self._enqueuer = Enqueuer(api)
        self._summary_writer = SummaryWriter(api, self._cluster, namespace)
        self._handover = Handover(api, namespace, "memory", Memory)
        self._api_service = ApiServiceKeeper(api, namespace)
        self._team_labeller = TeamLabeller(api, self._cluster)
        self._device_seconds = DeviceSeconds(self._cluster)
        self._forecaster = Forecaster(self._cluster, notice, self._is_settled, self._is_busy)
        self._counts_due = 0.0
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def current(self) -> bool:
        return self._informer.current

    async def run(self, stop: asyncio.Event) -> None:
        async with self._group:
            for work in (self._begin(), _collect_garbage(), *map(self._informer.follow, SOURCES)):
                self._spawn(work)
            for work in (self._quotas.follow(), self._stand_ins.keep(), self._api_service.run()):
                self._spawn(work)
            self._spawn(self._binder.events.keep_sending(self._binder.is_busy))
            if VOLCANO in self._cluster.settings.scheduler_names:
                self._spawn(self._enqueuer.follow())
            await stop.wait()
            for task in self._tasks:
                task.cancel()
        await self._binder.finish(_SHUTDOWN_SECONDS)
        if self._cluster.engine.now:  # Otherwise it has not taken over, and the last leader's memory stands.
            await self._hand_over(last=True)

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _observe(self, item: Object, gone: bool) -> None:
        for observer in (self._restarter, self._dependencies, self._last_lines):
            observer.observe(item, gone)

    def _is_settled(self) -> bool:
        """Whether the engine has been told the time, and has all the facts."""
        return self.current and self._cluster.engine.now > 0

    def _is_busy(self) -> bool:
        return self._changed.is_set() or self._binder.is_busy()

    def _qualify(self, pod: Pod, reason: Reason) -> Reason:
        return self._quotas.qualify(pod, self._stand_ins.qualify(pod, reason))

    async def _begin(self) -> None:
        """Undo a former leader's half-written claims first, or their devices would seem to be somebody else's."""
        await self._read_handover()
        while not self.current:
            await asyncio.sleep(0.02)
        self._cluster.sync()
        await self._binder.claims.sweep()
        while not self.current:
            await asyncio.sleep(0.02)
        memory = self._handover.value or Memory()
        self._binder.backoff.inherit(memory.failures)
        self._cluster.partial_gangs.inherit(memory.deadlines)
        for node in take_over(self._cluster, memory.lost_members, time.time()):
            self._restarter.observe(Node(Metadata(node)), gone=True)
        if memory.counts:
            restore_counts(self._cluster, memory.counts, time.time())
        self._changed.set()
        for work in (self._decide(), self._report(), self._binder.claims.keep_sweeping(lambda: self.current)):
            self._spawn(work)
        self._spawn(self._forecaster.run())

    async def _read_handover(self) -> None:
        """A term often begins while the API server is unwell, and this leader's first write would replace it all."""
        while True:
            try:
                return await self._handover.read()
            except ApiError as error:
                log.warning("cannot read what the last leader left: %s", error)
                if not error.transient_for_a_read:
                    return None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _hand_over(self, last: bool = False) -> None:
        cluster = self._cluster
        memory = Memory(
            cluster.kept_room.lost_members(), cluster.partial_gangs.deadlines(), self._binder.backoff.costly()
        )
        if last or time.monotonic() >= self._counts_due:
            self._counts_due, counts = time.monotonic() + _COUNTS_SECONDS, cluster.engine.counts()
            memory.counts = counts if any(counts) else None
        elif self._handover.value:
            memory.counts = self._handover.value.counts
        try:
            await self._handover.write(memory if memory != Memory() else None)
        except ApiError as error:
            log.warning("%s", error)

    async def _decide(self) -> None:
        ready = False
        while True:
            await self._changed.wait()
            self._changed.clear()
            metrics.CURRENT.set(self.current)
            if self._informer.current:
                if not ready:
                    log.info("ready, with %d nodes", len(self._cluster.engine.nodes))
                ready = True
                if self._decide_for_a_while() and self._binder.is_busy():
                    await asyncio.sleep(_GATHER_SECONDS)
            await asyncio.sleep(0)

    async def _report(self) -> None:
        """Write statuses periodically. It runs the engine too, so that timeouts fire when no object changes."""
        busy = 0.0
        while True:
            least = _BUSY_REPORT_SECONDS if self._binder.is_busy() else _REPORT_SECONDS
            await asyncio.sleep(max(least, busy / _REPORT_SHARE))
            if self._informer.current and self._decide_for_a_while():
                began = time.monotonic()
                self._restarter.review()
                self._device_seconds.count()
                turns = self._quotas.review()
                self._stand_ins.review()
                protections = self._protector.outdated()
                reasons, statuses = self._condition_writer.outdated(), self._status_writer.outdated()
                summary = self._summary_writer.outdated()
                busy = time.monotonic() - began
                await asyncio.gather(
                    self._protector.write(protections),
                    self._condition_writer.write(reasons),
                    self._condition_writer.announce(),
                    self._status_writer.write(statuses),
                    self._summary_writer.write(summary),
                    self._evictor.requeuer.resume_due(),
                    self._quotas.write(turns),
                    self._stranded_pods.clear(),
                    self._enqueuer.write(),
                    self._dependencies.write(),
                    self._last_lines.write(),
                    self._team_labeller.write(),
                    self._hand_over(),
                )

    @metrics.DECIDING.time()
    def _decide_for_a_while(self) -> bool:
        """Returns False if the time budget ran out with decisions still to make."""
        deadline = time.monotonic() + _TIME_BUDGET_SECONDS
        for turn in self._cluster.turns(time.time()):
            for decision in turn:
                if isinstance(decision, Start):
                    self._binder.start(decision)
                else:
                    self._spawn(self._evictor.evict(decision))
            if time.monotonic() > deadline:
                self._changed.set()
                return False
        return True
