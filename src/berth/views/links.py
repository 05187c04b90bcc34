"""A node's GPUs, the links between them, and the best sets among them."""

from collections.abc import Sequence

from rich.text import Text

from berth.model.links import MAX_LINKED_GPUS, NODE, NVLINK, PHB, PIX, PXB, SYS, Link, LinkGraph, link_name
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import format_size

_PCIE_MEANINGS = {
    PIX: "PCIe, through at most one switch",
    PXB: "PCIe, through several switches",
    PHB: "PCIe, through a CPU's host bridge",
    NODE: "PCIe, between the host bridges of one NUMA node",
    SYS: "PCIe, then across NUMA nodes",
}
_PCIE_STYLES = {PIX: "cyan", PXB: "cyan", PHB: "yellow", NODE: "yellow", SYS: "dim"}


def draw_machine(machine: Machine, best_sets: Sequence[tuple[int, ...]]) -> Text:
    if not machine.cards:
        return Text("The NVIDIA driver finds no GPUs on this machine.")
    too_many = Text(f"Links are not read on a machine with more than {MAX_LINKED_GPUS} GPUs.")
    links = draw_links(machine.links, best_sets) if machine.links else too_many
    notes = [
        Text(f"GPU {card.index} {card.fault}, so it is not offered.", "red") for card in machine.cards if card.fault
    ]
    cliques = sorted({card.clique for card in machine.cards if card.clique})
    notes += [Text(f"NVLink clique: {clique}") for clique in cliques]
    return _paragraphs([[Text("This machine:"), *_cards(machine.cards)], notes, [links]])


def draw_links(graph: LinkGraph, best_sets: Sequence[tuple[int, ...]]) -> Text:
    if len(graph) == 1:
        return Text("1 GPU, so there are no links.")
    return _paragraphs([_matrix(graph), _legend(graph), [_best_set(graph, gpus) for gpus in best_sets]])


def _paragraphs(sections: list[list[Text]]) -> Text:
    return Text("\n\n").join(Text("\n").join(lines) for lines in sections if lines)


def _cards(cards: Sequence[DiscoveredGpu]) -> list[Text]:
    width = max(len("Model"), *(len(card.model) for card in cards))
    lines = [Text(f"GPU  {'Model':<{width}}    Memory  NUMA  UUID", "bold")]
    for card in cards:
        memory = format_size(card.memory) if card.memory else "-"
        numa = "-" if card.numa is None else card.numa
        lines.append(Text(f"{card.index:>3}  {card.model or '-':<{width}}  {memory:>8}  {numa:>4}  {card.uuid or '-'}"))
    return lines


def _matrix(graph: LinkGraph) -> list[Text]:
    width = 1 + max(len(name) for row in graph.names() for name in row)
    lines = [Text("GPU" + "".join(f"{gpu:>{width}}" for gpu in range(len(graph))), "bold")]
    for gpu, row in enumerate(graph.rows):
        cells = (_name(link, f">{width}") if link else Text(".".rjust(width), "dim") for link in row)
        lines.append(Text.assemble((f"{gpu:>3}", "bold"), *cells))
    return lines


def _legend(graph: LinkGraph) -> list[Text]:
    present = sorted({link for row in graph.rows for link in row if link}, reverse=True)
    entries = (Text.assemble("  ", _name(link, "<6"), _meaning(link)) for link in present)
    return [Text("Links, closest first:"), *entries]


def _best_set(graph: LinkGraph, gpus: tuple[int, ...]) -> Text:
    members = ",".join(map(str, gpus))
    weakest = graph.weakest(gpus)
    if weakest is None:
        return Text.assemble("Best single GPU: ", (members, "bold"))
    return Text.assemble(f"Best {len(gpus)} GPUs: ", (members, "bold"), " (weakest link ", _name(weakest), ")")


def _name(link: Link, alignment: str = "") -> Text:
    return Text(format(link_name(link), alignment), _PCIE_STYLES.get(link, "green"))


def _meaning(link: Link) -> str:
    if link < NVLINK:
        return _PCIE_MEANINGS[link]
    return "one NVLink" if link == NVLINK else f"{link - NVLINK + 1} bonded NVLinks"
