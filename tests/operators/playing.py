"""Runs the imitated operators on one thread."""

import copy
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from tests.operators import (
    jobset_controller,
    lws_controller,
    mpi_controller,
    pytorch_controller,
    ray_controller,
    trainjob_controller,
)
from tests.operators.client import BUILT_IN, Client, TryAgain
from tests.operators.manifests import JOBSET, LWS, definition
from tests.operators.objects import terminating
from tests.operators.webhook import pod_webhook

_RESYNC_SECONDS = 0.25


class Operator(NamedTuple):
    reconcile: Callable
    """Is given the client, an object, and a copy of its status to change."""
    uses: tuple[str, ...]
    """The other kinds that it reads or writes."""
    webhook: tuple[str, Callable] | None = None
    """The label of its pods, and what admits them."""


OPERATORS = {
    "JobSet": Operator(jobset_controller.reconcile, ("Job",), (f"{JOBSET}jobset-name", jobset_controller.admit)),
    "PyTorchJob": Operator(pytorch_controller.reconcile, ("Pod",)),
    "MPIJob": Operator(mpi_controller.reconcile, ("Pod", "Job")),
    "TrainJob": Operator(trainjob_controller.reconcile, ("JobSet", "TrainingRuntime")),
    "RayCluster": Operator(ray_controller.reconcile_cluster, ("Pod",)),
    "RayJob": Operator(ray_controller.reconcile_job, ("RayCluster", "Job")),
    "LeaderWorkerSet": Operator(lws_controller.reconcile, ("StatefulSet", "Pod"), (f"{LWS}name", lws_controller.admit)),
}


def install(cluster, *kinds):
    """Only the definitions, for a test that makes the pods itself."""
    cluster.apply(*map(definition, kinds))
    names = [f"crd/{definition(kind)['metadata']['name']}" for kind in kinds]
    cluster.kubectl("wait", "--for=condition=Established", *names)


@contextmanager
def playing(cluster, scratch, *kinds, kubeconfig=None, rest=0):
    """The operators of these kinds, and of the kinds that they create.

    With `rest`, they wait that long after each pass and then take all events at once, which costs far less CPU.
    """
    kinds = list(kinds)
    for kind in kinds:
        kinds += [each for each in OPERATORS[kind].uses if each in OPERATORS and each not in kinds]
    watched = set(kinds).union(*(OPERATORS[each].uses for each in kinds))
    install(cluster, *sorted(watched - BUILT_IN))
    client, stop = Client(kubeconfig or cluster.kubeconfig), threading.Event()
    with ExitStack() as stack:
        stack.callback(client.close)
        for kind in watched:
            client.watch(kind)
        for kind in kinds:
            if OPERATORS[kind].webhook:
                label, admit = OPERATORS[kind].webhook
                stack.enter_context(pod_webhook(cluster, scratch, kind.lower(), label, partial(admit, client)))
        running = stack.enter_context(ThreadPoolExecutor(1)).submit(_run, client, kinds, cluster.namespaces, stop, rest)
        try:
            yield
        finally:
            stop.set()
            running.result()


def _run(client, kinds, namespaces, stop, rest):
    while not stop.is_set():
        for kind in kinds:
            for item in client.all(kind):
                if item["metadata"]["namespace"] in namespaces and not terminating(item):
                    _reconcile(client, item)
        client.take_event(_RESYNC_SECONDS)
        if rest and not stop.wait(rest):
            client.take_waiting_events()


def _reconcile(client, item):
    status = copy.deepcopy(item.get("status", {}))
    try:
        OPERATORS[item["kind"]].reconcile(client, item, status)
        client.update_status(item, status)
    except TryAgain as error:
        # pytest shows this if the test fails.
        print(f"{item['kind']} operator: {error}"[:400])
