"""A HiveD scheduler's configuration: where it is in a text, and the cells that it describes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from berth.formats.documents import without_paste_marks
from berth.formats.yaml_reader import read_yaml
from berth.model.errors import BadInput, located, quoted, suggestion
from berth.translate.nodes.plugin_devices import MAX_GPUS
from berth.translate.objects.core import Part
from berth.translate.objects.decode import from_document
from berth.translate.tenants.spec import MAX_CELL_GPUS
from berth.translate.workloads.compat.fields import unread_fields

_MOST_LEVELS = 32
_TRUE, _FALSE = ("true", "yes", "on", "y"), ("false", "no", "off", "n")


class SkuType(Part):
    gpu: int = 1
    cpu: str = ""
    memory: str = ""


class _CellType(Part):
    child_cell_type: str
    child_cell_number: int
    is_node_level: str = "false"


class _Pin(Part):
    pinned_cell_id: str = ""
    reservation_id: str = ""

    @property
    def pin(self) -> str:
        return self.pinned_cell_id or self.reservation_id


class _PhysicalCell(_Pin):
    cell_type: str = ""
    cell_address: str = ""
    cell_children: list["_PhysicalCell"] = []


class _PhysicalCluster(Part):
    sku_types: dict[str, SkuType] = {}
    gpu_types: dict[str, SkuType] = {}
    cell_types: dict[str, _CellType] = {}
    physical_cells: list[_PhysicalCell] = []


class _VirtualCell(Part):
    cell_type: str
    cell_number: int


class Quota(Part):
    virtual_cells: list[_VirtualCell] = []
    pinned_cells: list[_Pin] = []
    reserved_cells: list[_Pin] = []


class Config(Part):
    """`gpuTypes`, `reservedCells` and `reservationId` are the spellings of early releases."""

    physical_cluster: _PhysicalCluster = msgspec.field(default_factory=_PhysicalCluster)
    virtual_clusters: dict[str, Quota] = {}


class CellType(NamedTuple):
    chain: tuple[str, ...]
    """Its name, its children's, and so on down to the leaf's."""
    leaves: int
    height: int | None
    """In levels above the node, or None for a part of one."""

    @property
    def leaf(self) -> str:
        return self.chain[-1]


class Cell(NamedTuple):
    type: CellType
    nodes: tuple[str, ...]
    pin: str


def read_config(text: str) -> tuple[Config, list[str]]:
    """The configuration, and the names of its fields that Berth does not read."""
    found = list(_configs_in(without_paste_marks(text)))
    if len(found) > 1:
        raise BadInput(f"this holds {len(found)} HiveD configurations; import one at a time")
    if not found:
        raise BadInput("this has no physicalCluster or virtualClusters; give hivedscheduler.yaml or its ConfigMap")
    (document,) = found
    unread = list(unread_fields(document, Config))
    if isinstance(quotas := document.get("virtualClusters"), dict):  # A virtual cluster with no cells is still a team.
        document = document | {"virtualClusters": {name: quota or {} for name, quota in quotas.items()}}
    return from_document(document, Config), unread


def _configs_in(text: str) -> Iterator[dict[str, Any]]:
    return (each for _, document in read_yaml(text) for each in _configs(document))


def _configs(document: Any) -> Iterator[dict[str, Any]]:
    match document:
        case {"physicalCluster": _} | {"virtualClusters": _}:
            yield document
        case {"hivedscheduler": {"config": inner}}:  # OpenPAI's services-configuration.yaml.
            with located("hivedscheduler.config"):
                yield from _configs_in(inner) if isinstance(inner, str) else _configs(inner)
        case {"items": list(items)}:
            for item in items:
                yield from _configs(item)
        case {"kind": "ConfigMap", "data": dict(files)}:
            for name, text in files.items():
                if isinstance(text, str) and "physicalCluster" in text:
                    with located(f"data[{quoted(name)}]"):
                        yield from _configs_in(text)


class Hardware:
    """The physical cluster."""

    def __init__(self, spec: _PhysicalCluster) -> None:
        self.skus = spec.gpu_types | spec.sku_types
        self._types: dict[str, CellType] = {}
        self._defined = spec.cell_types
        for name in spec.cell_types:
            with located(f"physicalCluster.cellTypes[{quoted(name)}]"):
                self._types |= _resolved(name, spec.cell_types)
        self.tops: list[Cell] = []
        self.cells: list[Cell] = []
        """The cells that the file lists explicitly, at every level."""
        for position, cell in enumerate(spec.physical_cells):
            with located(f"physicalCluster.physicalCells[{position}]"):
                self.tops.append(self._add(cell, self._top_type(cell.cell_type), ()))

    def type_at(self, path: str) -> CellType:
        """From a path such as POOL.NODE."""
        top, *steps = path.split(".")
        chain = self._top_type(top).chain
        if (stray := next((step for step in steps if step not in chain), None)) is not None:
            raise BadInput(f"cellType: {quoted(stray)} is not a part of {quoted(top)}; {suggestion(stray, chain)}")
        return self._types[steps[-1] if steps else top]

    def _top_type(self, name: str) -> CellType:
        if name not in self._defined:
            fix = suggestion(name, self._defined) if self._defined else "define it"
            raise BadInput(f"cellType: {quoted(name)} is not in physicalCluster.cellTypes; {fix}")
        if self._types[name].height is None:
            raise BadInput(f"cellType: {quoted(name)} holds no node; set isNodeLevel on it or on a type below it")
        return self._types[name]

    def _add(self, spec: _PhysicalCell, kind: CellType, nodes: tuple[str, ...]) -> Cell:
        name, children = kind.chain[0], spec.cell_children
        room = self._defined[name].child_cell_number if name in self._defined else 0
        if len(children) > room or (kind.height and len(children) < room):
            raise BadInput(f"cellChildren: a {quoted(name)} has {room}, not {len(children)}; correct one of them")
        if kind.height == 0:
            if not spec.cell_address:
                raise BadInput(f"cellAddress: a {quoted(name)} is a node; give its name")
            nodes = (spec.cell_address,)
        inner = [self._add(child, self._types[kind.chain[1]], nodes) for child in children]
        cell = Cell(kind, nodes or tuple(node for each in inner for node in each.nodes), spec.pin)
        self.cells.append(cell)
        return cell


def _resolved(name: str, defined: Mapping[str, _CellType]) -> dict[str, CellType]:
    """This type and all below it. One that is not defined is a single device."""
    chain = _chain(name, defined)
    types = {chain[-1]: (kind := CellType((chain[-1],), 1, None))}
    for each in reversed(chain[:-1]):
        spec = defined[each]
        is_node, leaves = _flag(spec.is_node_level), kind.leaves * spec.child_cell_number
        if is_node and kind.height is not None:
            raise BadInput(f"{quoted(each)} is a node that holds nodes; keep isNodeLevel on one type only")
        height = 0 if is_node else None if kind.height is None else kind.height + 1
        most = MAX_CELL_GPUS if height else MAX_GPUS
        if not 1 <= leaves <= most:
            raise BadInput(f"{quoted(each)} would have {leaves} devices; use a childCellNumber that gives 1 to {most}")
        kind = types[each] = CellType((each, *kind.chain), leaves, height)
    return types


def _chain(name: str, defined: Mapping[str, _CellType]) -> Sequence[str]:
    chain = [name]
    while spec := defined.get(chain[-1]):
        if spec.child_cell_type in chain:
            raise BadInput(f"{quoted(spec.child_cell_type)} contains itself; correct a childCellType")
        if len(chain) == _MOST_LEVELS:
            raise BadInput(f"it is more than {_MOST_LEVELS} levels deep, which is the limit; use fewer")
        chain.append(spec.child_cell_type)
    return chain


def _flag(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise BadInput(f"isNodeLevel: {quoted(text)} will not do; write true or false")
    return text.lower() in _TRUE
