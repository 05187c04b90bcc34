"""`berth submit`."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import NamespaceOption, check_namespace, in_namespace
from berth.cli.hints import Hints
from berth.cli.jobs import options
from berth.cli.jobs.options import one_name, option
from berth.cli.output import Output, OutputOption, note, print_json, print_yaml
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.model.errors import BadInput

if TYPE_CHECKING:
    from berth.client.job_trials import Prepared
    from berth.kube.api import Api

_MAX_SECONDS = 2**31 - 1


def submit(
    ctx: typer.Context,
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Also --workload NAME. By default, one is made up.")
    ] = None,
    *,
    image: options.Image,
    gpus: options.Gpus = None,
    nodes: Annotated[int | None, option("N", "How many pods; 1 by default.", "--nodes", "--num-nodes", min=1)] = None,
    gpu_type: options.GpuType = None,
    gpu_memory: options.GpuMemory = None,
    gpu_link: Annotated[str | None, option("LINK", "The worst link allowed between a pod's GPUs: NVLINK.")] = None,
    sku: options.Sku = None,
    sku_count: Annotated[str | None, option("N", "How many of that SKU.")] = None,
    device_type: Annotated[
        str | None, option("TYPE", "A TPU slice, v5p-128, or xpk's h100-80gb-8.", "--tpu-type", "--device-type")
    ] = None,
    num_slices: Annotated[int | None, option("N", "How many TPU slices.", min=1)] = None,
    cpu: options.Cpu = None,
    memory: options.Memory = None,
    require_topology: Annotated[str | None, option("LEVEL", "Wait until one such domain holds it: subblock.")] = None,
    prefer_topology: Annotated[str | None, option("LEVEL", "Try nodes that have this level first.")] = None,
    node_selector: options.NodeSelector = None,
    toleration: options.Toleration = None,
    exclude_node: options.ExcludeNode = None,
    resource: Annotated[list[str] | None, option("NAME=N", "For each pod: vpc.amazonaws.com/efa=32.")] = None,
    claim: Annotated[list[str] | None, option("TEMPLATE", "A ResourceClaimTemplate, for each pod.")] = None,
    priority: options.Priority = None,
    virtual_cluster: options.VirtualCluster = None,
    capacity: Annotated[str | None, option("KIND", "any, guaranteed or borrowed.")] = None,
    max_runtime: options.MaxRuntime = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    secret: options.Secret = None,
    workdir: options.Workdir = None,
    volume: options.Volume = None,
    port: options.Port = None,
    service_account: options.ServiceAccount = None,
    pull_secret: options.PullSecret = None,
    command: Annotated[str | None, option("TEXT", "Text for bash to run, in place of a program after --.")] = None,
    array: Annotated[str | None, option("N[%LIMIT]", "A sweep of N runs, at most LIMIT at once: 20%5.")] = None,
    after: Annotated[list[str] | None, option("NAME", "Start only once this job has succeeded.")] = None,
    max_restarts: Annotated[int, option("N", "Of the whole job; none by default.", min=0, max=10**6)] = 0,
    restart_on_exit_codes: Annotated[str | None, option("CODES", "Restart only after these: 42,137.")] = None,
    termination_grace_period_seconds: Annotated[
        int | None, option("N", "From SIGTERM to SIGKILL.", min=0, max=_MAX_SECONDS)
    ] = None,
    ttl_seconds_after_finished: Annotated[
        int | None, option("N", "Delete it, with its logs, this long after it ends.", min=0, max=_MAX_SECONDS)
    ] = None,
    scheduler: Annotated[
        str, option("NAME", "auto (the default), berth, default-scheduler or gke.io/topology-aware-auto.")
    ] = "auto",
    wait_for_nodes: options.WaitForNodes = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Delete the job of this name, if this one is accepted.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the manifests.")] = False,
    show_secrets: Annotated[
        bool, typer.Option("--show-secrets", help="Print its Secrets among the manifests.")
    ] = False,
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
    from berth.client.job_trials import prepare, prepare_offline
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
    program = _program(ctx.meta["program"], command)
    is_named = name is not None or workload is not None or replace
    order = reading.Order(
        one_name(name, workload) if is_named else reading.generated_name(reading.title_of(program, image)),
        image,
        program,
        devices,
        annotations=reading.checked_annotations(annotations),
        requests=reading.read_requests(cpu, memory),
        env=options.read_variables(env_file, env),
        secrets=reading.read_names("--secret", secret),
        mounts=list(map(reading.read_mount, volume or ())),
        node_selector=reading.read_node_selector(node_selector or []),
        tolerations=reading.read_tolerations(toleration),
        excluded_nodes=reading.read_names("--exclude-node", exclude_node),
        resources=reading.read_resources(resource),
        claims=reading.read_names("--claim", claim),
        ports=sorted(set(port or ())),
        array=reading.read_array(array),
        after=reading.read_dependencies(after),
        priority=priority,
        service_account=service_account,
        pull_secret=pull_secret,
        max_restarts=max_restarts,
        restart_codes=reading.read_exit_codes(restart_on_exit_codes),
        grace_seconds=termination_grace_period_seconds,
        ttl_seconds=ttl_seconds_after_finished,
        waits_for_nodes=wait_for_nodes,
        workdir=options.read_workdir(workdir),
    )

    async def send(api: "Api", where: str) -> None:
        from berth.client.overview import find_berth
        from berth.client.submission import create, first_estimate, port_sentences

        berth = await find_berth(api, where)
        prepared = await prepare(api, where, order, scheduler, berth)
        if dry_run:
            _print_trial(prepared, namespace, output, show_secrets)
            return
        await create(api, where, prepared, note, replace=replace)
        if output is Output.JSON:
            _print(prepared, where, output, show_secrets)
            return
        ports = map(Hints(kubeconfig, context).complete, port_sentences(where, order))
        print(f"Submitted {where}/{order.name}.", *ports, sep="\n", flush=True)
        if report := await first_estimate(api, where, prepared.order, berth.summary):
            from berth.views.jobs import timing_sentences

            print(*timing_sentences(report, time.time()), sep="\n")

    if dry_run and scheduler != AUTO:
        _print_trial(prepare_offline(order, scheduler), namespace and check_namespace(namespace), output, show_secrets)
    else:
        in_namespace(kubeconfig, context, namespace, send)


def _program(arguments: list[str], text: str | None) -> list[str]:
    if text is not None and arguments:
        raise BadInput("there is both a program after -- and --command; leave one out")
    if (text is not None and not text.strip()) or arguments[:1] == [""]:
        raise BadInput("the program is empty; name one, or leave it out to run the image's own")
    return arguments if text is None else ["bash", "-c", text]


def _print_trial(prepared: "Prepared", namespace: str | None, output: Output, with_secrets: bool) -> None:
    for each in prepared.warnings():
        note(each)
    if _print(prepared, namespace, output, with_secrets):
        note("the Secrets that hold its variables or its workdir are left out; to apply this, add --show-secrets")


def _print(prepared: "Prepared", namespace: str | None, output: Output, with_secrets: bool) -> bool:
    """Returns whether it has left any out."""
    from berth.client.job_manifest import manifests_of

    manifests = manifests_of(prepared.order, prepared.choice, namespace)
    shown = [each for each in manifests if with_secrets or each["kind"] != "Secret"]
    if output is Output.JSON:
        print_json({"apiVersion": "v1", "kind": "List", "items": shown})
    else:
        print_yaml(shown)
    return len(shown) < len(manifests)
