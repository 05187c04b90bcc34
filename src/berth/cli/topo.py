"""`berth topo`: the links between one node's GPUs."""

import sys
from typing import Annotated

import typer

from berth.cli.files import STANDARD_INPUT, display_name, read_text
from berth.cli.output import Output, OutputOption, console, print_json
from berth.model.errors import BadInput, located
from berth.model.links import LinkGraph
from berth.model.machine import Machine

MAX_TABLE_BYTES = 2**20


def topo(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="Saved output of `nvidia-smi topo -m`, or - for standard input."),
    ] = None,
    gpus: Annotated[int | None, typer.Option(metavar="N", help="Show the best set of N GPUs.")] = None,
    output: OutputOption = Output.TEXT,
) -> None:
    """Draw the links between a node's GPUs and show the best sets.

    With no file and nothing piped in, it shows this machine. Or: nvidia-smi topo -m | berth topo --gpus 4
    """
    from berth.formats.nvidia_smi import read_links
    from berth.views.links import draw_links, draw_machine

    if (text := _given_text(file)) is None:
        machine = _this_machine()
        graph, count = machine.links, len(machine.cards)
        usable = [card.index for card in machine.cards if not card.fault]
    else:
        with located(display_name(STANDARD_INPUT if file is None else file)):
            graph = read_links(text)
        machine, count = None, len(graph)
        usable = list(range(count))
    best = _best_sets(graph, usable, gpus)

    if output is Output.JSON:
        asked = {} if gpus is None else {"best": best[0]}
        print_json({"gpus": count, "links": graph.names() if graph else [], **asked})
    elif machine:
        console().print(draw_machine(machine, best), soft_wrap=True)
    elif graph:
        console().print(draw_links(graph, best), soft_wrap=True)


def _given_text(file: str | None) -> str | None:
    if file is not None:
        return read_text(file, MAX_TABLE_BYTES)
    if sys.stdin is None or sys.stdin.isatty():
        return None
    # Scripts and `kubectl exec` leave a command with an empty input that is not a terminal.
    return read_text(STANDARD_INPUT, MAX_TABLE_BYTES) or None


def _this_machine() -> Machine:
    from berth.nvml.discovery import NoNvml, discover

    try:
        return discover()
    except NoNvml as error:
        raise BadInput(f"{error}; or name a file, or run `nvidia-smi topo -m | berth topo`") from None


def _best_sets(graph: LinkGraph | None, usable: list[int], size: int | None) -> list[tuple[int, ...]]:
    from berth.engine.devices.link_sets import best_set

    if graph is None or not usable:
        if size is not None:
            raise BadInput("this machine has no linked, healthy GPUs to choose from; leave out --gpus to see why")
        return []
    if size is not None and not 1 <= size <= len(usable):
        raise BadInput(f"--gpus {size} is out of range for this node; give a number from 1 to {len(usable)}")
    sizes = [usual for usual in (2, 4, 8) if usual < len(usable)] if size is None else [size]
    healthy = LinkGraph(tuple(tuple(graph.rows[a][b] for b in usable) for a in usable))
    return [tuple(usable[place] for place in best_set(healthy, each)) for each in sizes]
