"""What a new leader must put back before it decides anything, since the objects that showed it may have gone.

These are the deleted Nodes and ResourceSlices of guaranteed pods, and the room that gangs keep for lost members.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from berth.cache.cluster import Cluster
from berth.cache.gangs.kept_room import LostMember
from berth.engine.cycle.counts import Counts
from berth.engine.state.assignment import Assignment, is_crowded_out
from berth.model.errors import BadInput
from berth.model.node_info import Device, DeviceClass, NodeDevices, NodeInfo
from berth.model.node_rules import CORDON
from berth.model.tenant import CellRecord
from berth.translate.history.notes import RunNote, read_note
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.status.packed_cells import unpacked
from berth.translate.tenants.spec import read_records
from berth.translate.workloads.pod_info import recorded_size


def take_over(cluster: Cluster, lost: Iterable[LostMember], now: float) -> set[str]:
    """Call it once, when everything has been listed. Returns the nodes that have pods of Berth's, and no Node."""
    cluster.sync()
    running = (each for _, pods in cluster.engine.running_gangs() for each in pods if each.running)
    in_use = {each.node for each in running}
    missing = in_use - cluster.nodes.items.keys()
    unknown = missing | (in_use & cluster.nodes.lacking_slices())
    assumed = _assume_nodes(cluster, unknown) if unknown else False
    # Each lost member runs again for a moment, so that it is seated with its gang, and then ends as it did.
    members = {each.pod.identity: each for each in (*_failed_members(cluster), *lost)}
    listed = {uid: info.pod for uid in members if (info := cluster.pods.by_uid.get(uid))}
    recent = (each for each in members.values() if now < each.since + cluster.settings.repair_within)
    revived = _revive(cluster, sorted(recent, key=lambda each: each.since), listed)
    if assumed or revived:
        cluster.settle(now)
    for each in revived:
        _end(cluster, each.pod, listed.get(each.pod.identity))
    since = {each.pod.identity: each.since for each in revived}
    for member, parent in cluster.pods.take_departed():
        cluster.kept_room.note(member, since.get(member.pod.identity, now), parent)
    cluster.pods.take_outcomes()  # The last leader has counted these against their nodes.
    return missing


def restore_counts(cluster: Cluster, counts: Counts, now: float) -> None:
    """Call it after `take_over`. A hold's budget goes only to the gang that spent it, if that still waits."""
    cluster.pods.sync(now)
    waiting = cluster.pods.waiting
    seat_holds, reservations = (
        {key: each for key, each in budgets.items() if key in waiting and waiting[key].created == each.created}
        for budgets in (counts.seat_holds, counts.reservations)
    )
    cluster.engine.restore_counts(counts._replace(seat_holds=seat_holds, reservations=reservations), now)


def _failed_members(cluster: Cluster) -> Iterable[LostMember]:
    """A pod that failed while no scheduler led is in no record, but it still exists."""
    for info in cluster.pods.by_uid.values():
        pod = info.pod
        if info.finished and info.has_failed and recorded_size(info) and names.EVICTED not in pod.metadata.annotations:
            yield LostMember(pod, pod.last_transition)


def _revive(cluster: Cluster, lost: Sequence[LostMember], listed: Mapping[str, Pod]) -> list[LostMember]:
    """Returns those that their gangs still lack, and whose room is free. The earliest in `lost` give way first."""
    engine, pods = cluster.engine, cluster.pods
    active = {uid for uid, pod in listed.items() if pod.active}
    lost = [each for each in lost if each.pod.identity not in active and each.pod.spec.node_name in engine.nodes]
    for pod, _ in lost:
        cluster.drop(listed.get(pod.identity, pod))
        metadata = structs.replace(pod.metadata, deletion_timestamp=None)
        status = structs.replace(pod.status, phase="Running")
        with suppress(BadInput):
            cluster.put(structs.replace(pod, metadata=metadata, status=status))
    pods.sync_memberships()
    sizes = Counter(each.gang for _, members in engine.running_gangs() for each in members if each.running)
    revived = []
    for member in lost:
        uid, node = member.pod.identity, engine.nodes[member.pod.spec.node_name]
        if assignment := engine.assignment(uid):
            is_needed = sizes[assignment.gang] <= recorded_size(pods.by_uid[uid])
            if is_needed and not is_crowded_out(assignment, node, engine.assignments_on(node.name)):
                revived.append(member)
                continue
            sizes[assignment.gang] -= 1
            engine.release(uid)  # First, or its end would keep its room.
        cluster.drop(member.pod)
        _end(cluster, member.pod, listed.get(uid))
    return revived


def _end(cluster: Cluster, pod: Pod, listed: Pod | None) -> None:
    if listed:
        cluster.put(listed)
    else:
        cluster.drop(pod)


def _assume_nodes(cluster: Cluster, missing: set[str]) -> bool:
    """Those of them that have busy seats. Returns whether any has."""
    cells: dict[str, list[CellRecord]] = {}
    for item in cluster.tenants.items.values():
        for record in (record for record in read_records(unpacked(item)) if record.gangs):
            for node in missing.intersection(seat.node for seat in record.seats):
                cells.setdefault(node, []).append(record)
    for node in sorted(cells):
        cluster.nodes.assume(_as_its_pods_show(cluster, node, cells[node]))
    return bool(cells)


def _as_its_pods_show(cluster: Cluster, name: str, cells: Sequence[CellRecord]) -> NodeInfo:
    """Just enough of a node to hold its pods and their seats, in the same domain as the rest of their cell."""
    engine, seats = cluster.engine, [seat for cell in cells for seat in cell.seats]
    pods, requests = engine.assignments_on(name), Counter[str]()
    for each in pods:
        requests.update(dict(each.requirements.requests))
    indices = [gpu for seat in seats if seat.node == name for gpu in seat.gpus]
    indices += (gpu for each in pods for gpu in each.gpus)
    whole = sum(each.requirements.gpus.count for each in pods if not each.requirements.gpus.shares)
    users = [each for each in pods if each.requirements.gpus.count]
    gpus = (_device_of(cluster, users[0]),) * max(max(indices, default=0) + 1, whole) if users else ()
    neighbours = filter(None, (engine.nodes.get(seat.node or "") for seat in seats))
    labels = {**next((each.labels for each in neighbours), {}), "kubernetes.io/hostname": name}
    devices = NodeDevices(gpus, scheduler_picks_devices=all(each.gpus for each in users))
    known = engine.nodes.get(name) or NodeInfo(name, dict(requests), labels=labels)
    return replace(known, devices=devices, taints=(*known.taints, CORDON))


def _device_of(cluster: Cluster, user: Assignment) -> Device:
    request, info = user.requirements.gpus, cluster.pods.by_uid.get(user.uid)
    note = read_note(info.pod.metadata.annotations.get(names.RUN), RunNote) if info else None
    model = next(iter(note.devices if note else ()), "")
    alike = (replace(each, healthy=True) for each in cluster.engine.devices if each.model == model)
    return next(alike, Device(model, device_class=next(iter(request.classes), DeviceClass())))
