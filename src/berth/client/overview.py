"""Whether Berth is running, and the summary that it publishes."""

from http import HTTPStatus

import msgspec

from berth.client.schedulers import Presence
from berth.kube.api import Api, ApiError, if_allowed
from berth.kube.lease import current_leader
from berth.model.errors import BadInput
from berth.translate.status.cluster_summary import CONFIG_MAPS, KEY, NAME, NAMESPACE, Summary


class _ConfigMap(msgspec.Struct):
    data: dict[str, str] = {}


async def find_berth(api: Api) -> Presence:
    """The chart grants the right to read the Lease, so a 403 means that Berth is not installed."""
    if await if_allowed(current_leader(api)):
        return Presence(True, await visible_summary(api))
    return Presence(False)


async def visible_summary(api: Api) -> Summary | None:
    return await if_allowed(read_summary(api))


async def read_summary(api: Api) -> Summary | None:
    """None if no scheduler has ever written one."""
    try:
        stored = msgspec.json.decode(await api.request("GET", f"{CONFIG_MAPS}/{NAME}"), type=_ConfigMap)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    try:
        return msgspec.json.decode(stored.data[KEY], type=Summary) if KEY in stored.data else None
    except msgspec.DecodeError as error:
        raise BadInput(f"ConfigMap {NAMESPACE}/{NAME} is not as the scheduler writes it: {error}") from None
