"""A HiveD scheduler's configuration, as VirtualClusters and notes on what they leave out."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from berth.importers.hived_config import Cell, CellType, Hardware, Quota, read_config
from berth.importers.output import Imported, listed, virtual_cluster
from berth.model.affinity import HOSTNAME
from berth.model.errors import BadInput, located, quoted, suggestion
from berth.translate.nodes.gpu_memory_sizes import card_size
from berth.translate.objects import names
from berth.translate.workloads.compat.hived import dns_name, gpu_type_of

_LEVELS = ("subblock", "block", "zone")
_PINNED = names.PREFIX + "pinned-cell"
_MAX_GUARANTEES, _MAX_SKUS = 1000, 256
"""The limits that the VirtualCluster CRD enforces."""


class _Share(NamedTuple):
    """Cells of one type that a team has."""

    type: CellType
    number: int
    pinned: Cell | None = None


def import_hived(text: str, namespaces: Sequence[str] = ()) -> Imported:
    """Every virtual cluster lists `namespaces`, or else the one of its own name."""
    config, unread = read_config(text)
    if not config.virtual_clusters:
        raise BadInput("virtualClusters: there are none, so there is nothing to import; check the file")
    hardware = Hardware(config.physical_cluster)
    pins = _pins(hardware)
    shares = {}
    for team, quota in config.virtual_clusters.items():
        with located(f"virtualClusters[{quoted(team)}]"):
            shares[team] = list(_shares(quota, hardware, pins))
    writer = _Writer(hardware, [share for some in shares.values() for share in some])
    notes, manifests = list(_name_notes(shares)), []
    for team, some in shares.items():
        with located(f"virtualClusters[{quoted(team)}]"):
            manifests.append(writer.manifest(dns_name(team), some, namespaces))
    if not namespaces:
        notes.append(
            "HiveD ties no team to a namespace, so each virtual cluster lists the one of its own name; "
            "fill in spec.namespaces, or give --namespace"
        )
    notes += writer.notes()
    if unread:
        notes.append(f"not carried over: {listed(unread)}")
    return Imported(manifests, list(dict.fromkeys(notes)))


def _pins(hardware: Hardware) -> dict[str, Cell]:
    pins: dict[str, Cell] = {}
    for cell in hardware.cells:
        if cell.pin and pins.setdefault(cell.pin, cell) is not cell:
            raise BadInput(f"physicalCluster.physicalCells: two cells are pinned as {quoted(cell.pin)}; rename one")
    return pins


def _shares(quota: Quota, hardware: Hardware, free_pins: dict[str, Cell]) -> Iterator[_Share]:
    for position, cells in enumerate(quota.virtual_cells):
        with located(f"virtualCells[{position}]"):
            kind = hardware.type_at(cells.cell_type)
            if cells.cell_number < 0:
                raise BadInput(f"cellNumber: {cells.cell_number} is negative; write 0 or more")
        if cells.cell_number:
            yield _Share(kind, cells.cell_number)
    for each in (*quota.pinned_cells, *quota.reserved_cells):
        if not (cell := free_pins.pop(each.pin, None)):
            fix = suggestion(each.pin, free_pins) if free_pins else "remove it"
            raise BadInput(f"pinnedCells: {quoted(each.pin)} names no physical cell, or one that is taken; {fix}")
        yield _Share(cell.type, 1, cell)


def _name_notes(teams: Iterable[str]) -> Iterator[str]:
    taken: dict[str, str] = {}
    for team in teams:
        name = dns_name(team)
        if (other := taken.setdefault(name, team)) != team:
            raise BadInput(f"virtualClusters: {quoted(other)} and {quoted(team)} would both be {name}; rename one")
        if name != team:
            yield f"{quoted(team)} is not a DNS label, so it is now {name}; HiveD's pods find it under either name"


class _Writer:
    def __init__(self, hardware: Hardware, shares: list[_Share]) -> None:
        self._hardware, self._all = hardware, shares
        self._shares = [share for share in shares if self._has_gpus(share)]
        heights = sorted({share.type.height for share in self._shares if share.type.height and not share.pinned})
        self._levels: dict[int | None, str] = dict(zip(heights, _LEVELS, strict=False))

    def manifest(self, name: str, shares: list[_Share], namespaces: Sequence[str]) -> dict[str, Any]:
        guarantees: dict[str, dict[str, Any]] = {}
        for share in filter(self._has_gpus, shares):
            shape = self._shape(share)
            guarantees.setdefault(repr(shape), {**shape, "count": 0})["count"] += share.number
        skus = [self._sku(leaf) for leaf in dict.fromkeys(s.type.leaf for s in shares) if leaf in self._hardware.skus]
        if len(guarantees) > _MAX_GUARANTEES or len(skus) > _MAX_SKUS:
            raise BadInput(f"the limits are {_MAX_GUARANTEES} kinds of cell and {_MAX_SKUS} SKUs; divide the team")
        spec = {"namespaces": list(namespaces or [name]), "guarantees": list(guarantees.values())}
        return virtual_cluster(name, spec | {"skus": skus} if skus else spec)

    def notes(self) -> Iterator[str]:
        for share in self._all:
            yield from self._share_notes(share)
        yield from self._type_notes()
        yield from self._level_notes()
        if used := sorted({share.type.leaf for share in self._all} & self._hardware.skus.keys()):
            yield f"skuTypes are now skus ({listed(used)}), which size only the pods that ask with {names.SKU}"

    def _has_gpus(self, share: _Share) -> bool:
        sku = self._hardware.skus.get(share.type.leaf)
        return not sku or sku.gpu != 0

    def _shape(self, share: _Share) -> dict[str, Any]:
        kind = share.type
        shape: dict[str, Any] = {"gpuType": gpu_type_of(kind.leaf), "gpus": kind.leaves}
        if not kind.height:
            shape["within"] = "node"
        elif kind.height in self._levels and not share.pinned:
            shape["within"] = self._levels[kind.height]
        if cell := share.pinned:
            shape["nodeSelector"] = {_PINNED: dns_name(cell.pin)} if kind.height else {HOSTNAME: cell.nodes[0]}
        return shape

    def _sku(self, leaf: str) -> dict[str, Any]:
        sku = self._hardware.skus[leaf]
        fields = {"name": leaf, "gpus": sku.gpu, "cpu": sku.cpu, "memory": sku.memory}
        return {key: value for key, value in fields.items() if value}

    def _share_notes(self, share: _Share) -> Iterator[str]:
        kind, name = share.type, quoted(share.type.chain[0])
        if not self._has_gpus(share):
            yield (
                f"cells of {quoted(kind.leaf)} have no GPU and are left out, since Berth guarantees only accelerators; "
                "remove pod-scheduling-spec from their pods, or each leaf cell will be read as a GPU"
            )
        elif cell := share.pinned:
            note = (
                f"pinned cell {quoted(cell.pin)} is now a cell with a nodeSelector"
                f"{', on any GPUs of its node' if kind.height is None else ''}; "
                "its pods wait until pinnedCellId is replaced with that nodeSelector"
            )
            yield f"{note}, and its nodes need a label:{_labelling(cell, _PINNED, cell.pin)}" if kind.height else note
        elif kind.height is None and kind.leaves > 1:
            yield (
                f"{name} is now any {kind.leaves} GPUs of one node, since HiveD does not say what links them; "
                "on nodes with the agent, set `within` to NVLINK, PIX (a PCIe switch) or NODE (a socket)"
            )
        elif kind.height and kind.height not in self._levels:
            yield f"{name} is now {kind.leaves} GPUs anywhere, since only {len(_LEVELS)} levels are carried over"

    def _type_notes(self) -> Iterator[str]:
        promised, present = Counter[str](), Counter[str]()
        for share in self._shares:
            promised[share.type.leaf] += share.type.leaves * share.number
        pools: dict[str, dict[str, None]] = {}
        for top in self._hardware.tops:
            present[top.type.leaf] += top.type.leaves
            pools.setdefault(gpu_type_of(top.type.leaf), {})[top.type.chain[0]] = None
        for leaf, count in promised.items():
            gpu_type = gpu_type_of(leaf)
            if not card_size(gpu_type):
                yield f"{quoted(leaf)} is kept as a gpuType; check that the nodes' GPU model has it in its name"
            elif gpu_type != leaf:
                yield f"{quoted(leaf)} is now the gpuType {gpu_type}, for pods too"
            if len(some := pools.get(gpu_type, ())) > 1:
                yield f"a cell of {quoted(gpu_type)} can now be on any of {listed(some)}; a nodeSelector can part them"
            if count > present[leaf]:
                yield f"{count} of {quoted(leaf)} are promised, and physicalCells has {present[leaf]}"

    def _level_notes(self) -> Iterator[str]:
        if not self._levels:
            if any(top.type.height for top in self._hardware.tops):
                yield "the cell types above the node are left out; Berth reads the network from node labels"
            return
        flag = ",".join(f"{level}={names.PREFIX}{level}" for level in reversed(self._levels.values()))
        domains = [cell for cell in self._hardware.cells if cell.type.height in self._levels]
        commands = "".join(
            _labelling(cell, names.PREFIX + self._levels[cell.type.height], f"{number}-{cell.type.chain[0]}")
            for number, cell in enumerate(domains)
        )
        yield (
            "cells of several nodes need labels that say which nodes are together. "
            f"Unless Berth detects your network's own, run it with --levels {flag} after:{commands}"
        )


def _labelling(cell: Cell, key: str, name: str) -> str:
    """A command on a line of its own, ready to paste."""
    if odd := next((node for node in cell.nodes if node.startswith("-") or not node.isprintable()), None):
        raise BadInput(f"physicalCluster.physicalCells: {quoted(odd)} is not a node's name; correct that cellAddress")
    return "\n  " + shlex.join(["kubectl", "label", "nodes", *cell.nodes, f"{key}={dns_name(name)}"])
