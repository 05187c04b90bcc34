"""Keeps the engine's nodes in step with Nodes and ResourceSlices."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from msgspec import structs

from berth.cache.claims.inventory import Inventory
from berth.cache.claims.node_devices import ClaimableCache
from berth.cache.source import Source
from berth.engine.engine import Engine
from berth.model.claims import DeviceId
from berth.model.errors import BadInput
from berth.model.gang import DeviceRequest, PodRequirements, accepted
from berth.model.node_info import NodeDevices, NodeInfo
from berth.model.node_rules import QUARANTINE
from berth.translate.dra.slices import read_taints
from berth.translate.nodes.reader import (
    MODEL_LABELS,
    has_agent,
    read_clique,
    read_devices,
    read_node,
    read_published,
    with_derived_labels,
)
from berth.translate.nodes.topology_levels import AGENT_CLIQUE, detect_levels, imply_domains, is_usual, with_levels
from berth.translate.objects import names
from berth.translate.objects.core import Metadata, Node, ResourceSlice
from berth.translate.objects.decode import compact, from_json
from berth.translate.objects.selectors import selects
from berth.translate.workloads.spec.gpu_claim import AGENT

GRACE_SECONDS = 60
"""How long a deleted ResourceSlice is kept. A restarting kubelet deletes it, which must move no cell and evict no pod.

