"""Stands between one replica and the API server, on loopback. It ends TLS, so that it knows a bind by sight."""

import asyncio
import re
import ssl
import time
from contextlib import suppress

_REQUEST = re.compile(rb"(?:GET|POST|PUT|PATCH|DELETE) (/\S*) HTTP/1.1\r\n")
_BIND = re.compile(r"/pods/([a-z]+-[0-9]+)-[^/]*/binding(?!.*dryRun)")
_TOO_MANY = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Link:
    def __init__(self):
        self.path = ""
        """Of the last request."""
        self.mute = self.loses_answer = False
        self.task = asyncio.current_task()


class Proxy:
    def __init__(self, upstream, keys):
        self._upstream, self._keys = upstream, keys
        self._links = set()
        self._open, self._binds_open = asyncio.Event(), asyncio.Event()
        self._trap = None
        self._begun = set()
        self._throttled_until = 0
        self._answers_to_lose = 0
        self.resume()

    async def start(self):
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(self._keys / "server.crt", self._keys / "server.key")
        self._tls = ssl.create_default_context(cafile=self._keys / "ca.crt")
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls)
        self.port = self._server.sockets[0].getsockname()[1]

    def close(self):
        self._server.close()
        self.cut()

    def cut(self):
        """Whatever was held back is lost."""
        for link in self._links:
            link.task.cancel()

    def stall(self):
        self._open.clear()

    def unstall(self):
        """Whatever was held back arrives, however late."""
        self._open.set()

    def resume(self):
        self._trap = None
        self._open.set()
        self._binds_open.set()

    def throttle(self, seconds):
        self._throttled_until = time.monotonic() + seconds

    def lose_answers(self, binds):
        self._answers_to_lose = binds

    def silence(self, prefix):
        """The watches of that path say no more. Returns their tasks, which end when the replica gives up on them."""
        links = [link for link in self._links if link.path.startswith(prefix) and "watch=true" in link.path]
        for link in links:
            link.mute = True
        return [link.task for link in links]

    def catch_mid_gang(self):
        """A future for the next gang to have one bind let through. All later binds are held back until `resume`."""
        self._begun.clear()
        self._trap = asyncio.get_running_loop().create_future()
        return self._trap

    async def _serve(self, from_client, to_client):
        self._links.add(link := Link())
        writers, pumps = [to_client], []
        try:
            with suppress(OSError, asyncio.CancelledError):
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream, ssl=self._tls)
                writers.append(to_server)
                pumps.append(asyncio.create_task(self._send(link, from_client, to_server, to_client)))
                pumps.append(asyncio.create_task(self._answer(link, from_server, to_client)))
                await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._links.discard(link)
            for pump in pumps:
                pump.cancel()
            for writer in writers:
                writer.close()

    async def _send(self, link, from_client, to_server, to_client):
        with suppress(OSError):
            while data := await from_client.read(2**16):
                if request := _REQUEST.match(data):
                    link.path = request[1].decode()
                    if time.monotonic() < self._throttled_until:
                        to_client.write(_TOO_MANY)
                        return
                    if bind := _BIND.search(link.path):
                        await self._meet_bind(link, bind[1])
                await self._open.wait()
                to_server.write(data)
        await asyncio.sleep(1)  # The server drops a request as soon as it learns that its client has gone.

    async def _meet_bind(self, link, gang):
        if self._trap and not self._trap.done() and not gang.startswith(("sweep", "solo", "share")):
            if gang in self._begun:
                self._binds_open.clear()
                self._trap.set_result(gang)
            self._begun.add(gang)
        elif self._answers_to_lose:
            self._answers_to_lose -= 1
            link.loses_answer = True
        await self._binds_open.wait()

    async def _answer(self, link, from_server, to_client):
        with suppress(OSError):
            while (data := await from_server.read(2**16)) and not link.loses_answer:
                await self._open.wait()
                if not link.mute:
                    to_client.write(data)
