"""Files of manifests, laid over a cluster's own objects as if they were applied now."""

from collections.abc import Sequence
from datetime import UTC, datetime

from berth.cache.cluster import Cluster
from berth.model.errors import BadInput
from berth.model.reasons import GATHER_SECONDS
from berth.plan import volcano_job
from berth.plan.files import Entry
from berth.plan.loader import Loaded, add_entries
from berth.translate.objects.core import Object, Pod, seconds
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads.operators import WRAPPERS
from berth.translate.workloads.operators.base import Workload

_UNWATCHED = tuple(kind.type for kind in WRAPPERS)


def overlay(entries: list[Entry], stored: Sequence[Object], settings: Settings, now: float) -> Loaded:
    """`stored` must have its pods last, since a running pod's gang is fixed when the pod is first parsed."""
    # Whatever this machine's clock says, the files come after all that waits already.
    now = max([now, *(seconds(item.metadata.creation_timestamp) for item in stored)]) + 1
    created = datetime.fromtimestamp(now, UTC).isoformat()
    loaded = Loaded(Cluster(settings), now=now)
    by_name = {_key(item): item for item in stored}
    for entry in entries:
        _as_applied(entry, before := by_name.pop(_key(entry.item), None), created, loaded.notes)
        loaded.check_dates(entry, before)
    existing = list(by_name.values())
    # The scheduler has seated these as they are stored, and an edit starts from there.
    edited = [item for item in stored if isinstance(item, VirtualCluster) and _key(item) not in by_name]
    for item in (item for item in [*edited, *existing] if not isinstance(item, _UNWATCHED)):
        try:
            loaded.cluster.put(item)
        except BadInput as error:
            loaded.notes.append(f"cannot use {item.KIND} {item.metadata.name}: {error}")
    if edited:
        loaded.cluster.settle(now)
    else:
        loaded.cluster.sync()
    add_entries(loaded, entries, existing, created)
    loaded.cluster.gated_pods.check(now - 2 * GATHER_SECONDS)  # No more pods are coming, so no gang pauses for them.
    return loaded


def _as_applied(entry: Entry, stored: Object | None, created: str, notes: list[str]) -> None:
    """A pod or workload that exists is refused. Anything else, such as a VirtualCluster, replaces the stored one."""
    where, item = entry
    if isinstance(item, Pod | Workload | volcano_job.Job):
        if stored:
            raise BadInput(f"{where}: it exists in the cluster already; give this one another name")
        meta = item.metadata
        meta.uid, meta.resource_version, meta.creation_timestamp = "", "", created
    elif stored:
        notes.append(f"{where} exists in the cluster already, and is planned as this file would change it")
        if (isinstance(item, VirtualCluster) and isinstance(stored, VirtualCluster)) or (
            isinstance(item, ResourceClaim) and isinstance(stored, ResourceClaim)
        ):
            item.status = stored.status


def _key(item: Object) -> tuple[type[Object], str, str]:
    """A stored object that has no namespace is read as in the default one."""
    return type(item), item.metadata.namespace or "default", item.metadata.name
