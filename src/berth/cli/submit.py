"""`berth submit`."""

import os
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from berth.cli.cluster import NamespaceOption, check_namespace, in_namespace
from berth.cli.output import Output, OutputOption, note, print_json, print_yaml
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.model.errors import BadInput, located

if TYPE_CHECKING:
    from berth.client.job_request import Order
    from berth.client.schedulers import Presence
    from berth.kube.api import Api

_MAX_ENV_FILE_BYTES = 2**20
_MAX_SECONDS = 2**31 - 1


class WithProgram(TyperCommand):
    """Keeps what follows `--` apart, so that a program is never taken for the job's name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["program"] = args[end + 1 :]
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["NAME", "[OPTIONS]", "[-- PROGRAM [ARGUMENT]...]"]


def _option(metavar: str, text: str, *spellings: str, **limits: Any) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=text, show_default=False, **limits)


def submit(
    ctx: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Also --workload NAME.")] = None,
    *,
    image: Annotated[str, _option("IMAGE", "The container image.", "--image", "--docker-image")],
    gpus: Annotated[int | None, _option("N", "GPUs on each node.", min=0, max=1024)] = None,
    nodes: Annotated[int | None, _option("N", "How many pods; 1 by default.", "--nodes", "--num-nodes", min=1)] = None,
    gpu_type: Annotated[str | None, _option("TYPES", "The models allowed: H100,A100-80GB.")] = None,
    gpu_memory: Annotated[str | None, _option("SIZE", "A share of one GPU, or of each of --gpus: 20GB.")] = None,
    gpu_link: Annotated[str | None, _option("LINK", "The worst link allowed between a pod's GPUs: NVLINK.")] = None,
    sku: Annotated[str | None, _option("NAME", "A SKU of your virtual cluster, for each pod.")] = None,
    sku_count: Annotated[str | None, _option("N", "How many of that SKU.")] = None,
    device_type: Annotated[
        str | None, _option("TYPE", "A TPU slice, v5p-128, or xpk's h100-80gb-8.", "--tpu-type", "--device-type")
    ] = None,
    num_slices: Annotated[int | None, _option("N", "How many TPU slices.", min=1)] = None,
    cpu: Annotated[str | None, _option("CORES", "For each pod.")] = None,
    memory: Annotated[str | None, _option("SIZE", "For each pod.")] = None,
    require_topology: Annotated[str | None, _option("LEVEL", "Wait until one such domain holds it: subblock.")] = None,
    prefer_topology: Annotated[str | None, _option("LEVEL", "Try nodes that have this level first.")] = None,
    node_selector: Annotated[list[str] | None, _option("KEY=VALUE", "Only nodes with this label.")] = None,
    priority: Annotated[str | None, _option("CLASS", "A PriorityClass.")] = None,
    virtual_cluster: Annotated[str | None, _option("NAME", "Where the namespace is in several.")] = None,
    capacity: Annotated[str | None, _option("KIND", "any, guaranteed or borrowed.")] = None,
    max_runtime: Annotated[str | None, _option("DURATION", "End it after this long, and let it backfill: 12h.")] = None,
    env: Annotated[list[str] | None, _option("NAME=VALUE", "A bare NAME passes your own on.", "--env", "-e")] = None,
    env_file: Annotated[list[str] | None, _option("FILE", "Lines of NAME=VALUE.")] = None,
    volume: Annotated[list[str] | None, _option("CLAIM:PATH[:ro]", "Mount a PersistentVolumeClaim.")] = None,
    service_account: Annotated[str | None, _option("NAME", "For the pods.")] = None,
    pull_secret: Annotated[
        str | None, _option("NAME", "For a private image.", "--image-pull-secret", "--docker-image-pull-secret")
    ] = None,
    command: Annotated[str | None, _option("TEXT", "Text for bash to run, in place of a program after --.")] = None,
    max_restarts: Annotated[int, _option("N", "Of the whole job; none by default.", min=0, max=10**6)] = 0,
    restart_on_exit_codes: Annotated[str | None, _option("CODES", "Restart only after these: 42,137.")] = None,
    termination_grace_period_seconds: Annotated[
        int | None, _option("N", "From SIGTERM to SIGKILL.", min=0, max=_MAX_SECONDS)
    ] = None,
    ttl_seconds_after_finished: Annotated[
        int | None, _option("N", "Delete it, with its logs, this long after it ends.", min=0, max=_MAX_SECONDS)
    ] = None,
    scheduler: Annotated[
        str, _option("NAME", "auto (the default), berth, default-scheduler or gke.io/topology-aware-auto.")
    ] = "auto",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the manifests.")] = False,
    workload: Annotated[str | None, typer.Option(hidden=True)] = None,
    cluster: Annotated[str | None, typer.Option("--cluster", "--project", "--zone", hidden=True)] = None,
    output: OutputOption = Output.TEXT,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Run a program on GPUs or TPUs, with no YAML to write.

    For example: berth submit train --image IMAGE --gpus 8 --nodes 4 -- torchrun train.py
    """
    from berth.client import job_request as reading
    from berth.client.schedulers import AUTO, check_scheduler
    from berth.translate.objects import names

    if cluster is not None:
        raise BadInput("Berth finds its cluster as kubectl does; use --context for --cluster, --project and --zone")
    check_scheduler(scheduler)
    devices = reading.read_devices(
        gpus=gpus, nodes=nodes, gpu_type=gpu_type, device_type=device_type, slices=num_slices
    )
    annotations = {
        names.GPU_TYPE: devices.gpu_type,
        names.GPU_MEMORY: gpu_memory,
        names.GPU_LINK: gpu_link,
        names.SKU: sku,
        names.SKU_COUNT: sku_count,
        names.REQUIRE_TOPOLOGY: require_topology,
        names.PREFER_TOPOLOGY: prefer_topology,
        names.VIRTUAL_CLUSTER: virtual_cluster,
        names.CAPACITY: capacity,
        names.MAX_RUNTIME: max_runtime,
    }
    order = reading.Order(
        one_name(name, workload),
        image,
        _program(ctx.meta["program"], command),
        devices,
        annotations=reading.checked_annotations(annotations),
        requests=reading.read_requests(cpu, memory),
        env=_variables(env_file or [], env or []),
        mounts=list(map(reading.read_mount, volume or ())),
        node_selector=reading.read_node_selector(node_selector or []),
        priority=priority,
        service_account=service_account,
        pull_secret=pull_secret,
        max_restarts=max_restarts,
        restart_codes=reading.read_exit_codes(restart_on_exit_codes),
        grace_seconds=termination_grace_period_seconds,
        ttl_seconds=ttl_seconds_after_finished,
    )

    async def send(api: "Api", where: str) -> None:
        from berth.client.overview import find_berth
        from berth.client.submission import create, first_estimate
        from berth.views.jobs import timing_sentences

        berth = await find_berth(api, where)
        job, service = _manifests(order, scheduler, berth, namespace if dry_run else where)
        for each in [] if dry_run else await create(api, where, job, service):
            note(each)
        if dry_run or output is Output.JSON:
            _print([job, service], output)
        else:
            print(f"Submitted {where}/{order.name}.", flush=True)
            if report := await first_estimate(api, where, order, berth.summary):
                print(*timing_sentences(report, time.time()), sep="\n")

    if dry_run and scheduler != AUTO:
        _print(_manifests(order, scheduler, None, namespace and check_namespace(namespace)), output)
    else:
        in_namespace(kubeconfig, context, namespace, send)


