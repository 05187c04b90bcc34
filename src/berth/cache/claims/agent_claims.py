"""Keeps the engine's assignments in step with the ResourceClaims on the agent's devices."""

from contextlib import suppress
from dataclasses import replace

from berth.cache.nodes import NodeCache
from berth.cache.pods import PodCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.errors import BadInput
from berth.model.gang import DeviceRequest, PodRequirements
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.workloads.spec.gpu_claim import claim_of


class AgentClaims:
    """A pod's own claim says which GPUs its assignment has. Any other claim is an assignment of its own."""

    def __init__(self, engine: Engine, nodes: NodeCache, pod_cache: PodCache) -> None:
        self._engine, self._nodes, self._pods = engine, nodes, pod_cache
        self.claims: dict[str, ResourceClaim] = {}
        self._by_node: dict[str, set[str]] = {}
        self._changed: set[str] = set()

    def put(self, claim: ResourceClaim) -> None:
        self.drop(claim)
        if claim.results:
            self.claims[claim.identity] = claim
            self._by_node.setdefault(_node(claim), set()).add(claim.identity)
            self._changed.add(claim.identity)

    def drop(self, claim: ResourceClaim) -> None:
        if known := self.claims.pop(claim.identity, None):
            self._by_node[_node(known)].discard(known.identity)
            if not self._by_node[_node(known)]:
                del self._by_node[_node(known)]
            self._changed.add(known.identity)

    def renumbered(self, node: str) -> None:
        """Claims name cards by UUID and assignments by index, which a reboot can change."""
        self._changed.update(self._by_node.get(node, ()))

    def sync(self) -> None:
        """Separate from `put`, so that the claim's pod and node are known, whichever arrived first."""
        for key in sorted(self._changed):
            claim, uid = self.claims.get(key), f"claim/{key}"
            owner = self._owner(claim) if claim else None
            if claim and not owner and (gpus := self._indices(claim)):
                # Count whole GPUs: a claim that Berth did not write can state any share, and nothing enforces it.
                self._engine.put_assignment(
                    Assignment(uid, _node(claim), PodRequirements((), DeviceRequest(len(gpus))), gpus)
                )
            else:
                self._engine.release(uid)
            if claim and owner:
                self._apply_allocation(owner, claim)
        self._changed.clear()

    def _owner(self, claim: ResourceClaim) -> str | None:
        """The pod of Berth's that this claim was written for."""
        for user in claim.status.reserved_for:
            pod = info.pod if (info := self._pods.by_uid.get(user.uid)) else None
            if pod and self._pods.is_ours(pod) and claim_of(pod) == claim.metadata.name:
                return user.uid
        return None

    def _apply_allocation(self, uid: str, claim: ResourceClaim) -> None:
        """Take the pod's GPUs from its claim's allocation, which unlike its annotations users cannot edit."""
        assignment, gpus = self._pods.assignment(uid), self._indices(claim)
        if not assignment or self._pods.by_uid[uid].pod.spec.node_name != _node(claim):
            return  # The claim may be left from a placement that was taken back.
        request = assignment.requirements.gpus
        with suppress(BadInput):
            request = request.of(claim.share(claim.results[0].request))
        offered = self._nodes.devices(_node(claim))
        if request.shares and len({result.request for result in claim.results}) == len(claim.results):
            # Each container has a share of its own, and several can be on one card.
            gpus = tuple(gpu for gpu in gpus for result in claim.results if result.device == offered[gpu])
            request = request._replace(stacks=request.stacks or len(set(gpus)) < len(gpus))
        if len(gpus) < request.count and gpus == tuple(gpu for gpu in assignment.gpus if gpu in offered):
            return  # One of its GPUs has failed, and the others keep their indices.
        request = request._replace(count=len(gpus))
        if (gpus, request) != (assignment.gpus, assignment.requirements.gpus):
            self._engine.release(uid)
            self._engine.put_assignment(
                assignment._replace(
                    requirements=replace(assignment.requirements, gpus=request), gpus=gpus, recorded=None
                )
            )

    def _indices(self, claim: ResourceClaim) -> tuple[int, ...]:
        devices = {result.device for result in claim.results}
        return tuple(sorted(index for index, name in self._nodes.devices(_node(claim)).items() if name in devices))


def _node(claim: ResourceClaim) -> str:
    """The agent names its pool after its node, and one claim cannot span two."""
    return claim.results[0].pool
