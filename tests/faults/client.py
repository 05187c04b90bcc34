"""Plain requests to the sandbox's API server, with none of Berth's code."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager

import aiohttp

WORKLOADS = {
    "Job": "batch/v1",
    "RayCluster": "ray.io/v1",
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "PyTorchJob": "kubeflow.org/v1",
}
_GROUPS = WORKLOADS | {
    "ResourceSlice": "resource.k8s.io/v1",
    "ResourceClaim": "resource.k8s.io/v1",
    "VirtualCluster": "berth.dev/v1alpha1",
    "Lease": "coordination.k8s.io/v1",
}
_TRIES = 60
_WATCH_SECONDS = 24 * 3600


class Client:
    def __init__(self, session):
        self._session = session

    async def send(self, method, path, body=None):
        """The answer, or None if the object has gone or is there already."""
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        for _ in range(_TRIES):
            try:
                async with self._session.request(
                    method, path, data=body and json.dumps(body), headers=headers
                ) as answer:
                    if answer.status in (404, 409):
                        return None
                    if answer.ok:
                        return await answer.json()
                    error = await answer.text()
                    # A webhook needs the other API server, which may be restarting.
                    if answer.status < 500 and answer.status != 429 and "webhook" not in error:
                        break
            except aiohttp.ClientError as lost:
                error = lost
            await asyncio.sleep(1)
        raise AssertionError(f"{method} {path}: {error}")

    async def changes(self, path):
        """Whether it is gone, and the object: for each that there is, and then for every change with none missed."""
        listing = await self.send("GET", path)
        for item in listing["items"]:
            yield False, item
        version = listing["metadata"]["resourceVersion"]
        while True:
            query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": _WATCH_SECONDS}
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
    """The path of the objects of one namespace, or of all."""
    group = f"/apis/{_GROUPS[kind]}" if kind in _GROUPS else "/api/v1"
    return f"{group}{f'/namespaces/{namespace}' if namespace else ''}/{kind.lower()}s"
