"""`berth exec` and `berth shell`."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import NamespaceOption, in_namespace
from berth.cli.hints import Hints
from berth.cli.jobs import options
from berth.cli.jobs.manage import NameArgument
from berth.cli.output import note
from berth.cli.settings import ContextOption, KubeconfigOption

if TYPE_CHECKING:
    from berth.kube.api import Api
    from berth.translate.status.workload_report import Report


def exec_in_job(
    ctx: typer.Context,
    name: NameArgument,
    rank: Annotated[int, options.option("N", "0 by default.", "--rank", "-r", min=0)] = 0,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Run a program, or by default a shell, in a job that is running."""
    from berth.client.jobs import find_job
    from berth.client.logs import running_pod
    from berth.client.terminal import SHELL, Kubectl

    kubectl = Kubectl.find(kubeconfig, context)

    async def command(api: "Api", where: str) -> list[str]:
        worker = await running_pod(api, await find_job(api, where, name), rank, None)
        return kubectl.exec(where, worker, ctx.meta["program"] or SHELL)

    arguments = in_namespace(kubeconfig, context, namespace, command)
    os.execv(arguments[0], arguments)


def shell(
    ctx: typer.Context,
    *,
    image: options.Image,
    gpus: options.Gpus = None,
    gpu_type: options.GpuType = None,
    gpu_memory: options.GpuMemory = None,
    sku: options.Sku = None,
    cpu: options.Cpu = None,
    memory: options.Memory = None,
    node_selector: options.NodeSelector = None,
    toleration: options.Toleration = None,
    exclude_node: options.ExcludeNode = None,
    priority: options.Priority = None,
    virtual_cluster: options.VirtualCluster = None,
    max_runtime: options.MaxRuntime = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    secret: options.Secret = None,
    workdir: options.Workdir = None,
    volume: options.Volume = None,
    port: options.Port = None,
    service_account: options.ServiceAccount = None,
    pull_secret: options.PullSecret = None,
    wait_for_nodes: options.WaitForNodes = False,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Open a shell on GPUs, and give them back when it exits.

    For example: berth shell --image IMAGE --gpus 1
    """
    import asyncio
    from functools import cache

    from berth.client import job_request as reading
    from berth.client.job_trials import prepare
    from berth.client.jobs import find_job
    from berth.client.logs import running_pod
    from berth.client.overview import find_berth
    from berth.client.schedulers import AUTO
    from berth.client.submission import create, port_sentences, withdraw
    from berth.client.terminal import SHELL, Kubectl, attend, watchdog
    from berth.translate.objects import names

    kubectl, note_once = Kubectl.find(kubeconfig, context), cache(note)
    annotations = {
        names.GPU_TYPE: gpu_type,
        names.GPU_MEMORY: gpu_memory,
        names.SKU: sku,
        names.VIRTUAL_CLUSTER: virtual_cluster,
        names.MAX_RUNTIME: max_runtime,
    }
    order = reading.Order(
        reading.generated_name("shell"),
        image,
        watchdog(),
        reading.Devices(1, gpus or 0, gpu_type),
        annotations=reading.checked_annotations(annotations),
        requests=reading.read_requests(cpu, memory),
        env=options.read_variables(env_file, env),
        secrets=reading.read_names("--secret", secret),
        mounts=list(map(reading.read_mount, volume or ())),
        node_selector=reading.read_node_selector(node_selector or []),
        tolerations=reading.read_tolerations(toleration),
        excluded_nodes=reading.read_names("--exclude-node", exclude_node),
        ports=sorted(set(port or ())),
        priority=priority,
        service_account=service_account,
        pull_secret=pull_secret,
        ttl_seconds=0,
        waits_for_nodes=wait_for_nodes,
        workdir=options.read_workdir(workdir),
    )

    def on_wait(report: "Report") -> None:
        note_once(f"waiting for {report.name} to start. {report.reason}".rstrip())

    async def session(api: "Api", where: str) -> int:
        task = asyncio.current_task()
        assert task
        for ending in (signal.SIGHUP, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(ending, lambda: task.cancelling() or task.cancel())
        prepared = await prepare(api, where, order, AUTO, await find_berth(api, where))
        uid = await create(api, where, prepared, note)
        try:
            worker = await running_pod(api, await find_job(api, where, f"job/{order.name}"), 0, on_wait)
            for line in port_sentences(where, order):
                note(Hints(kubeconfig, context).complete(line))
            return await attend(kubectl, where, worker, ctx.meta["program"] or SHELL)
        finally:
            await withdraw(api, where, order.name, uid)

    try:
        sys.exit(in_namespace(kubeconfig, context, namespace, session))
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
