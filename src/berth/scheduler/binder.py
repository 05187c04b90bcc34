"""Carries out the engine's placements."""

import asyncio
import logging
from http import HTTPStatus

from berth.engine.booking import Booking
from berth.engine.decisions import Start
from berth.kube.api import Api, ApiError
from berth.manifests.cluster import Cluster
from berth.manifests.schema import Pod
from berth.model.reasons import BindRefused

log = logging.getLogger(__name__)

IN_FLIGHT = 32
"""More binds at once made the API server no faster."""

_RETRY_SECONDS = 1
_REFUSAL_SECONDS = 10


def pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}"


class Binder:
    def __init__(self, api: Api, cluster: Cluster, changed: asyncio.Event) -> None:
        self._api, self._cluster, self._changed = api, cluster, changed
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, start: Start) -> None:
        members = self._cluster.workloads.members
        hosts = sorted({booking.host for booking in start.bookings})
        title = self._cluster.workloads.title(start.gang)
        log.info("placed %s on %s%s", title, ", ".join(hosts[:8]), ", ..." * bool(hosts[8:]))
        for booking in start.bookings:
            task = asyncio.create_task(self._bind(members[booking.uid].pod, self._binding(booking)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def finish(self, seconds: float) -> None:
        """Let the binds that are under way land, so that no gang is left in part."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)

    def _binding(self, booking: Booking) -> object:
        # The annotations land in the same write as the node, and the UID keeps a namesake from being bound.
        name = self._cluster.workloads.members[booking.uid].pod.metadata.name
        return {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {
                "name": name,
                "uid": booking.uid,
                "annotations": self._cluster.bind_annotations(booking),
            },
            "target": {"kind": "Node", "name": booking.host},
        }

    async def _bind(self, pod: Pod, binding: object) -> None:
        while self._unbound(pod.identity):
            try:
                async with self._slots:
                    await self._api.request("POST", f"{pod_path(pod)}/binding", binding)
                return
            except ApiError as error:
                if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                    return  # It is gone, going or bound already. The watch will say which.
                log.warning("%s", error)
                if error.status in (
                    HTTPStatus.BAD_REQUEST,
                    HTTPStatus.FORBIDDEN,
                    HTTPStatus.UNPROCESSABLE_ENTITY,
                ):
                    self._give_up(pod, error)
                    return
            # The bind may have landed, so its room stays booked. Asking again is harmless.
            await asyncio.sleep(_RETRY_SECONDS)

    def _unbound(self, uid: str) -> bool:
        member = self._cluster.workloads.members.get(uid)
        return member is not None and not member.pod.spec.node_name

    def _give_up(self, pod: Pod, error: ApiError) -> None:
        workloads = self._cluster.workloads

        def ask_again() -> None:
            workloads.lift_refusal(pod.identity)
            self._changed.set()

        workloads.take_back(pod.identity, BindRefused(pod.metadata.name, str(error)))
        self._changed.set()
        asyncio.get_running_loop().call_later(_REFUSAL_SECONDS, ask_again)
