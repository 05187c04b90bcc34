"""The HTTPS server, which runs until SIGINT or SIGTERM."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import Counter

from berth.cache.cluster import Cluster
from berth.informer.journal import Journal
from berth.informer.pod_runs import PodRunWatcher
from berth.informer.watching import Informer
from berth.kube.api import ApiError, connect
from berth.model.errors import BadInput
from berth.serving.telemetry import Address, listen, probes
from berth.translate.objects.core import Node, Object, Part, ResourceSlice
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.webhook.aggregated_api import AggregatedApi
from berth.webhook.certificate import CertificateFiles, reloading_context
from berth.webhook.history import History
from berth.webhook.job_status import OnlyDisrupted
from berth.webhook.renewal import Renewer, SecretName
from berth.webhook.reviewer import Request, Reviewer
from berth.webhook.summaries import summaries
from berth.webhook.tpu_worker_ids import NoFreeId, Reservations
from berth.webhook.virtual_clusters import VirtualClusterChecker

log = logging.getLogger(__name__)

_KINDS: tuple[type[Object], ...] = (Node, ResourceSlice, VirtualCluster)
_LARGEST_REVIEW = 8 * 2**20
"""An update carries two objects, and the API server takes 3 MiB for each."""

_SHUTDOWN_SECONDS = 10

_REVIEWS = Counter("berth_webhook_reviews", "Admission requests.", ["path", "allowed"])


class _Review(Part):
    request: Request


@dataclass(frozen=True)
class Options:
    address: Address
    api_port: int | None
    """The aggregated API has its own, since it asks for a client certificate, which admission may not have."""
    tls: CertificateFiles | SecretName
    reserve_for: float
    recorder_namespace: str | None
    http: Address | None


async def serve(kubeconfig: Path | None, context: str | None, settings: Settings, options: Options) -> None:
    stop, changed = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect(kubeconfig, context) as api, aiohttp.ClientSession() as session:
        # These two settings say what the scheduler manages. They matter to guarantees, but not to admitting pods.
        cluster = Cluster(replace(settings, node_selector=(), gke_gate=False))
        informer = Informer(api, cluster, changed, _KINDS)
        reservations = Reservations(api, options.reserve_for)
        reviewer = Reviewer(api, cluster, reservations, VirtualClusterChecker(api, cluster, settings))
        runner = web.AppRunner(_application(reviewer), access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        reports = AggregatedApi(api, [summaries(api), *History(api, session, options.recorder_namespace).resources()])
        api_runner = web.AppRunner(reports.application(), access_log=None, shutdown_timeout=1)

        async def open_ports(files: CertificateFiles) -> None:
            # Readiness follows the port, so open it only once the cache has synced.
            while not informer.current:
                await changed.wait()
                changed.clear()
            if options.api_port:
                tls = reloading_context(files, lambda: reports.proxy_authority)
                await listen(api_runner, options.address._replace(port=options.api_port), tls, "--host and --api-port")
            await listen(runner, options.address, reloading_context(files), "--host and --port")
            log.info("ready, on %s:%d", *options.address)

        await runner.setup()
        await api_runner.setup()
        try:
            async with probes(options.http, lambda: bool(runner.addresses)), asyncio.TaskGroup() as group:
                tls = options.tls
                work = [Renewer(api, tls).run(open_ports) if isinstance(tls, SecretName) else open_ports(tls)]
                work += map(informer.follow, _KINDS)
                if options.api_port:
                    work.append(reports.follow_proxy())
                if options.recorder_namespace:
                    watcher = PodRunWatcher(api)
                    work += watcher.follow(), Journal(api, options.recorder_namespace).keep(watcher)
                tasks = list(map(group.create_task, work))
                await stop.wait()
                for task in tasks:
                    task.cancel()
        except* BadInput as errors:
            raise errors.exceptions[0] from None
        finally:
            await runner.cleanup()
            await api_runner.cleanup()
            await reservations.close()


def _application(reviewer: Reviewer) -> web.Application:
    application = web.Application(client_max_size=_LARGEST_REVIEW)
    application.router.add_post("/adopt", partial(_answer, reviewer.set_scheduler_name))
    application.router.add_post("/mutate", partial(_answer, reviewer.mutate))
    application.router.add_post("/mutate-job", partial(_answer, reviewer.mutate_job))
    application.router.add_post("/mutate-pod-status", partial(_answer, reviewer.mutate_pod_status))
    application.router.add_post("/mutate-status", partial(_answer, reviewer.mutate_status))
    application.router.add_post("/record-user", partial(_answer, reviewer.record_user))
    application.router.add_post("/validate", partial(_answer, reviewer.validate))
    application.router.add_post("/warn", partial(_answer, reviewer.warn))
    return application


async def _answer(review: Callable[[Request], Awaitable[dict[str, object]]], call: web.Request) -> web.Response:
    try:
        request = msgspec.json.decode(await call.read(), type=_Review).request
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise web.HTTPBadRequest(text=f"this is not an AdmissionReview of an object: {error}\n") from None
    try:
        response = {"allowed": True, **await review(request)}
    except BadInput as error:
        response = _refusal(HTTPStatus.BAD_REQUEST, str(error))
    except (NoFreeId, OnlyDisrupted) as error:
        response = _refusal(HTTPStatus.CONFLICT, str(error))
    except ApiError as error:
        log.warning("%s", error)
        response = _refusal(HTTPStatus.SERVICE_UNAVAILABLE, f"Berth cannot read the cluster; try again: {error}")
    _REVIEWS.labels(call.path, str(response["allowed"]).lower()).inc()
    return web.json_response(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": {"uid": request.uid, **response}}
    )


def _refusal(code: HTTPStatus, message: str) -> dict[str, object]:
    return {"allowed": False, "status": {"code": code.value, "message": message}}
