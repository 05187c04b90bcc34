"""Plain requests to the sandbox's API server, with none of Berth's code."""

import json
import ssl
from contextlib import asynccontextmanager

import aiohttp


class Client:
    def __init__(self, session):
        self._session = session

    async def send(self, method, path, body=None):
        """The answer, or None if the object has gone or is there already."""
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        async with self._session.request(method, path, data=body and json.dumps(body), headers=headers) as answer:
            if answer.status in (404, 409):
                return None
            assert answer.ok, f"{method} {path}: {await answer.text()}"
            return await answer.json()

    async def changes(self, path):
        """Whether it is gone, and the object: for each that there is, and then for every change with none missed."""
        listing = await self.send("GET", path)
        for item in listing["items"]:
            yield False, item
        version = listing["metadata"]["resourceVersion"]
        while True:
            query = {"watch": "true", "resourceVersion": version}
            async with self._session.get(path, params=query, timeout=aiohttp.ClientTimeout()) as answer:
                answer.raise_for_status()
                async for line in answer.content:
                    event = json.loads(line)
                    assert event["type"] != "ERROR", f"changes to {path} were missed: {event}"
                    version = event["object"]["metadata"]["resourceVersion"]
                    yield event["type"] == "DELETED", event["object"]


@asynccontextmanager
async def connect(port, keys):
    tls = ssl.create_default_context(cafile=keys / "ca.crt")
    tls.load_cert_chain(keys / "admin.crt", keys / "admin.key")
    async with aiohttp.ClientSession(f"https://127.0.0.1:{port}", connector=aiohttp.TCPConnector(ssl=tls)) as session:
        yield Client(session)


def collection(kind, namespace=None):
    """The path of the Jobs or RayClusters of one namespace, or of all."""
    version = {"Job": "batch/v1", "RayCluster": "ray.io/v1"}[kind]
    return f"/apis/{version}{f'/namespaces/{namespace}' if namespace else ''}/{kind.lower()}s"
