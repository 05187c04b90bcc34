"""What the binder would write for a nominated pod's claims, so that it can be tried before anyone is evicted."""

from berth.cache.claims.store import entries_of
from berth.cache.claims.writes import ClaimWrite, ExtendedClaim, PodWrites
from berth.cache.cluster import Cluster
from berth.engine.state.assignment import room_left
from berth.model.reasons import Reason
from berth.translate.dra import extended_resources
from berth.translate.dra.allocations import write_allocation
from berth.translate.objects.core import Pod


def trial_writes(cluster: Cluster, pod: Pod, node: str) -> PodWrites | Reason:
    """Its devices are chosen only when it starts, so these are those that it would get if the node were empty."""
    engine, claims = cluster.engine, cluster.claims
    held = engine.nomination(pod.identity)
    wanted, gpus = (held.requirements.claims, held.gpus) if held else ((), ())
    chosen = (room_left(engine.nodes[node], ()).allocate(wanted, gpus) or ()) if wanted else ()
    writes = []
    for entry in entries_of(pod):
        if isinstance(claim := claims.claim_for(pod, entry), Reason):
            return claim
        if claim.status.allocation:
            writes.append(ClaimWrite(claim, None))
        elif isinstance(spec := claims.read(pod, entry.name, claim.spec), Reason):
            return spec
        elif own := tuple(each for each in chosen if each.claim == entry.name):
            writes.append(ClaimWrite(claim, write_allocation(spec, own, claims.inventory.devices, node)))
    resources = {claim.name for claim in wanted if claim.resource}
    if not (own := tuple(each for each in chosen if each.claim in resources)):
        return PodWrites(writes, None)
    uses = [use for use in claims.extended_uses(pod) if any(use.resource == each.claim for each in own)]
    document = extended_resources.claim_spec(uses, claims.inventory.served)
    if isinstance(spec := claims.read(pod, "for extended resources", document), Reason):
        return spec
    manifest, mappings = extended_resources.new_claim(pod, document), extended_resources.request_mappings(uses)
    return PodWrites(
        writes, ExtendedClaim(manifest, write_allocation(spec, own, claims.inventory.devices, node), mappings)
    )
