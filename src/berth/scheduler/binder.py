"""Carries out the engine's placements, and checks that a gang can be bound before others are evicted for it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus

import msgspec

from berth.cache.bind_annotations import bind_annotations
from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder
from berth.engine.cycle.decisions import Start
from berth.engine.state.assignment import Assignment, is_crowded_out
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.model.reasons import BindRefused, Reason, WaitingForGang
from berth.scheduler import metrics
from berth.scheduler.backoff import Backoff
from berth.scheduler.claims.claim_binder import BINDING_SECONDS, ClaimBinder, Placement
from berth.scheduler.claims.gpu_claim import allocate, create_claim
from berth.scheduler.claims.reasons import PreparingDevices, PreparingDevicesFailed
from berth.scheduler.main_gangs import MainGangs
from berth.scheduler.pod_events import PodEvents
from berth.scheduler.volume_binder import REFUSALS, VolumeBinder
from berth.translate.objects import names
from berth.translate.objects.core import Pod, pod_path, seconds
from berth.translate.objects.decode import from_json
from berth.translate.volumes.claims import mounts_of
from berth.translate.volumes.reasons import Provisioning, ProvisioningFailed
from berth.translate.workloads.gang_keys import workload_gang_name
from berth.translate.workloads.spec.gke_gate import is_gated, pinned
from berth.translate.workloads.spec.gpu_claim import claim_of

log = logging.getLogger(__name__)

IN_FLIGHT = 32
"""More binds at once made the API server no faster."""

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 1

_MOST_TRIES = 20
"""After this many, a write counts as refused. If the API server is down that long, the Lease is lost anyway."""

_SERVER_TIMEOUT_SECONDS = 60
"""The API server gives up on a request after this long."""

_Tasks = set[asyncio.Task[None]]


@dataclass(frozen=True)
class Overtaken(Reason):
    code = "Overtaken"
    change: str

    def __str__(self) -> str:
        return f"It will be placed again, because {self.change} before it was bound."


@dataclass(frozen=True)
class BindFailed(Reason):
    code = "BindFailed"
    error: str

    def __str__(self) -> str:
        return f"Berth failed while binding it, and will try again. The scheduler's log has more on this: {self.error}"


class Binder:
    def __init__(self, api: Api, cluster: Cluster, changed: asyncio.Event, volume_timeout: float, term: int) -> None:
        self.events = PodEvents(api, cluster)
        self._api, self._cluster, self._changed, self._volume_timeout = api, cluster, changed, volume_timeout
        self._pods, self._term = cluster.pods, str(term)
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._claim_slots = asyncio.Semaphore(IN_FLIGHT)
        """A separate limit, or the first gang's binds would queue behind the claims of a whole backlog."""
        self.claims = ClaimBinder(api, cluster, self._claim_slots)
        self._preparations: _Tasks = set()
        self._binds: _Tasks = set()
        self._checks: dict[str, asyncio.Task[bool]] = {}
        self._main_gangs = MainGangs(cluster)
        self.backoff = Backoff()
        self._dry_runs_first = False
        """Dry runs double a gang's requests, so they begin only when the API server is seen to refuse a bind."""
        self.delayed: dict[str, Reason] = {}
        """Why each pod that has been assigned a node is not being bound yet."""

    def start(self, start: Start) -> None:
        members, assignments = self._pods.by_uid, start.assignments
        title = self._pods.title(start.gang)
        log.info("placed %s on %s", title, _some_nodes(assignments), extra={"gang": title})
        metrics.WAIT.observe(max(0, time.time() - seconds(members[assignments[0].uid].pod.metadata.creation_timestamp)))
        pods = [members[assignment.uid].pod for assignment in assignments]
        needs_more = any(mounts_of(pod) or claim_of(pod) or self.claims.has_claims(pod) for pod in pods)
        main = self._cluster.engine.main_gang(start.gang)
        if main and (binds := self._main_gangs.binds_of(main)):
            self._spawn(self._preparations, assignments, self._prepare_after(main, binds, assignments))
        elif needs_more or (self._dry_runs_first and len(pods) > 1):
            self._spawn(self._preparations, assignments, self._prepare(assignments))
        else:
            self._bind_all(assignments)

    async def may_evict_for(self, gang: str) -> bool:
        """Whether a gang that waits for its victims could be bound if they left. If not, it is told why, and backs off.

        Its volumes and claims are really created, since a dry run shows neither a provisioner's failure nor a quota
        that has room for only some of the claims.
        """
        if gang not in self._checks:
            self._checks[gang] = asyncio.create_task(self._check(gang))
        return await asyncio.shield(self._checks[gang])

    def is_busy(self) -> bool:
        return len(self._binds) >= IN_FLIGHT or self._claim_slots.locked()

    async def finish(self, timeout: float) -> None:
        """Wait for the binds in flight, so that no gang is left partly bound."""
        for task in (*self._preparations, *self._checks.values()):
            task.cancel()
        self._main_gangs.stop()
        if self._binds:
            await asyncio.wait(self._binds, timeout=timeout)

    def _spawn(self, tasks: _Tasks, assignments: Sequence[Assignment], work: Coroutine[None, None, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            # Undo the placement. Raising would stop all scheduling, and ignoring it would leak the assignment.
            if not task.cancelled() and (error := task.exception()):
                log.error("cannot bind %s", self._pods.title(assignments[0].gang or ""), exc_info=error)
                self._take_back([each.uid for each in assignments], BindFailed(repr(error)))

        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(ended)

    async def _check(self, gang: str) -> bool:
        try:
            if not (binds := self._nominated_nodes(gang)):
                return False
            uids = list(binds)
            if self.backoff.inherited_wait(gang, time.time()):
                name = self._pods.by_uid[uids[0]].pod.metadata.name
                self._take_back(uids, BindRefused(name, "that was under an earlier leader, after others were evicted"))
                return False
            try:
                obstacle = await _first(self._dry_run(uid, node, {}) for uid, node in binds.items())
                obstacle = obstacle or await _first(map(self._create_claim, uids))
                obstacle = obstacle or self._missing_node(binds.values()) or await self.claims.check(binds)
                obstacle = obstacle or await self._await_volumes(binds, lambda: self._no_longer_waits(uids))
            except Exception as error:  # Raising would stop all scheduling.
                log.exception("cannot check the binds of %s", self._pods.title(gang))
                obstacle = BindFailed(repr(error))
            if self._no_longer_waits(uids):
                return False
            if obstacle:
                self._take_back(uids, obstacle)
            elif self._nominated_nodes(gang) == binds:  # Otherwise its victims may no longer be in its way.
                self.backoff.evicted_for(gang, time.time())
                return True
            return False
        finally:
            del self._checks[gang]

    def _nominated_nodes(self, gang: str) -> dict[str, str]:
        """By UID, for each of the gang's pods that exists."""
        waiting, engine = self._pods.waiting.get(gang), self._cluster.engine
        uids = (uid for pod_set in (waiting.members if waiting else ()) for uid in pod_set if not is_placeholder(uid))
        return {uid: node for uid in uids if (node := engine.nominated_node(uid))}

    def _missing_node(self, nodes: Iterable[str]) -> Reason | None:
        known = self._cluster.engine.nodes
        return next((Overtaken(f"node {node} went away") for node in nodes if node not in known), None)

    def _no_longer_waits(self, uids: Iterable[str]) -> Reason | None:
        changed = any(self._pods.assignment(uid) or not self._unbound(uid) for uid in uids)
        return Overtaken("a member was placed or deleted") if changed else None

    async def _prepare_after(self, main: str, binds: Awaitable[bool], assignments: Sequence[Assignment]) -> None:
        uids = [each.uid for each in assignments]
        self.delayed |= dict.fromkeys(uids, WaitingForGang(workload_gang_name(main)))
        is_bound = await binds
        for uid in uids:
            self.delayed.pop(uid, None)
        if is_bound:
            await self._prepare(assignments)
        else:
            self._take_back(uids, Overtaken("its gang lost its place"))

    async def _prepare(self, assignments: Sequence[Assignment]) -> None:
        """Bind the whole gang if nothing stands in the way of any member, and otherwise undo its placement."""
        obstacle = await self._await_volumes(_nodes(assignments), lambda: self._first_change(assignments))
        if not obstacle and self._dry_runs_first and len(assignments) > 1:
            obstacle = await _first(
                self._dry_run(each.uid, each.node, bind_annotations(self._cluster, each)) for each in assignments
            )
        obstacle = obstacle or await _first(map(self._allocate, assignments))
        claims = self._claims_of(assignments)
        obstacle = obstacle or self._first_change(assignments)
        if obstacle := obstacle or (await self._await_devices(assignments, claims) if claims.pods else None):
            await self.claims.withdraw(claims)
            self._take_back([each.uid for each in assignments], obstacle)
        else:
            self._bind_all([now for each in assignments if (now := self._pods.assignment(each.uid))])

    def _claims_of(self, assignments: Iterable[Assignment]) -> Placement:
        pods = ((self._unbound(each.uid), each.node) for each in assignments)
        return Placement([(pod, node) for pod, node in pods if pod and self.claims.has_claims(pod)])

    async def _await_devices(self, assignments: Sequence[Assignment], claims: Placement) -> Reason | None:
        if refusal := await self.claims.write(claims):
            return refusal
        deadline, uids = time.monotonic() + BINDING_SECONDS, [each.uid for each in assignments]
        try:
            while isinstance(why := self._first_change(assignments) or self.claims.obstacle(claims), PreparingDevices):
                if time.monotonic() > deadline:
                    problem = f"did not report {why.condition} within {BINDING_SECONDS} s"
                    return PreparingDevicesFailed(why.claim, why.device, problem)
                self.delayed |= dict.fromkeys(uids, why)
                await asyncio.sleep(_POLL_SECONDS)
            return why
        finally:
            for uid in uids:
                self.delayed.pop(uid, None)

    async def _await_volumes(self, nodes: Mapping[str, str], change: Callable[[], Reason | None]) -> Reason | None:
        """`nodes` has each pod's node by UID, and `change` gives a reason to stop waiting."""
        pods = ((pod, node) for uid, node in nodes.items() if (pod := self._unbound(uid)))
        mounts = [(mount, node) for pod, node in pods for mount in mounts_of(pod)]
        volumes = VolumeBinder(self._api, self._cluster, self._slots, mounts)
        deadline, uids = time.monotonic() + self._volume_timeout, list(nodes)
        try:
            while isinstance(reason := change() or await volumes.advance(), Provisioning):
                if time.monotonic() > deadline:
                    return volumes.give_up(self._volume_timeout)
                self.delayed |= dict.fromkeys(uids, reason)
                await asyncio.sleep(_POLL_SECONDS)
            return reason
        finally:
            for uid in uids:
                self.delayed.pop(uid, None)

    async def _dry_run(self, uid: str, node: str, annotations: dict[str, str]) -> Reason | None:
        async def write(pod: Pod) -> None:
            try:
                async with self._slots:
                    await self._write(pod, node, annotations, {"dryRun": "All"})
            except ApiError as error:
                if not error.outdated:
                    raise

        return await self._with_retries(uid, write)

    async def _create_claim(self, uid: str) -> Reason | None:
        async def write(pod: Pod) -> None:
            if claim_of(pod):
                async with self._claim_slots:
                    await create_claim(self._api, pod, may_exist=True)

        return await self._with_retries(uid, write)

    async def _allocate(self, assignment: Assignment) -> Reason | None:
        """Before any member is bound, since a pod whose claim is refused would hold its node and never start."""

        async def write(pod: Pod) -> Reason | None:
            if not claim_of(pod):
                return None
            async with self._claim_slots:
                if change := self._node_change(assignment):
                    return change
                offered = self._cluster.nodes.devices(assignment.node)
                devices = [offered[gpu] for gpu in assignment.gpus] if offered else []
                share, tried = assignment.requirements.gpus.memory, (assignment.gang or "") in self.backoff
                await allocate(self._api, pod, assignment.node, devices, share, may_exist=tried)
            return None

        return await self._with_retries(assignment.uid, write)

    async def _with_retries(self, uid: str, write: Callable[[Pod], Awaitable[Reason | None]]) -> Reason | None:
        """For a write that is safe to repeat."""
        failures = 0
        while pod := self._unbound(uid):
            try:
                return await write(pod)
            except ApiError as error:
                log.warning("%s", error)
                failures += 1
                if error.status in REFUSALS or failures >= _MOST_TRIES:
                    return BindRefused(pod.metadata.name, str(error))
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    def _bind_all(self, assignments: Sequence[Assignment]) -> None:
        pods, left = [self._pods.by_uid[each.uid].pod for each in assignments], {each.uid for each in assignments}

        async def bind(assignment: Assignment, annotations: dict[str, str]) -> None:
            if await self._bind(assignment, annotations):
                left.remove(assignment.uid)
                if not left and not is_gated(pods[0].spec):  # kube-scheduler binds a pinned pod, and says so itself.
                    self.events.bound(pods, _some_nodes(assignments))

        for assignment in assignments:
            self._spawn(self._binds, [assignment], bind(assignment, bind_annotations(self._cluster, assignment)))

    async def _write(
        self, pod: Pod, node: str, annotations: dict[str, str], params: dict[str, str] | None = None
    ) -> None:
        """One write sets the node and the annotations. The UID protects a new pod of the same name."""
        # The chart's admission policy checks the leader's term, and so refuses a former leader's late write.
        annotations = {**annotations, names.TERM: self._term}
        path, meta = pod_path(pod), {"name": pod.metadata.name, "uid": pod.identity, "annotations": annotations}
        if is_gated(pod.spec):
            # A merge patch replaces whole lists, so the resourceVersion protects a concurrent edit of them.
            meta["resourceVersion"] = pod.metadata.resource_version
            patch = {"metadata": meta, "spec": _pin(pod, node)}
            await self._api.request("PATCH", path, patch, content_type=MERGE_PATCH, params=params)
        else:
            binding = {"apiVersion": "v1", "kind": "Binding", "target": {"kind": "Node", "name": node}}
            await self._api.request("POST", f"{path}/binding", {**binding, "metadata": meta}, params=params)

    async def _bind(self, assignment: Assignment, annotations: dict[str, str]) -> bool:
        try:
            obstacle = await self._bind_with_retries(assignment, annotations)
        finally:
            self.delayed.pop(assignment.uid, None)
        if obstacle:
            self._dry_runs_first |= isinstance(obstacle, BindRefused)
            await self.claims.withdraw(self._claims_of([assignment]))
            self._take_back([assignment.uid], obstacle)
        return not obstacle

    async def _bind_with_retries(self, assignment: Assignment, annotations: dict[str, str]) -> Reason | None:
        """Retry until the pod is bound or gone. Returns a reason only when no request has succeeded or still can."""
        in_doubt, failures = False, 0
        while pod := self._unbound(assignment.uid):
            gated = is_gated(pod.spec)
            try:
                async with self._slots:
                    if not in_doubt and (change := self._node_change(assignment)):
                        return change
                    await self._write(pod, assignment.node, annotations)
                metrics.BINDS.labels("bound").inc()
                if not gated:  # A pod whose gate was just lifted may name Berth, and then needs a bind too.
                    break
            except ApiError as error:
                metrics.BINDS.labels("outdated" if error.outdated else "failed").inc()
                # The server says 409 of a bound or terminating pod, but also of a write that etcd did not confirm.
                if error.outdated and not gated and await self._still_waits(pod) is False:
                    break
                in_doubt |= _may_have_succeeded(error)
                if not (error.outdated and gated):  # The watch will bring the version to patch.
                    log.warning("%s", error)
                    self.delayed[assignment.uid] = refusal = BindRefused(pod.metadata.name, str(error))
                    failures += 1
                    if in_doubt and failures >= _MOST_TRIES:
                        await asyncio.sleep(_SERVER_TIMEOUT_SECONDS)
                    # Admission can refuse a retry even though the first request succeeded, so check the pod.
                    is_over = error.status in REFUSALS or failures >= _MOST_TRIES
                    if is_over and (not in_doubt or await self._still_waits(pod)):
                        return refusal
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def _still_waits(self, pod: Pod) -> bool | None:
        """Whether the pod exists and is not terminating, bound or newly pinned. None if the request fails."""
        try:
            now = from_json(await self._api.request("GET", pod_path(pod)), Pod)
        except ApiError as error:
            return False if error.status == HTTPStatus.NOT_FOUND else None
        stays = now.identity == pod.identity and not now.metadata.deletion_timestamp
        return stays and not now.spec.node_name and is_gated(now.spec) == is_gated(pod.spec)

    def _unbound(self, uid: str) -> Pod | None:
        member = self._pods.by_uid.get(uid)
        return member.pod if member and not member.pod.spec.node_name else None

    def _first_change(self, assignments: Iterable[Assignment]) -> Reason | None:
        return next(filter(None, (self._member_change(each) or self._node_change(each) for each in assignments)), None)

    def _member_change(self, assignment: Assignment) -> Reason | None:
        current = self._pods.assignment(assignment.uid)
        stays = current and current.node == assignment.node and self._pods.by_uid[assignment.uid].active
        return None if stays else Overtaken("a member left the gang")

    def _node_change(self, assignment: Assignment) -> Reason | None:
        engine = self._cluster.engine
        if (node := engine.nodes.get(assignment.node)) is None:
            return self._missing_node([assignment.node])
        cards = node.devices.gpus
        if any(gpu >= len(cards) or not cards[gpu].healthy for gpu in assignment.gpus):
            return Overtaken(f"node {assignment.node} lost a GPU")
        for taint in node.taints:
            if not assignment.requirements.rules.tolerates(taint):
                return Overtaken(f"node {assignment.node} gained the taint {taint.key}")
        if is_crowded_out(assignment, node, engine.assignments_on(node.name)):
            return Overtaken(f"another pod took its room on node {assignment.node}")
        return None

    def _take_back(self, uids: list[str], reason: Reason) -> None:
        """Of one gang."""

        def ask_again() -> None:
            for uid in uids:
                self._pods.lift_refusal(uid)
            self._changed.set()

        gang = next((member.gang for uid in uids if (member := self._pods.by_uid.get(uid))), "")
        for uid in uids:
            self._pods.take_back(uid, reason)
        self._changed.set()
        # Back off after these, which would recur at once. The next placement avoids the other causes by itself.
        recurs = isinstance(reason, BindRefused | BindFailed | ProvisioningFailed | PreparingDevicesFailed)
        pause = self.backoff.failed(gang, time.time()) if recurs else 0
        log.info("took back a placement, and will try again in %.0f s: %s", pause, reason)
        asyncio.get_running_loop().call_later(pause, ask_again)


def _nodes(assignments: Iterable[Assignment]) -> dict[str, str]:
    return {assignment.uid: assignment.node for assignment in assignments}


def _some_nodes(assignments: Iterable[Assignment]) -> str:
    nodes = sorted({assignment.node for assignment in assignments})
    return ", ".join(nodes[:8]) + ", ..." * bool(nodes[8:])


def _may_have_succeeded(error: ApiError) -> bool:
    refused = HTTPStatus.BAD_REQUEST <= error.status < HTTPStatus.INTERNAL_SERVER_ERROR
    return not refused or error.status == HTTPStatus.CONFLICT


def _pin(pod: Pod, node: str) -> object:
    """Only what changes, since Berth has not read the rest of the pod's affinity."""
    spec = msgspec.to_builtins(pinned(pod.spec, node))
    return {"affinity": {"nodeAffinity": spec["affinity"]["nodeAffinity"]}, "schedulingGates": spec["schedulingGates"]}


async def _first(checks: Iterable[Awaitable[Reason | None]]) -> Reason | None:
    return next(filter(None, await asyncio.gather(*checks)), None)
