"""Builds the summary that `berth status` shows. Call it only when no decision is outstanding."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from typing import TypeAlias

import numpy as np

from berth.cache.cluster import Cluster
from berth.cache.status.map_outline import MOST_NODES, drawn_tier, failed_models, heading, models, telling_tiers
from berth.cache.status.node_kinds import node_kinds
from berth.engine.arrays import Ints
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.placement import fit
from berth.engine.state.view import View
from berth.model.calendar import StartEstimate
from berth.model.gang import MILLI_GPU, DeviceRequest, PodRequirements
from berth.model.node_info import Device, DeviceClass
from berth.model.node_rules import NodeRules, Toleration
from berth.translate.nodes.vendors import BY_DRIVER, VENDORS
from berth.translate.status.cluster_summary import DeviceType, Fit, Place, Share, Summary, TypeShare, Waiting, start_of

MOST_REASONS = 200
"""For one namespace. Each may take a search."""

MOST_PROBLEMS = 5
"""For one team."""

AS_ADMITTED = NodeRules(tolerations=tuple(Toleration(vendor.resource) for vendor in VENDORS))
"""The rules of a job that names none, once the webhook has let it tolerate its accelerator's taint."""

_Held: TypeAlias = Mapping[str, Set[int]]
"""By node, the devices that are kept for gangs which wait. The view counts them as in use."""


def summarise(cluster: Cluster) -> Summary:
    view, held = cluster.engine.free_view, cluster.engine.held_devices()
    shares, types = list(_shares(cluster)), _types(view, held)
    kinds = list(node_kinds(cluster.engine))
    for kind in types:
        kind.node_kinds = [each for model, each in kinds if model == kind.model]
        roots = (each for share in shares if not share.parent for each in share.types if each.model == kind.model)
        kind.unpromised = max(0, kind.gpus - round(sum(each.guaranteed for each in roots)))
    return Summary(
        nodes=len(view),
        agent_nodes=len(cluster.nodes.agents),
        levels=[level.name for level in reversed(view.tree.levels)],
        scheduler_names=sorted(cluster.settings.scheduler_names),
        serves_gke_gate=cluster.settings.gke_gate,
        places=list(_nodes(view, held) if len(view) <= MOST_NODES else _domains(view, held)),
        types=types,
        virtual_clusters=shares,
        waiting=len(cluster.pods.waiting),
        queue=list(_queue(cluster)),
        estimates_starts=cluster.estimates.are_possible,
    )


def _shares(cluster: Cluster) -> Iterator[Share]:
    """Each department comes just before its subtree."""
    tenants, tree, engine = cluster.tenants, cluster.tenants.tree, cluster.engine
    own = {name: engine.use_by_model(name) for name in engine.tenants}
    for name in sorted(tenants.items, key=lambda name: tree.path(name) or (name,)):
        status, totals = tenants.status(name), dict[str, Ints]()
        for model, use in (
            each for tenant in tree.departments.get(name, [name]) for each in own.get(tenant, {}).items()
        ):
            totals[model] = totals.get(model, 0) + np.array(use)
        yield Share(
            name,
            status.guaranteed,
            status.used,
            status.borrowed,
            status.unseated,
            status.problems[:MOST_PROBLEMS],
            parent=next(iter(tree.path(name)[-2:-1]), None),
            weight=float(engine.tenants[name].weight) if name in engine.tenants else 1,
            borrowed_device_hours=round(status.fair_share.borrowed_device_hours, 1) if status.fair_share else 0,
            types=[TypeShare(model, *(totals[model] / MILLI_GPU).tolist()) for model in sorted(totals)],
        )


def _nodes(view: View, held: _Held) -> Iterator[Place]:
    is_usable = view.node_filter.allowed(AS_ADMITTED)
    for row, (node, room) in enumerate(zip(view.nodes, view.rooms, strict=True)):
        gpus, sizes, kept = node.devices.gpus, node.devices.sizes, held.get(node.name, ())
        marks = "".join(
            "!" if not gpu.healthy else "~" if index in kept else "." if free == size else "+" if free else "#"
            for index, (gpu, size, free) in enumerate(zip(gpus, sizes, room.cards.free, strict=True))
        )
        path = [*_path(view, 1, row), node.name]
        place = Place(path, 1, len(gpus), marks.count("."), marks, models(node), marks.count("~"))
        if not is_usable[row]:
            place.unschedulable, place.taints = place.idle, [taint.key for taint in node.taints]
        yield place


