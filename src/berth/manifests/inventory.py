"""Keeps the engine's hosts in step with Nodes and ResourceSlices."""

from collections.abc import Mapping
from dataclasses import replace

from berth.engine.core import Engine
from berth.manifests import names
from berth.manifests.levels import detect_levels, imply_domains
from berth.manifests.nodes import read_host, read_published, with_slice
from berth.manifests.schema import Node, ResourceSlice
from berth.manifests.selectors import selects
from berth.manifests.settings import Settings
from berth.model.host import Board, Host


class Inventory:
    """An object that raises BadInput leaves its node out of use, or without its agent's devices."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self.nodes: dict[str, Node] = {}
        self.slices: dict[str, ResourceSlice] = {}
        self._published: dict[str, tuple[str, Board]] = {}
        self.relabelled = 0
        """Counts the changes to node labels."""
        self._detected_at = -1
        self._implied: dict[str, dict[str, str]] = {}

    def put_node(self, node: Node) -> None:
        name, node = node.metadata.name, with_slice(node)
        self.relabelled += name not in self.nodes or node.metadata.labels != self.labels_of(name)
        self.nodes[name] = node
        self._refresh(name)

    def drop_node(self, node: Node) -> None:
        self.relabelled += 1
        self.nodes.pop(node.metadata.name, None)
        self._refresh(node.metadata.name)

    def put_slice(self, inventory: ResourceSlice) -> None:
        if inventory.spec.driver == names.DRIVER:
            self.slices[inventory.metadata.name] = inventory
            board = Board()
            try:
                board = read_published(inventory)
            finally:
                self._published[inventory.spec.node_name] = inventory.metadata.name, board
                self._refresh(inventory.spec.node_name)

    def drop_slice(self, inventory: ResourceSlice) -> None:
        self.slices.pop(inventory.metadata.name, None)
        node = inventory.spec.node_name
        if node in self._published and self._published[node][0] == inventory.metadata.name:
            del self._published[node]
            self._refresh(node)

    def labels_of(self, node: str) -> Mapping[str, str]:
        return self.nodes[node].metadata.labels if node in self.nodes else {}

    def sync(self) -> None:
        if self._detected_at != self.relabelled:
            self._detected_at = self.relabelled
            self._detect_network()

    def _detect_network(self) -> None:
        hosts, levels = self._engine.ledger.hosts, self._settings.levels
        labels = {name: self.labels_of(name) for name in hosts}
        before = self._implied
        levels, self._implied = imply_domains(detect_levels(labels.values()) if levels is None else levels, labels)
        self._engine.set_levels(levels)
        for name in sorted({*before, *self._implied} & hosts.keys()):
            self._engine.put_host(self._relabel(hosts[name]))

    def _relabel(self, host: Host) -> Host:
        return replace(host, labels={**self.labels_of(host.name), **self._implied.get(host.name, {})})

    def _refresh(self, name: str) -> None:
        host = None
        try:
            if name in self.nodes and selects(self._settings.node_selector, self.labels_of(name)):
                board = self._published[name][1] if name in self._published else None
                host = read_host(self.nodes[name], board, assume_agent=self._settings.offline)
        finally:
            self.relabelled += bool(host) != (name in self._engine.ledger.hosts)
            if host:
                self._engine.put_host(self._relabel(host) if name in self._implied else host)
            else:
                self._engine.drop_host(name)
