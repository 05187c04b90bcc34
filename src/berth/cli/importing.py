"""`berth import`: another scheduler's configuration, as Berth's."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.files import display_name, read_text
from berth.cli.output import note, print_yaml
from berth.model.errors import BadInput, located, quoted

if TYPE_CHECKING:
    from berth.importers.output import Imported

MAX_CONFIG_BYTES = 16 * 2**20
MAX_DUMP_BYTES = 128 * 2**20
"""A dump of queues may have their jobs too."""

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Convert another scheduler's configuration. What cannot be carried over is named on standard error.",
)

_Dump = Annotated[str, typer.Argument(metavar="FILE", help="As `kubectl get -o yaml` prints; - is standard input.")]
_Namespaces = Annotated[
    list[str] | None,
    typer.Option("--namespace", "-n", metavar="NAME", help="Let it use every virtual cluster. Can be repeated."),
]


@app.command()
def kueue(
    file: _Dump,
    namespaces: Annotated[
        list[str] | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="For queues with no LocalQueue. Can be repeated."),
    ] = None,
) -> None:
    """Print Kueue's ClusterQueues and Cohorts as VirtualClusters.

    Give their ResourceFlavors, LocalQueues and Namespaces too.
    """
    from berth.importers.kueue import import_kueue

    _convert(import_kueue, file, namespaces, MAX_DUMP_BYTES)


@app.command()
def kai(file: _Dump, namespaces: _Namespaces = None) -> None:
    """Print KAI's Queues as VirtualClusters.

    PodGroups and jobs in the file show which namespaces use each.
    """
    from berth.importers.kai import import_kai

    _convert(import_kai, file, namespaces, MAX_DUMP_BYTES)


@app.command()
def volcano(file: _Dump, namespaces: _Namespaces = None) -> None:
    """Print Volcano's Queues as VirtualClusters.

    PodGroups and jobs in the file show which namespaces use each.
    """
    from berth.importers.volcano import import_volcano

    _convert(import_volcano, file, namespaces, MAX_DUMP_BYTES)


@app.command()
def hived(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="hivedscheduler.yaml, its ConfigMap or OpenPAI's configuration; - is standard input."
        ),
    ],
    namespaces: _Namespaces = None,
) -> None:
    """Print HiveD's virtual clusters as VirtualClusters."""
    from berth.importers.hived_convert import import_hived

    _convert(import_hived, file, namespaces, MAX_CONFIG_BYTES)


def _convert(
    importer: "Callable[[str, Sequence[str]], Imported]", file: str, namespaces: list[str] | None, most_bytes: int
) -> None:
    from berth.importers.dump import is_namespace

    for name in namespaces or ():
        if not is_namespace(name):
            raise BadInput(f"--namespace: {quoted(name)} is not a namespace's name; give the flag once for each")
    text = read_text(file, most_bytes)
    with located(display_name(file)):
        manifests, notes = importer(text, namespaces or ())
    for each in notes:
        note(each)
    print_yaml(manifests)
