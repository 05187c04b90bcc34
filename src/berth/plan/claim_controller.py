"""Does for a plan what Kubernetes' controller does for claims: makes them from templates, and clears them."""

from msgspec.structs import replace

from berth.cache.claims.store import entries_of
from berth.cache.cluster import Cluster
from berth.translate.objects.core import GeneratedClaim, Metadata, Owner, Pod
from berth.translate.objects.resource_claims import ClaimStatus, ResourceClaim


def with_claims(cluster: Cluster, pod: Pod) -> Pod:
    """An unbound pod, once each of its templates has a claim."""
    store, meta, statuses = cluster.claims.store, pod.metadata, {s.name: s for s in pod.status.resource_claim_statuses}
    for entry in entries_of(pod):
        template = store.templates.get((meta.namespace, entry.template or ""))
        if template and entry.key not in store.claims:
            name = f"{meta.name}-{entry.name}"
            while (meta.namespace, name) in store.claims:
                name += "x"
            owner = Owner("v1", "Pod", meta.name, meta.uid)
            cluster.put(
                ResourceClaim(Metadata(name, "", meta.namespace, owner_references=[owner]), spec=template.spec.spec)
            )
            statuses[entry.name] = GeneratedClaim(entry.name, name)
    return replace(pod, status=replace(pod.status, resource_claim_statuses=[*statuses.values()])) if statuses else pod


def remove_pod(cluster: Cluster, pod: Pod) -> None:
    """Its generated claims go with it. Any other is cleared once no pod uses it."""
    claims = cluster.claims
    cluster.drop(pod)
    for key in claims.store.extended.get(pod.identity, set()).copy():
        cluster.drop(claims.store.claims[key])
    for entry in entries_of(pod):
        if (claim := claims.store.claims.get(entry.key)) and entry.template:
            cluster.drop(claim)
        elif claim:
            others = [each for each in claim.status.reserved_for if each.name != pod.metadata.name]
            is_used = others or entry.key in claims.usage.users
            cluster.put(replace(claim, status=replace(claim.status, reserved_for=others) if is_used else ClaimStatus()))
