"""The options that `berth submit` and `berth shell` share, and how they are read."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from berth.model.errors import BadInput, located

_MAX_ENV_FILE_BYTES = 2**20


class WithProgram(TyperCommand):
    """Keeps what follows `--` apart, so that a program is never taken for the job's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["program"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- PROGRAM [ARGUMENT]...]"]


def option(metavar: str, text: str, *spellings: str, **limits: Any) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=text, show_default=False, **limits)


Image = Annotated[str, option("IMAGE", "The container image.", "--image", "--docker-image", envvar="BERTH_IMAGE")]
Gpus = Annotated[int | None, option("N", "GPUs on each node.", min=0, max=1024)]
GpuType = Annotated[str | None, option("TYPES", "The models allowed: H100,A100-80GB.")]
GpuMemory = Annotated[str | None, option("SIZE", "A share of one GPU, or of each of --gpus: 20GB.")]
Sku = Annotated[str | None, option("NAME", "A SKU of your virtual cluster, for each pod.")]
Cpu = Annotated[str | None, option("CORES", "For each pod. By default, its GPUs' part of the node.")]
Memory = Annotated[str | None, option("SIZE", "For each pod. By default, its GPUs' part of the node.")]
NodeSelector = Annotated[list[str] | None, option("KEY=VALUE", "Only nodes with this label.")]
Toleration = Annotated[list[str] | None, option("KEY[=VALUE]", "Also nodes with this taint.")]
ExcludeNode = Annotated[list[str] | None, option("NAME", "Not this node.")]
Priority = Annotated[str | None, option("CLASS", "A PriorityClass.")]
VirtualCluster = Annotated[str | None, option("NAME", "Where the namespace is in several.")]
MaxRuntime = Annotated[str | None, option("DURATION", "End it after this long, and let it backfill: 12h.")]
Env = Annotated[list[str] | None, option("NAME=VALUE", "A bare NAME passes your own on.", "--env", "-e")]
EnvFile = Annotated[list[str] | None, option("FILE", "Lines of NAME=VALUE.")]
Secret = Annotated[list[str] | None, option("NAME", "A Secret, whose keys become variables.")]
Workdir = Annotated[Path | None, option("DIR", "Send this directory, less what git ignores, and run in it.")]
Volume = Annotated[list[str] | None, option("CLAIM:PATH[:ro]", "Mount a PersistentVolumeClaim.")]
Port = Annotated[list[int] | None, option("N", "A port that it listens on.", min=1, max=65535)]
ServiceAccount = Annotated[str | None, option("NAME", "For the pods.")]
PullSecret = Annotated[
    str | None, option("NAME", "For a private image.", "--image-pull-secret", "--docker-image-pull-secret")
]
WaitForNodes = Annotated[bool, typer.Option("--wait-for-nodes", help="Submit it though no node could hold it yet.")]


def one_name(name: str | None, workload: str | None) -> str:
    """`--workload` is xpk's way to say it."""
    if name is not None and workload is not None:
        raise BadInput("the job is named twice; leave out --workload, or put -- before the program")
    if not (given := name or workload):
        raise BadInput("the job's name is missing; give it first, after the command")
    return given


def read_variables(files: list[str] | None, given: list[str] | None) -> dict[str, str]:
    from berth.cli.files import display_name, read_text
    from berth.client.variables import read_env_file, read_variable

    variables: dict[str, str] = {}
    for file in files or ():
        text = read_text(file, _MAX_ENV_FILE_BYTES)
        with located(display_name(file)):
            variables |= read_env_file(text, os.environ)
    for position, each in enumerate(given or (), 1):
        with located(f"--env number {position}"):
            variables.update([read_variable(each, os.environ)])
    return variables


def read_workdir(directory: Path | None) -> bytes:
    if directory is None:
        return b""
    from berth.client.workdir import pack

    with located("--workdir"):
        return pack(directory)
