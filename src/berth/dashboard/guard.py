"""Keeps out other users of this machine, and the web pages that its browser has open. Both can reach loopback.

It sets no cookie, since a browser sends a host's cookies to every one of its ports. `static/token.js` keeps the token.
"""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

from berth.dashboard.rendering import TEMPLATES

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
        if _same(request.query.get("token"), self.launch_token):
            self.launch_token = secrets.token_urlsafe(24)
            raise web.HTTPFound(f"/?token={self.token}")
        if (
            _same(request.query.get("token"), self.token)
            or _same(request.headers.get("Authorization"), f"Bearer {self.token}")
            # Scripts and styles hold nothing of the cluster, and a browser cannot be made to send a header for them.
            or isinstance(request.match_info.route.resource, web.StaticResource)
        ):
            return await handler(request)
        raise web.HTTPForbidden(text=TEMPLATES.get_template("entry.html").render(), content_type="text/html")

    @staticmethod
    async def add_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)


def _same(given: str | None, token: str) -> bool:
    return given is not None and given.isascii() and secrets.compare_digest(given, token)
