"""Serves the views on loopback. Every route is a GET, and so is every request that one makes of the cluster."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeAlias

from aiohttp import web

from berth.dashboard.guard import Guard
from berth.dashboard.job_index import JobIndex
from berth.dashboard.overview_feed import OverviewFeed
from berth.dashboard.pages import calendar, cluster, fit, job, jobs, node, teams, usage
from berth.dashboard.rendering import TEMPLATES
from berth.dashboard.visit import NotFound, Visit
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.serving.telemetry import Address, listen

_HOST = "127.0.0.1"

_View: TypeAlias = Callable[..., Awaitable[Mapping[str, object]]]
"""From a Visit and the variables of its route, to the values of its template."""

_VIEWS: dict[str, tuple[str, _View]] = {
    "/": ("cluster", cluster.show),
    "/nodes/{name}": ("node", node.show),
    "/teams": ("teams", teams.show),
    "/jobs": ("jobs", jobs.show),
    "/jobs/{namespace:[a-z0-9-]{1,63}}/{kind}/{name}": ("job", job.show),
    "/calendar": ("calendar", calendar.show),
    "/usage": ("usage", usage.show),
    "/fit": ("fit", fit.show),
}


class Options(NamedTuple):
    port: int
    """0 for any that is free."""
    namespace: str
    tries_all: bool
    """Whether to show all namespaces to a user who may see them."""
    flags: Sequence[str]
    """Those that point a command at this cluster."""


async def serve(api: Api, options: Options, on_ready: Callable[[str, str], None]) -> None:
    """Until it is interrupted. `on_ready` gets the address to print, and one that is good for one use."""
    stop, guard, site = asyncio.Event(), Guard(), _Site(api, options)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    application = web.Application(middlewares=[guard.check])
    application.on_response_prepare.append(guard.add_headers)
    application.add_routes(web.get(path, partial(site.page, *view)) for path, view in _VIEWS.items())
    application.router.add_get("/usage.csv", site.usage_csv)
    application.router.add_get("/ping", site.ping)
    application.router.add_static("/static", Path(__file__).with_name("static"))
    application.router.add_get("/{path:.*}", partial(site.page, "error", _no_such_page))
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await listen(runner, Address(_HOST, options.port), None, "--port")
        address = f"http://{_HOST}:{runner.addresses[0][1]}/?token="
        on_ready(address + guard.token, address + guard.launch_token)
        async with asyncio.TaskGroup() as group:
            following = group.create_task(site.follow_jobs())
            await stop.wait()
            following.cancel()
    finally:
        await runner.cleanup()


class _Site:
    def __init__(self, api: Api, options: Options) -> None:
        self._api, self._flags = api, options.flags
        self._feed, self._jobs = OverviewFeed(api, options.namespace, options.tries_all), JobIndex(api)

    async def follow_jobs(self) -> None:
        await self._refresh()
        await self._jobs.follow(await self._feed.scope())

    async def page(self, template: str, view: _View, request: web.Request) -> web.Response:
        visit, status = await self._visit(request), HTTPStatus.OK
        try:
            values = await view(visit, **request.match_info)
        except (BadInput, NotFound) as error:
            status = HTTPStatus.NOT_FOUND if isinstance(error, NotFound) else HTTPStatus.BAD_REQUEST
            template, values = "error", {"status": status, "message": str(error)}
        page = TEMPLATES.get_template(f"{template}.html").render(values, visit=visit, feed=self._feed)
        return web.Response(
            body=page.encode(errors="replace"), status=status, content_type="text/html", charset="utf-8"
        )

    async def usage_csv(self, request: web.Request) -> web.Response:
        try:
            body = await usage.csv(await self._visit(request))
        except BadInput as error:
            return web.Response(text=f"{error}\n", status=HTTPStatus.BAD_REQUEST)
        except ApiError as error:
            return web.Response(text=f"{error.cause}\n", status=HTTPStatus.BAD_GATEWAY)
        download = {"Content-Disposition": 'attachment; filename="berth-usage.csv"'}
        return web.Response(body=body, content_type="text/csv", charset="utf-8", headers=download)

    async def ping(self, _: web.Request) -> web.Response:
        """Tells a page that is seldom fetched whether the cluster can still be read."""
        await self._refresh()
        return web.Response(status=HTTPStatus.BAD_GATEWAY if self._feed.is_stale else HTTPStatus.NO_CONTENT)

    async def _visit(self, request: web.Request) -> Visit:
        await self._refresh()
        url, feed = request.rel_url.without_query_params("token"), self._feed
        return Visit(url, time.time(), self._api, feed.namespace, feed.overview, self._jobs, self._flags)

    async def _refresh(self) -> None:
        await self._feed.refresh()
        if summary := self._feed.overview.summary:
            self._jobs.set_scheduler_names(summary.scheduler_names)


async def _no_such_page(_: Visit, path: str) -> Mapping[str, object]:
    raise NotFound(f"There is no view at /{path}. Choose one from the menu.")