def one_name(name: str | None, workload: str | None) -> str:
    """`--workload` is xpk's way to say it."""
    if name is not None and workload is not None:
        raise BadInput("the job is named twice; leave out --workload, or put -- before the program")
    if not (given := name or workload):
        raise BadInput("the job's name is missing; give it first, after the command")
    return given


def _program(arguments: list[str], text: str | None) -> list[str]:
    if text is not None and arguments:
        raise BadInput("there is both a program after -- and --command; leave one out")
    if (text is not None and not text.strip()) or arguments[:1] == [""]:
        raise BadInput("the program is empty; name one, or leave it out to run the image's own")
    return arguments if text is None else ["bash", "-c", text]


def _variables(files: list[str], given: list[str]) -> dict[str, str]:
    from berth.cli.files import display_name, read_text
    from berth.client.variables import read_env_file, read_variable

    variables: dict[str, str] = {}
    for file in files:
        text = read_text(file, _MAX_ENV_FILE_BYTES)
        with located(display_name(file)):
            variables |= read_env_file(text, os.environ)
    for position, each in enumerate(given, 1):
        with located(f"--env number {position}"):
            variables.update([read_variable(each, os.environ)])
    return variables


def _manifests(order: "Order", wanted: str, berth: "Presence | None", namespace: str | None) -> list[dict[str, Any]]:
    from berth.client.job_manifest import job_of, service_of
    from berth.client.job_resource import with_resource
    from berth.client.schedulers import choose

    order = with_resource(order, berth.summary if berth else None)
    choice = choose(order, wanted, berth)
    for each in choice.notes:
        note(each)
    return [job_of(order, choice, namespace), service_of(order, namespace)]


def _print(manifests: list[dict[str, Any]], output: Output) -> None:
    if output is Output.JSON:
        print_json({"apiVersion": "v1", "kind": "List", "items": manifests})
    else:
        print_yaml(manifests)
