"""A recent snapshot of Ray's nodes, shared by all requests until it is refreshed."""

import math
import os
import time
from collections.abc import Mapping

import ray
from ray.util.placement_group import PlacementGroup

from berth.model.errors import BadInput
from berth.ray.choices import Choice, choices_for, choices_in_group
from berth.ray.nodes import NODE_TYPES, SIZE_LABEL, Node, read_node_types, read_nodes
from berth.ray.request import Request

REPORT_SECONDS = 0.1
"""Ray's nodes report what they have free this often, so there is no use in looking sooner."""


class Snapshot:
    def __init__(self, node_types: str | None = None) -> None:
        self.node_types = os.environ.get(NODE_TYPES, "") if node_types is None else node_types
        self._declared = read_node_types(self.node_types)
        self.nodes: list[Node] = []
        self.taken = -math.inf
        self.planned: dict[PlacementGroup, Mapping[int, int]] = {}
        """The size of card that each bundle was made for, until it has a node."""
        self._choices: dict[Request, list[Choice]] = {}

    def refresh(self, age: float = REPORT_SECONDS) -> None:
        if time.monotonic() >= self.taken + age:
            self.nodes, self._choices = [*read_nodes(), *self._declared], {}
            self.taken = time.monotonic()

    def choices(self, request: Request, age: float = REPORT_SECONDS) -> list[Choice]:
        """Empty if no card holds the request, or if its placement group has not been placed yet."""
        self.refresh(age)
        if request not in self._choices:
            if within := request.within:
                sizes = self._bundle_sizes(within.group)
                labelled = set() if within.group in self.planned else self._labelled_sizes()
                self._choices[request] = choices_in_group(request, within, sizes, labelled, self.nodes) if sizes else []
            else:
                self._choices[request] = choices_for(request, self.nodes)
        return self._choices[request]

    def _labelled_sizes(self) -> set[int]:
        """The card sizes in the cluster. Empty if a node of known size has no size label for a selector to match."""
        sized = [node for node in self.nodes if node.mib]
        return {node.mib for node in sized} if all(SIZE_LABEL in node.labels for node in sized) else set()

    def _bundle_sizes(self, group: PlacementGroup) -> Mapping[int, int] | None:
        table = ray.util.placement_group_table(group)
        if table["state"] == "REMOVED":
            raise BadInput("the placement group has been removed")
        if table["state"] != "CREATED":
            return self.planned.get(group)
        self.planned.pop(group, None)
        hosts = table["bundles_to_node_id"]
        sizes = {node.id: node.mib for node in self.nodes}
        if any(hosts[n] not in sizes for n, bundle in table["bundles"].items() if bundle.get("GPU")):
            sizes = {node.id: node.mib for node in read_nodes()}  # The node may be newer than the snapshot.
        return {n: sizes.get(host, 0) for n, host in hosts.items()}
