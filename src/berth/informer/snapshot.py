"""A cluster's objects, read once."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from berth.kube.api import Api, ApiError
from berth.kube.watch import Interrupted, Listed, watch
from berth.model.errors import BadInput
from berth.translate.objects.core import Node, Object, Pod
from berth.translate.objects.decode import from_json, trimmed
from berth.translate.workloads.kinds import KINDS, OPTIONAL

RUNNING_PODS = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}

_O = TypeVar("_O", bound=Object)


async def list_once(
    api: Api,
    path: str,
    params: Mapping[str, str] | None = None,
    trim: Callable[[bytes], bytes] = bytes,
    older: Sequence[str] = (),
) -> list[bytes]:
    """A resource that the cluster does not serve is empty."""
    async with aclosing(watch(api, path, params, trim=trim, older=older)) as events:
        first = await anext(events)
    if isinstance(first, Interrupted):
        raise first.error
    assert isinstance(first, Listed)
    return first.items


async def list_kind(api: Api, kind: type[_O], notes: list[str], params: Mapping[str, str] | None = None) -> list[_O]:
    """Like the scheduler, it skips an object that it cannot parse."""
    items = []
    for item in await list_once(
        api,
        KINDS[kind].path(),
        params,
        partial(trimmed, kind=kind) if kind is Pod else bytes,
        KINDS[kind].older_paths(),
    ):
        try:
            items.append(from_json(item, kind))
        except BadInput as error:
            notes.append(f"cannot use {kind.KIND} {from_json(item, Object).metadata.name}: {error}")
    return items


async def take_snapshot(api: Api, notes: list[str]) -> list[Object]:
    """Every kind that Berth reads. Only nodes and pods are needed; a refusal of any other kind is noted."""
    refused = set()

    async def attempt(kind: type[Object]) -> list[Object]:
        try:
            return await list_kind(api, kind, notes)
        except ApiError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                refused.add(KINDS[kind].plural)
            elif kind in OPTIONAL:
                notes.append(f"cannot list {KINDS[kind].plural}, so there are taken to be none: {error.cause}")
            else:
                raise
            return []

    nodes, pods = await list_kind(api, Node, notes), await list_kind(api, Pod, notes)
    # After the pods, so that no pod is seen without the workload that made it.
    others = await asyncio.gather(*(attempt(kind) for kind in KINDS if kind not in (Node, Pod)))
    if refused:
        notes.append(f"you may not list {', '.join(sorted(refused))}; there are taken to be none")
    return [*nodes, *(item for some in others for item in some), *pods]
