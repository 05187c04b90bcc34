"""Adds the generated teams and their history, and then submits their jobs until it is ended.

Started as `python -m berth.sandbox.busy KUBECONFIG`. What exists already is left as it is.
"""

import asyncio
import json
import logging
import sys
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from http import HTTPStatus
from pathlib import Path

import msgspec
import yaml

from berth.informer.journal import Journal
from berth.informer.watching import VIRTUAL_CLUSTERS
from berth.kube.api import MERGE_PATCH, Api, ApiError, connect
from berth.model.tenant import PastUse
from berth.sandbox.busy import teams
from berth.sandbox.busy.borrowed import borrowed_device_seconds
from berth.sandbox.busy.flow import Flow
from berth.sandbox.busy.jobs import TEMPLATES
from berth.sandbox.busy.past import past_week
from berth.sandbox.chart import NAMESPACE
from berth.sandbox.control_plane import CONTEXT, write_private
from berth.sandbox.creating import create
from berth.sandbox.fleet import Manifest
from berth.translate.objects.core import Object, seconds
from berth.translate.objects.decode import from_json
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.tenants.fair_share import read_past_use, write_past_use

_FAILED_NODE, _FAILED_GPU = "h100-b2-3", 5
_ROUND_SECONDS = 5

log = logging.getLogger("busy")


async def _main(kubeconfig: Path) -> None:
    users = [user for pair in teams.USERS.values() for user in pair]
    _add_contexts(kubeconfig, users)
    async with connect(kubeconfig, CONTEXT) as api, AsyncExitStack() as clients:
        await _fail_a_gpu(api)
        await _create_missing(api, [*teams.namespaces(), *teams.role_bindings()])
        # A time that a second attempt would find too, so that it would not store a second week.
        first = msgspec.json.decode(await api.request("GET", f"/api/v1/namespaces/{teams.VISION}"), type=Object)
        journal = Journal(api, NAMESPACE)
        began = seconds(first.metadata.creation_timestamp)
        await journal.append(week := past_week(began))
        unrecorded = {each.uid for each in await journal.backlog()}
        clusters = teams.virtual_clusters(time.time())
        await _create_missing(api, [*clusters, teams.maintenance_window(time.time())])
        for name, device_seconds in borrowed_device_seconds(week, clusters, began).items():
            await _start_fair_share(api, name, PastUse(device_seconds, began))

        flow = Flow(api, {user: await clients.enter_async_context(connect(kubeconfig, user)) for user in users})
        await _submit(flow)
        while any(each.uid in unrecorded for each in await journal.backlog()):
            await asyncio.sleep(0.2)
        log.info("ready")
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            await _submit(flow)


async def _start_fair_share(api: Api, name: str, past: PastUse) -> None:
    path = f"{VIRTUAL_CLUSTERS}/{name}"
    if not read_past_use(from_json(await api.request("GET", path), VirtualCluster)):
        status = {"fairShare": msgspec.to_builtins(write_past_use(past))}
        await api.request("PATCH", f"{path}/status", {"status": status}, content_type=MERGE_PATCH)


async def _submit(flow: Flow) -> None:
    """A team whose namespace has been deleted stops no other."""
    try:
        unfinished = await flow.unfinished()
    except ApiError as error:
        log.warning("%s", error)
        return
    for template in TEMPLATES:
        try:
            await flow.submit_due(template, unfinished[template.name])
        except ApiError as error:
            log.warning("%s", error)


def _add_contexts(kubeconfig: Path, users: list[str]) -> None:
    """A context for each user, in which the administrator impersonates that user."""
    config = yaml.safe_load(kubeconfig.read_bytes())  # kubectl writes it back as YAML.
    admin = next(each["user"] for each in config["users"] if each["name"] == CONTEXT)
    for section in ("users", "contexts"):
        config[section] = [each for each in config[section] if each["name"] not in users]
    for team, members in teams.USERS.items():
        for user in members:
            config["users"].append({"name": user, "user": admin | {"as": user}})
            config["contexts"].append({"name": user, "context": {"cluster": CONTEXT, "user": user, "namespace": team}})
    draft = kubeconfig.parent / "data" / "kubeconfig.draft"
    write_private(draft, json.dumps(config, indent=2, ensure_ascii=False).encode()).replace(kubeconfig)


async def _fail_a_gpu(api: Api) -> None:
    """As the agent reports one: it leaves the card out of the node's slice."""
    path = f"/apis/resource.k8s.io/v1/resourceslices/{_FAILED_NODE}-gpus"
    try:
        inventory = json.loads(await api.request("GET", path))
        spec = inventory["spec"]
        spec["devices"] = [each for each in spec["devices"] if each["attributes"]["index"]["int"] != _FAILED_GPU]
        await api.request("PUT", path, inventory)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:  # The user has deleted that node.
            raise


async def _create_missing(api: Api, manifests: Iterable[Manifest]) -> None:
    for manifest in manifests:
        try:
            await create(api, [manifest])
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(_main(Path(sys.argv[1])))
