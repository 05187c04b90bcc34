"""`berth import`: another scheduler's configuration, as Berth's."""

from typing import Annotated

import typer

from berth.cli.files import display_name, read_text
from berth.cli.output import note, print_yaml
from berth.model.errors import BadInput, located, quoted

MAX_CONFIG_BYTES = 16 * 2**20

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Convert another scheduler's configuration.")


@app.command()
def hived(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="hivedscheduler.yaml or its ConfigMap; - is standard input.")
    ],
    namespaces: Annotated[
        list[str] | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Let it use every virtual cluster. Can be repeated."),
    ] = None,
) -> None:
    """Print HiveD's virtual clusters as VirtualClusters.

    What cannot be carried over is named on standard error.
    """
    from berth.importers.hived_convert import import_hived
    from berth.translate.workloads.compat.hived import dns_name

    for name in namespaces or ():
        if name != dns_name(name):
            raise BadInput(f"--namespace: {quoted(name)} is not a namespace's name; give the flag once for each")
    text = read_text(file, MAX_CONFIG_BYTES)
    with located(display_name(file)):
        manifests, notes = import_hived(text, namespaces or ())
    for each in notes:
        note(each)
    print_yaml(manifests)
