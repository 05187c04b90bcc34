import asyncio

from aiohttp import web
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server

from berth.dashboard.guard import Guard


def test_the_address_on_the_browsers_command_line_leads_to_the_token_once():
    async def page(_):
        return web.Response()

    async def visit_twice():
        application = web.Application(middlewares=[guard.check])
        application.router.add_get("/", page)
        async with Client(Server(application)) as client:
            answers = [await client.get(launch) for _ in range(2)]
            return [(each.status, each.url.query["token"] == guard.token) for each in answers]

    guard = Guard()
    launch = f"/?token={guard.launch_token}"
    assert asyncio.run(visit_twice()) == [(200, True), (403, False)]
