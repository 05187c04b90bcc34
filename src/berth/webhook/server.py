"""The HTTPS server, which runs until SIGINT or SIGTERM."""

import asyncio
import logging
import signal
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path

import msgspec
from aiohttp import web
from prometheus_client import Counter

from berth.cache.cluster import Cluster
from berth.informer.watching import Informer
from berth.kube.api import ApiError, connect
from berth.model.errors import BadInput
from berth.serving.telemetry import Address, probes
from berth.translate.objects.core import Node, Object, Part, ResourceSlice
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.webhook.renewal import Renewer, SecretName
from berth.webhook.reviewer import Request, Reviewer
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


async def serve(
    kubeconfig: Path | None,
    context: str | None,
    settings: Settings,
    host: str,
    port: int,
    tls: ssl.SSLContext | SecretName,
    reserve_for: float,
    http: Address | None,
) -> None:
    stop, changed = asyncio.Event(), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect(kubeconfig, context) as api:
        # These two settings say what the scheduler manages. They matter to guarantees, but not to admitting pods.
        cluster = Cluster(replace(settings, node_selector=(), gke_gate=False))
        informer = Informer(api, cluster, changed, _KINDS)
        reservations = Reservations(api, reserve_for)
        reviewer = Reviewer(api, cluster, reservations, VirtualClusterChecker(api, cluster, settings))
        runner = web.AppRunner(_application(reviewer), access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)

        async def listen(certified: ssl.SSLContext) -> None:
            # Readiness follows the port, so open it only once the cache has synced.
            while not informer.current:
                await changed.wait()
                changed.clear()
            try:
                await web.TCPSite(runner, host, port, ssl_context=certified).start()
            except OSError as error:
                raise BadInput(f"cannot listen on {host}:{port}: {error.strerror}; check --host and --port") from None
            log.info("ready, on %s:%d", host, port)

        await runner.setup()
        try:
            async with probes(http, lambda: bool(runner.addresses)), asyncio.TaskGroup() as group:
                listening = Renewer(api, tls).run(listen) if isinstance(tls, SecretName) else listen(tls)
                tasks = [group.create_task(work) for work in (listening, *map(informer.follow, _KINDS))]
                await stop.wait()
                for task in tasks:
                    task.cancel()
        except* BadInput as errors:
            raise errors.exceptions[0] from None
        finally:
            await runner.cleanup()
            await reservations.close()


def _application(reviewer: Reviewer) -> web.Application:
    application = web.Application(client_max_size=_LARGEST_REVIEW)
    application.router.add_post("/adopt", partial(_answer, reviewer.set_scheduler_name))
    application.router.add_post("/mutate", partial(_answer, reviewer.mutate))
    application.router.add_post("/mutate-job", partial(_answer, reviewer.mutate_job))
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
    except NoFreeId as error:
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
