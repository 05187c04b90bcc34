"""The DRA plugin: the kubelet names a claim, and gets back the CDI devices for its containers."""

import asyncio
import logging
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

import grpc
import msgspec

from berth.agent.cdi import CLAIM_KIND, ClaimFiles, ClaimName
from berth.agent.grants import Grant, grants_of
from berth.agent.kubelet import dra_pb2_grpc, registration_pb2_grpc
from berth.agent.kubelet.dra_pb2 import Claims, Device, Prepared, PreparedClaims, Unprepared, UnpreparedClaims
from berth.agent.kubelet.registration_pb2 import Empty, PluginInfo, RegistrationStatus
from berth.agent.offer import Offer, Refusal
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.model.shares import Enforcement
from berth.translate.objects import names
from berth.translate.objects.resource_claims import ResourceClaim

log = logging.getLogger(__name__)

_SOCKET_CHECK_SECONDS = 2
_SWEEP_SECONDS = 300
_GRACE_SECONDS = 1


class _Registration(registration_pb2_grpc.RegistrationServicer):
    async def GetInfo(self, request: Empty, context: object) -> PluginInfo:
        return PluginInfo(type="DRAPlugin", name=names.DRIVER, supported_versions=["v1.DRAPlugin"])

    async def NotifyRegistrationStatus(self, request: RegistrationStatus, context: object) -> Empty:
        if request.plugin_registered:
            log.info("registered with the kubelet")
        else:
            log.error("the kubelet refuses the plugin, which needs Kubernetes 1.34 or later: %s", request.error)
        return Empty()


class Plugin(dra_pb2_grpc.DRAPluginServicer):
    """It serves even while the agent offers no GPUs, so that pods can end, and a pod that cannot start is told why."""

    def __init__(self, api: Api, node: str, files: ClaimFiles, offer: Callable[[], Offer | Refusal]) -> None:
        self._api, self._node, self._files, self._offer = api, node, files, offer

    async def serve(self, socket: Path) -> None:
        while True:
            server = self._server(socket)
            try:
                await server.start()
                # An agent that is being replaced deletes the socket as it exits.
                while socket.exists():
                    await asyncio.sleep(_SOCKET_CHECK_SECONDS)
            finally:
                await server.stop(_GRACE_SECONDS)

    async def sweep(self) -> None:
        """Remove the files of claims that were deleted without a call from the kubelet."""
        while True:
            try:
                for name in self._files.read():
                    if await self._fetch(name) is None:
                        self._files.remove(name.uid)
            except (ApiError, BadInput, OSError) as error:
                log.warning("cannot clear away old CDI files: %s", error)
            await asyncio.sleep(_SWEEP_SECONDS)

    async def NodePrepareResources(self, request: Claims, context: object) -> PreparedClaims:
        claims = [ClaimName(claim.namespace, claim.name, claim.uid) for claim in request.claims]
        return PreparedClaims(claims={claim.uid: await self._prepare(claim) for claim in claims})

    async def NodeUnprepareResources(self, request: Claims, context: object) -> UnpreparedClaims:
        return UnpreparedClaims(claims={claim.uid: self._unprepare(claim.uid) for claim in request.claims})

    def _server(self, socket: Path) -> grpc.aio.Server:
        server = grpc.aio.server()
        registration_pb2_grpc.add_RegistrationServicer_to_server(_Registration(), server)
        dra_pb2_grpc.add_DRAPluginServicer_to_server(self, server)
        try:
            server.add_insecure_port(f"unix:{socket}")
        except RuntimeError:
            raise BadInput(f"cannot listen on {socket}; run as root, and check --kubelet-dir") from None
        return server

    async def _prepare(self, name: ClaimName) -> Prepared:
        try:
            claim, offer = await self._claim(name), self._current_offer()
            grants = {f"{name.uid}-{n}": grant for n, grant in enumerate(grants_of(claim, self._node, offer.machine))}
            # The kubelet may ask again for a claim that is in use. Its pods keep the terms that they started on.
            if grants and name not in self._files.read():
                limited = offer.enforcement is Enforcement.LIMITED
                self._files.write(name, {device: grant.variables(limited) for device, grant in grants.items()})
        except (ApiError, BadInput, OSError) as error:
            message = f"claim {name.namespace}/{name.name}: {error}"
            log.warning("%s", message)
            return Prepared(error=message)
        cards = sorted({card.index for grant in grants.values() for card in grant.cards})
        log.info("claim %s/%s gets GPUs %s", name.namespace, name.name, cards)
        return Prepared(
            devices=[each for device, grant in grants.items() for each in self._devices(grant, device, offer)]
        )

    def _unprepare(self, uid: str) -> Unprepared:
        try:
            self._files.remove(uid)
        except OSError as error:
            return Unprepared(error=str(error))
        return Unprepared()

    async def _claim(self, name: ClaimName) -> ResourceClaim:
        if (claim := await self._fetch(name)) is None:
            raise BadInput(f"there is no longer such a claim with the UID {name.uid}")
        return claim

    def _current_offer(self) -> Offer:
        if isinstance(offer := self._offer(), Refusal):
            raise BadInput(f"{self._node} offers no GPUs: {offer.message}")
        return offer

    def _devices(self, grant: Grant, own_device: str, offer: Offer) -> list[Device]:
        ids = [[offer.devices[card.uuid]] for card in grant.cards]
        ids[-1].append(f"{CLAIM_KIND}={own_device}")  # Last, because the last device to set a variable wins.
        return [
            Device(request_names=[grant.request], pool_name=self._node, device_name=card.device, cdi_device_ids=i)
            for card, i in zip(grant.cards, ids, strict=True)
        ]

    async def _fetch(self, name: ClaimName) -> ResourceClaim | None:
        """The claim, or None if it was deleted, even if a new claim has the same name."""
        path = f"/apis/resource.k8s.io/v1/namespaces/{name.namespace}/resourceclaims/{name.name}"
        try:
            claim = msgspec.json.decode(await self._api.request("GET", path), type=ResourceClaim)
        except msgspec.DecodeError as error:
            raise BadInput(f"it cannot be read: {error}") from None
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        return claim if claim.metadata.uid == name.uid else None
