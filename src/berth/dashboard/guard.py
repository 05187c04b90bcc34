"""Keeps out other users of this machine, and the web pages that its browser has open. Both can reach loopback."""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

_HOSTS = "127.0.0.1", "localhost"

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)
        self.launch_token = secrets.token_urlsafe(24)
        """Good for one request. It goes on the browser's command line, which every user can read."""

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        # Any site can make its own name resolve to loopback. The port is free, since a tunnel may change it.
        host, _, port = request.headers.get("Host", "").lower().partition(":")
        if host not in _HOSTS or not (port.isascii() and (port.isdecimal() or not port)):
            raise web.HTTPForbidden(text="Berth's dashboard answers only as 127.0.0.1 or localhost.\n")
        cookie = f"berth-dashboard-{port}"  # A browser keeps one set of cookies for all ports.
        if _same(request.cookies.get(cookie), self.token):
            return await handler(request)
        if _same(given := request.query.get("token"), self.launch_token):
            self.launch_token = secrets.token_urlsafe(24)
        elif not _same(given, self.token):
            raise web.HTTPForbidden(text="Open the address that `berth dashboard` printed, with its token.\n")
        response = await handler(request)
        response.set_cookie(cookie, self.token, httponly=True, samesite="Strict")
        return response

    @staticmethod
    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)


def _same(given: str | None, token: str) -> bool:
    return given is not None and given.isascii() and secrets.compare_digest(given, token)