def _domains(view: View, held: _Held) -> Iterator[Place]:
    tree = view.tree
    tier = drawn_tier(tree)
    idle = view.measure("idle", lambda cards: len(cards.idle()))
    held_on = np.array([len(held.get(node.name, ())) for node in view.nodes])
    by_node = np.ones(len(view)), fit.card_counts(view), idle, held_on, idle * ~view.node_filter.allowed(AS_ADMITTED)
    columns = (tree.sums(tier, each.astype(np.int64)).tolist() for each in by_node)
    for row, nodes, gpus, free, kept, unschedulable in zip(tree.starts[tier].tolist(), *columns, strict=True):
        path = _path(view, tier, row)
        if tier == tree.top or not tree.labelled[tier][row]:
            path.append("the cluster" if tier == tree.top else view.nodes[row].name + " and others" * (nodes > 1))
        yield Place(path, nodes, gpus, free, held=kept, unschedulable=unschedulable)


def _path(view: View, lowest: int, row: int) -> list[str]:
    tree = view.tree
    return [heading(tree, tier, row) for tier in telling_tiers(tree, lowest) if tree.labelled[tier][row]]


def _types(view: View, held: _Held) -> list[DeviceType]:
    types: dict[str, DeviceType] = {}
    widths: dict[str, Counter[int]] = {}
    usable = view.node_filter.allowed(AS_ADMITTED).tolist()
    for (cards, is_usable), nodes in Counter(zip((room.cards for room in view.rooms), usable, strict=True)).items():
        for index, (gpu, size, free) in enumerate(
            zip(cards.devices.gpus, cards.devices.sizes, cards.free, strict=True)
        ):
            if not gpu.healthy:
                continue
            kind = types.setdefault(gpu.model, DeviceType(gpu.model))
            kind.resource, kind.division = _resource(gpu.device_class), gpu.division
            kind.gpus += nodes
            kind.idle += nodes * (free == size)
            kind.unschedulable += nodes * (free == size and not is_usable)
            if gpu.memory:
                free_memory = gpu.memory * free // size
                kind.memory += nodes * gpu.memory
                kind.free_memory += nodes * free_memory
                if is_usable:
                    kind.largest_share = max(kind.largest_share, free_memory * cards.devices.picks(index))
            widths.setdefault(gpu.model, Counter())[len(cards.devices.pools[gpu.device_class])] += nodes
    impaired = {
        devices for devices in {node.devices for node in view.nodes} if not all(g.healthy for g in devices.gpus)
    }
    for node in view.nodes:
        for model in failed_models(node) if node.devices in impaired else ():
            if model not in types:  # A label may spell it in another way than the driver does.
                model = next((e for e in widths if model and not types[e].division and Device(e).is_type(model)), model)
            types.setdefault(model, DeviceType(model)).failed += 1
        for gpu in (node.devices.gpus[index] for index in held.get(node.name, ())):
            types[gpu.model].held += 1
    for model, kind in types.items():
        if model in widths:
            kind.largest_gangs = list(_largest_gangs(view, model, widths[model].most_common(1)[0][0]))
    return sorted(types.values(), key=lambda kind: kind.model)


def _resource(device_class: DeviceClass) -> str:
    vendor = BY_DRIVER.get(device_class.name)
    return vendor.resource if vendor else device_class.name


def _largest_gangs(view: View, model: str, width: int) -> Iterator[Fit]:
    """The largest gang that fits at each level. Each pod takes a whole node, or the most that a node has idle."""

    def idle_of_model(cards: FreeDevices) -> int:
        return sum(cards.devices.gpus[gpu].model == model for gpu in cards.idle())

    tree = view.tree
    usable = fit.slots(view, PodRequirements((("pods", 1),), DeviceRequest(), AS_ADMITTED)) > 0
    idle: Ints = view.measure(("idle", model), idle_of_model).astype(np.int64) * usable
    if not (each := min(width, int(idle.max()))):
        return
    shown = 0
    for tier in range(tree.top + 1):
        pods = int(tree.sums(tier, idle // each * tree.labelled[tier]).max())
        if pods > shown:
            yield Fit(tree.levels[tier].name if tier < tree.top else "", shown := pods, each)


def _queue(cluster: Cluster) -> Iterator[Waiting]:
    engine, pod_cache, counts = cluster.engine, cluster.pods, Counter[str]()
    for place, gang in enumerate(engine.in_turn(), 1):
        namespace, _, name = pod_cache.title(gang.key).partition("/")
        roles = list(gang.group.pod_sets())
        counts[namespace] += 1
        why = engine.why(gang.key) if counts[namespace] <= MOST_REASONS else None
        yield Waiting(
            namespace,
            name,
            pods=sum(role.pods for role in roles),
            gpus=sum(role.pods * role.requirements.gpus.count for role in roles),
            virtual_cluster=gang.policy.tenant,
            priority=gang.policy.priority,
            since=gang.created,
            place=None if gang.blocked else place,
            reason=why.code if why else "",
            pod=pod_cache.by_uid[gang.members[0][0]].pod.metadata.name,
            start=start_of(cluster.estimates.starts.get(gang.key, StartEstimate())),
        )
