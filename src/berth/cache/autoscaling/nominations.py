"""What `status.nominatedNodeName` should be. Autoscalers count such a pod as being on that node."""

from collections.abc import Iterator

from berth.cache.cluster import Cluster
from berth.translate.objects.core import Pod


class Nominations:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._named: set[str] | None = None
        """The pods that may show a node. A former leader's are found at the first call of `ended`."""
        self._recent: set[str] = set()

    def node_for(self, pod: Pod) -> str:
        """Empty until all of its claims exist, since a missing one would stop cluster-autoscaler altogether."""
        engine, uid = self._cluster.engine, pod.identity
        placed = engine.assignment(uid)
        # It stays while the pod is being bound, which can take minutes if it has volumes.
        node = engine.nominated_node(uid) or (placed and placed.node == pod.status.nominated_node_name and placed.node)
        if not node or pod.spec.node_name or not pod.active or not self._has_its_claims(pod):
            return ""
        self._recent.add(uid)
        return node

    def ended(self) -> Iterator[Pod]:
        """The pods that still show a node, though no room is being made for them."""
        pods, ours = self._cluster.pods.by_uid, self._cluster.settings.scheduler_names
        if self._named is None:
            showing = (info.pod for info in pods.values() if info.pod.status.nominated_node_name)
            self._named = {pod.identity for pod in showing if pod.spec.scheduler_name in ours}
        self._named, self._recent = (self._named | self._recent) & pods.keys(), set()
        for pod in [pods[uid].pod for uid in sorted(self._named)]:
            if pod.status.nominated_node_name and not self.node_for(pod):
                yield pod
            elif pod.spec.node_name:
                self._named.remove(pod.identity)

    def _has_its_claims(self, pod: Pod) -> bool:
        generated = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
        names = (each.resource_claim_name or generated.get(each.name) for each in pod.spec.resource_claims)
        claims = (self._cluster.claims.store.claims.get((pod.metadata.namespace, name or "")) for name in names)
        return all(claim and not claim.metadata.deletion_timestamp for claim in claims)
