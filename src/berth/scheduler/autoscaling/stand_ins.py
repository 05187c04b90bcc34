"""Keeps as many stand-ins as the waiting gangs need. A name says what each asks for, so a restart keeps them."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from fractions import Fraction
from typing import Any

import msgspec

from berth.cache.autoscaling.demand import Demand, Option, demand_of
from berth.cache.cluster import Cluster
from berth.informer.snapshot import list_once
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import timestamp
from berth.model.reasons import CellsLackNodes, Reason
from berth.translate.objects.core import Owner, Part, Pod, pod_path, seconds
from berth.translate.objects.decode import from_json
from berth.translate.workloads.stand_in import SHAPE, Shape

log = logging.getLogger(__name__)

_EVERY_SECONDS = 2
_RETRY_SECONDS = 30
_MOST_WRITES = 64
_MOST_ALIKE = 2048

_REFUSALS = "NotTriggerScaleUp", "FailedScheduling"
"""The Events by which cluster-autoscaler and Karpenter say that they can add no node for a pod."""
_REFUSAL_SECONDS = 10
_PATIENCE_SECONDS = 120
"""Once every option has been refused, each is tried for this long in turn."""

_MESSAGE = "It stands in for pods that wait for nodes, so that an autoscaler adds them. It will never run."


class _Event(Part):
    involved_object: Owner


class _User(Part):
    username: str = ""
    uid: str = ""


class _Identity(Part):
    user_info: _User = msgspec.field(default_factory=_User)


class _Review(Part):
    status: _Identity = msgspec.field(default_factory=_Identity)


class StandInKeeper:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._demand: Demand | None = None
        self._surveyed = asyncio.Event()
        self._next_survey = self._next_refusals = 0.0
        self._namespace, self._owners = "", list[dict[str, object]]()
        self._may_exist = True
        self._refused_at: dict[str, float] = {}
        """By shape."""
        self._failed_at: dict[str, float] = {}
        """By shape, when the API server last refused a write."""

    def review(self) -> None:
        if (now := time.monotonic()) >= self._next_survey:
            self._next_survey, self._demand = now + _EVERY_SECONDS, demand_of(self._cluster)
            self._surveyed.set()

    def qualify(self, pod: Pod, reason: Reason) -> Reason:
        gang = self._cluster.pods.by_uid[pod.identity].gang
        return CellsLackNodes(reason) if self._demand and gang in self._demand.ask_directly else reason

    async def keep(self) -> None:
        while True:
            await self._surveyed.wait()
            self._surveyed.clear()
            if self._demand and (self._demand.needs or self._may_exist):
                try:
                    await self._reconcile(self._demand)
                except Exception as error:  # Raising would stop all scheduling.
                    log.warning("cannot ask autoscalers for nodes: %s", error, exc_info=not isinstance(error, ApiError))
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _reconcile(self, demand: Demand) -> None:
        if not self._namespace:
            await self._find_namespace()
        listing = await list_once(self._api, self._path("pods"), {"labelSelector": SHAPE})
        existing = {pod.metadata.name: pod for pod in (from_json(each, Pod) for each in listing)}
        await self._note_refusals(demand, list(existing.values()))
        wanted = self._wanted(demand)
        self._may_exist = bool(wanted or existing)
        now = time.monotonic()
        self._failed_at = {shape: at for shape, at in self._failed_at.items() if now < at + _RETRY_SECONDS}
        # Deletions come first, or an autoscaler would for a moment see both of a gang's options.
        surplus = [pod for name, pod in existing.items() if name not in wanted and not pod.metadata.deletion_timestamp]
        await self._each([(pod.metadata.labels[SHAPE], self._delete, pod) for pod in surplus])
        if len(surplus) <= _MOST_WRITES:
            unmarked = [pod for name, pod in existing.items() if name in wanted and not pod.status.conditions]
            missing = [(name, shape) for name, shape in wanted.items() if name not in existing]
            await self._each(
                [(pod.metadata.labels[SHAPE], self._mark, pod) for pod in unmarked]
                + [(shape.name, self._create, shape.manifest(name)) for name, shape in missing]
            )

    def _wanted(self, demand: Demand) -> dict[str, Shape]:
        """By name. Pods that share a node add up, so the fractions are rounded only at the end."""
        amounts: dict[str, Fraction] = {}
        shapes, absorbed = dict[str, Shape](), Counter[str]()
        for need in demand.needs:
            option = min(need.options, key=self._last_refusal)
            name = option.shape.name
            shapes[name], absorbed[name] = option.shape, max(absorbed[name], option.absorbed)
            amounts[name] = amounts.get(name, 0) + need.pods * option.each
        counts = {name: min(math.ceil(amount) + absorbed[name], _MOST_ALIKE) for name, amount in amounts.items()}
        return {f"stand-in-{name}-{n}": shapes[name] for name, count in counts.items() for n in range(count)}

    def _last_refusal(self, option: Option) -> float:
        return self._refused_at.get(option.shape.name, -math.inf)

    async def _note_refusals(self, demand: Demand, existing: list[Pod]) -> None:
        choices = {option.shape.name for need in demand.needs if need.options[1:] for option in need.options}
        self._refused_at = {shape: at for shape, at in self._refused_at.items() if shape in choices}
        if not (choices and existing) or time.monotonic() < self._next_refusals:
            return
        self._next_refusals, refused = time.monotonic() + _REFUSAL_SECONDS, set[str]()
        for reason in _REFUSALS:
            listing = await list_once(self._api, self._path("events"), {"fieldSelector": f"reason={reason}"})
            refused.update(from_json(each, _Event).involved_object.uid for each in listing)
        for pod in existing:
            shape, age = pod.metadata.labels[SHAPE], time.time() - seconds(pod.metadata.creation_timestamp)
            if pod.identity in refused and (shape not in self._refused_at or age > _PATIENCE_SECONDS):
                self._refused_at[shape] = time.monotonic()

    async def _find_namespace(self) -> None:
        """That of the scheduler's service account, which owns the stand-ins so that they go with it."""
        path = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        user = from_json(await self._api.request("POST", path, review), _Review).status.user_info
        match user.username.split(":"):
            case ["system", "serviceaccount", namespace, name]:
                owner = {"apiVersion": "v1", "kind": "ServiceAccount", "name": name, "uid": user.uid}
                self._namespace, self._owners = namespace, [{**owner, "controller": True}] if user.uid else []
            case _:
                self._namespace = "kube-system"

    async def _each(self, writes: list[tuple[str, Callable[[Any], Awaitable[None]], object]]) -> None:
        async def attempt(shape: str, write: Callable[[Any], Awaitable[None]], item: object) -> None:
            try:
                await write(item)
            except ApiError as error:
                if not error.outdated:
                    if shape not in self._failed_at:
                        log.warning("%s", error)
                    self._failed_at[shape] = time.monotonic()

        due = [each for each in writes if each[0] not in self._failed_at]
        await asyncio.gather(*(attempt(*each) for each in due[:_MOST_WRITES]))

    async def _create(self, manifest: dict[str, Any]) -> None:
        manifest["metadata"]["ownerReferences"] = self._owners
        await self._mark(from_json(await self._api.request("POST", self._path("pods"), manifest), Pod))

    async def _mark(self, pod: Pod) -> None:
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": _MESSAGE}
        patch = {"status": {"conditions": [{**condition, "lastTransitionTime": timestamp()}]}}
        await self._api.request("PATCH", f"{pod_path(pod)}/status", patch, content_type=STRATEGIC_PATCH)

    async def _delete(self, pod: Pod) -> None:
        await self._api.request("DELETE", pod_path(pod), {"preconditions": {"uid": pod.identity}})

    def _path(self, plural: str) -> str:
        return f"/api/v1/namespaces/{self._namespace}/{plural}"