A deleted Node that runs guaranteed pods is kept as long, cordoned, since it may register again in a moment.
"""


class _Published(NamedTuple):
    """All that is needed of a ResourceSlice, in a tenth of its memory."""

    slice_name: str
    node_devices: NodeDevices
    devices: dict[int, str]
    clique: str | None
    tainted: frozenset[str]


class NodeCache:
    """An invalid Node is not scheduled to. An invalid ResourceSlice leaves its node without the agent's devices."""

    def __init__(self, engine: Engine, source: Source) -> None:
        self._engine = engine
        self._settings, self._assume_agent = source.settings, source.assumes_agent
        self.items: dict[str, Node] = {}
        self.inventory = Inventory()
        self.claimable = ClaimableCache(self.inventory)
        self._agent_slices: dict[str, bytes] = {}
        """As compressed JSON, since they are seldom read again and their devices are nearly alike."""
        self._published: dict[str, _Published] = {}
        self._slice_deleted_at: dict[str, float | None] = {}
        """By node, when its ResourceSlice was deleted; None until `expire` supplies the time."""
        self._node_deleted_at: dict[str, float | None] = {}
        """The same for deleted Nodes."""
        self._assumed: dict[str, NodeInfo] = {}
        self.agents: set[str] = set()
        """The nodes on which a pod gets GPUs only by a claim."""
        self.attach_limits: Callable[[str], Mapping[str, int]] = lambda _: {}
        """What CSINodes add to a node's allocatable."""
        self._quarantined: set[str] = set()
        self.relabelled = 0
        """Counts the changes to node labels."""
        self._network_changed = True
        self._wanted_levels: dict[str, None] = {}
        self._implied_labels: dict[str, dict[str, str]] = {}

    def put_node(self, node: Node) -> None:
        name, node = node.metadata.name, with_derived_labels(node)
        # Labels are most of a node's memory, so its versions share them.
        if name in self.items and node.metadata.labels == self.items[name].metadata.labels:
            node.metadata.labels = self.items[name].metadata.labels
        else:
            self.relabelled += 1
        self.items[name] = node
        if name in self._node_deleted_at:
            del self._node_deleted_at[name]
            self._assumed.pop(name, None)
        self._refresh(name)

    def assume(self, info: NodeInfo) -> None:
        """For a Node, or its agent's slice, that went before it could be read. It has the usual time to return."""
        name, self._assumed[info.name] = info.name, info
        if name in self.items:
            self._slice_deleted_at[name] = None
        else:
            self.items[name], self._node_deleted_at[name] = Node(Metadata(name, labels=dict(info.labels))), None
        self._refresh(name)

    def lacking_slices(self) -> set[str]:
        """The nodes whose agent says that it offers GPUs, and has not published them."""
        return {name for name in self.agents - self._published.keys() if has_agent(self.items[name], published=False)}

    def drop_node(self, node: Node) -> None:
        name = node.metadata.name
        if known := self._runs_guaranteed_pods(name) and self.items.get(name):
            self.items[name] = structs.replace(known, spec=structs.replace(known.spec, unschedulable=True))
            self._node_deleted_at.setdefault(name, None)
            self._refresh(name)
        else:
            self._forget_node(name)

    def put_slice(self, resource_slice: ResourceSlice) -> None:
        if resource_slice.driver != names.DRIVER:
            self.inventory.put_slice(resource_slice)
            return
        name, spec = resource_slice.metadata.name, resource_slice.spec
        self._agent_slices[name] = zlib.compress(compact(resource_slice), level=1)
        if spec.node_name in self._slice_deleted_at:
            del self._slice_deleted_at[spec.node_name]
            self._assumed.pop(spec.node_name, None)
        devices, tainted = NodeDevices(), frozenset(each.name for each in spec.devices if read_taints(each.taints))
        try:
            devices = read_published(resource_slice)
        finally:
            self._published[spec.node_name] = _Published(name, devices, read_devices(spec), read_clique(spec), tainted)
            self._refresh(spec.node_name)

    def slices(self) -> Iterator[ResourceSlice]:
        """One at a time, since each is large once it is decoded. The caller may drop them as it goes."""
        own = (from_json(zlib.decompress(each), ResourceSlice) for each in list(self._agent_slices.values()))
        return chain(own, self.inventory.slices())

    def drop_slice(self, resource_slice: ResourceSlice) -> None:
        if self._agent_slices.pop(resource_slice.metadata.name, None) is None:
            self.inventory.drop_slice(resource_slice)
            return
        node = resource_slice.node_name
        if node in self._published and self._published[node].slice_name == resource_slice.metadata.name:
            self._slice_deleted_at.setdefault(node, None)
            self._refresh(node)

    def expire(self, now: float) -> None:
        for node, since in list(self._node_deleted_at.items()):
            self._node_deleted_at[node] = since = now if since is None else since
            if now >= since + GRACE_SECONDS or not self._runs_guaranteed_pods(node):
                self._forget_node(node)
        for node, since in list(self._slice_deleted_at.items()):
            if since is None:
                self._slice_deleted_at[node] = now
            elif now >= since + GRACE_SECONDS:
                self._forget_slice(node)
                self._refresh_quietly(node)
        for node, since in list(self.claimable.vanished_at.items()):
            if since is None:
                self.claimable.vanished_at[node] = now
            elif now >= since + GRACE_SECONDS:
                self.claimable.forget(node)
                self._refresh_quietly(node)

    def quarantine(self, nodes: Iterable[str]) -> None:
        """These and no others."""
        for node in sorted(self._quarantined.symmetric_difference(nodes)):
            self._quarantined ^= {node}
            self._refresh_quietly(node)

    def read_again(self, nodes: Iterable[str]) -> None:
        for node in filter(self.items.__contains__, nodes):
            self._refresh_quietly(node)

    def devices(self, node: str) -> Mapping[int, str]:
        """The names of the agent's devices, by index."""
        return self._published[node].devices if node in self._published else {}

    def largest_node_memory(self, requirements: PodRequirements) -> int:
        return self._engine.largest_node_memory(requirements)

    def model_labels(self, types: tuple[str, ...]) -> dict[str, set[str]]:
        """The label values that select every node of these GPU types. Empty if a node or a type would be missed."""
        nodes = [
            node for node in self._engine.nodes.values() if any(accepted(node.devices, DeviceRequest(1, types=types)))
        ]
        if not all(
            any(any(accepted(node.devices, DeviceRequest(1, types=(each,)))) for node in nodes) for each in types
        ):
            return {}
        values: dict[str, set[str]] = {}
        for node in nodes:
            # A cloud's own label comes first: a node pool has it even while it has no nodes.
            key = next((key for key in reversed(MODEL_LABELS) if key in node.labels), None)
            if key is None:
                return {}
            values.setdefault(key, set()).add(node.labels[key])
        return values

    def want_level(self, word: str) -> None:
        """A pod names this topology level, which may be a node label that Berth does not detect by itself."""
        if word not in self._wanted_levels and not is_usual(word):
            self._wanted_levels[word], self._network_changed = None, True

    def keep_levels(self, named: Iterable[str]) -> None:
        """Forget the levels that no pod names any more, when the topology has to be detected again anyway."""
        if self._wanted_levels and self._network_changed:
            still = set(named)
            self._wanted_levels = {word: None for word in self._wanted_levels if word in still}

    def labels_of(self, node: str) -> Mapping[str, str]:
        return self.items[node].metadata.labels if node in self.items else {}

    def sync_devices(self) -> None:
        """Bring other drivers' devices up to date."""
        for name in self.inventory.take_changed_nodes(self.items) if self.inventory.has_changed else ():
            self._refresh_quietly(name)

    def sync(self) -> None:
        self.sync_devices()
        if self._network_changed:
            self._network_changed = False
            self._detect_network()

    def _detect_network(self) -> None:
        infos, levels = self._engine.nodes, self._settings.levels
        labels = {name: self._node_labels(name) for name in infos}
        before = self._implied_labels
        levels, self._implied_labels = imply_domains(
            detect_levels(labels.values()) if levels is None else levels, labels
        )
        implied = [
            {**own, **self._implied_labels[name]} if name in self._implied_labels else own
            for name, own in labels.items()
        ]
        self._engine.set_levels(with_levels(levels, self._wanted_levels, implied))
        for name in sorted({*before, *self._implied_labels} & infos.keys()):
            self._engine.put_node(self._relabel(infos[name]))

    def _moved(self, before: Mapping[str, str], after: Mapping[str, str]) -> bool:
        """Whether they differ in a label that could name a domain."""
        keys = {key for key, _ in before.items() ^ after.items()}
        configured = (key for level in self._settings.levels or () for key in level.keys)
        return any(map(is_usual, keys)) or not keys.isdisjoint((*self._wanted_levels, *configured))

    def _node_labels(self, name: str) -> Mapping[str, str]:
        """The node's own, and what the agent adds to them."""
        added = {AGENT: ""} if name in self.agents and not self._assume_agent else {}
        if name in self._published and (clique := self._published[name].clique):
            added[AGENT_CLIQUE] = clique
        return {**self.labels_of(name), **added} if added else self.labels_of(name)

    def _relabel(self, info: NodeInfo) -> NodeInfo:
        own, implied = self._node_labels(info.name), self._implied_labels.get(info.name)
        return replace(info, labels={**own, **implied} if implied else own)

    def _runs_guaranteed_pods(self, node: str) -> bool:
        running = (each for each in self._engine.assignments_on(node) if each.running)
        return any(self._engine.in_seat(each.uid) for each in running)

    def _forget_node(self, name: str) -> None:
        self.relabelled += 1
        self.items.pop(name, None)
        self._assumed.pop(name, None)
        self._node_deleted_at.pop(name, None)
        self._refresh(name)

    def _forget_slice(self, node: str) -> None:
        del self._slice_deleted_at[node]
        self._published.pop(node, None)
        self._assumed.pop(node, None)

    def _agent_devices(self, node: str) -> NodeDevices:
        """A tainted card counts as failed. Kubernetes would delete a pod that was put on it."""
        _, devices, offered, _, tainted = self._published[node]
        if not tainted and not self.inventory.rules:
            return devices
        ids = {index: DeviceId(names.DRIVER, node, name) for index, name in offered.items()}
        failed = {index for index, each in ids.items() if each.name in tainted or self.inventory.taints_on(each)}
        gpus = (replace(gpu, healthy=False) if index in failed else gpu for index, gpu in enumerate(devices.gpus))
        return replace(devices, gpus=tuple(gpus)) if failed else devices

    def _refresh_quietly(self, name: str) -> None:
        with suppress(BadInput):  # That was reported when the node was read.
            self._refresh(name)

    def _refresh(self, name: str) -> None:
        node, info = self.items.get(name), None
        if name in self._slice_deleted_at and not (node and has_agent(node, published=False)):
            self._forget_slice(name)  # No agent says that it offers GPUs, so none will write the slice again.
        self.agents.discard(name)
        try:
            if name in self._assumed:
                info = self._assumed[name]
            elif node and selects(self._settings.node_selector, node.metadata.labels):
                devices = self._agent_devices(name) if name in self._published else None
                if has_agent(node, published=devices is not None):
                    self.agents.add(name)
                read = read_node(node, devices, assume_agent=self._assume_agent)
                if limits := self.attach_limits(name):
                    read = replace(read, allocatable={**read.allocatable, **limits})
                info = self._relabel(self.claimable.added_to(read, node, name in self.agents))
        finally:
            before = self._engine.nodes.get(name)
            if (info and info.labels) != (before and before.labels):
                self.relabelled += 1
                self._network_changed |= not (info and before) or self._moved(before.labels, info.labels)
            if info is None:
                self.claimable.forget(name)
                self._engine.drop_node(name)
            elif name in self._quarantined:
                self._engine.put_node(replace(info, taints=(*info.taints, QUARANTINE)))
            else:
                self._engine.put_node(info)
