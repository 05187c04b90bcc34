"""`berth topo`: the links between one node's GPUs."""

import sys
from typing import Annotated

import typer

from berth.cli.files import STANDARD_INPUT, display_name, read_text
from berth.cli.output import Output, OutputOption, console, print_json
from berth.model.errors import BadInput, located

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

    For example: nvidia-smi topo -m | berth topo --gpus 4
    """
    from berth.engine.gpu_sets import best_set
    from berth.manifests.smi import read_links
    from berth.views.links import draw_links

    if file is None:
        if sys.stdin is None or sys.stdin.isatty():
            raise BadInput("there is nothing to read; run `nvidia-smi topo -m | berth topo`, or name a file")
        file = STANDARD_INPUT
    text = read_text(file, MAX_TABLE_BYTES)
    with located(display_name(file)):
        graph = read_links(text)
    if gpus is not None and not 1 <= gpus <= len(graph):
        raise BadInput(f"--gpus {gpus} is out of range for this node; give a number from 1 to {len(graph)}")

    if output is Output.JSON:
        best = {} if gpus is None else {"best": best_set(graph, gpus)}
        print_json({"gpus": len(graph), "links": graph.names(), **best})
    else:
        sizes = [size for size in (2, 4, 8) if size < len(graph)] if gpus is None else [gpus]
        console().print(draw_links(graph, [best_set(graph, size) for size in sizes]), soft_wrap=True)
