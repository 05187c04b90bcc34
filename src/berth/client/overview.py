"""Whether Berth is running, and the part of its summary that the caller may see. An empty namespace means all."""

from functools import partial
from http import HTTPStatus

import msgspec

from berth.client.schedulers import Presence
from berth.informer.stored_summary import SummaryReader
from berth.kube.api import Api, ApiError, if_allowed
from berth.translate.objects import reports_api
from berth.translate.status.cluster_summary import SUMMARIES, Overview, OverviewList, Summary


async def read_overview(api: Api, namespace: str, *, with_leader: bool = True, with_detail: bool = False) -> Overview:
    """From the aggregated API. Where that is not installed or is down, an administrator can read what it would."""
    read_stored = partial(SummaryReader(api).read, namespace, with_leader=with_leader, with_detail=with_detail)
    try:
        query = {"leader": str(with_leader).lower(), "detail": str(with_detail).lower()}
        served = await api.request("GET", reports_api.path(SUMMARIES, namespace), params=query)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return await read_stored()
        if not _is_withheld(error):
            raise
        if stored := await if_allowed(read_stored()):
            return stored
        if error.status == HTTPStatus.FORBIDDEN:
            raise
        raise ApiError(error.status, f"Berth's webhook does not give the status: {error.cause}") from None
    return next(iter(msgspec.json.decode(served, type=OverviewList).items), Overview())


async def visible_summary(api: Api, namespace: str) -> Summary | None:
    """For commands that can do without it."""
    return (await visible_overview(api, namespace)).summary


async def visible_overview(api: Api, namespace: str, *, with_detail: bool = False) -> Overview:
    """Empty if the caller cannot have it."""
    try:
        return await read_overview(api, namespace, with_leader=False, with_detail=with_detail)
    except ApiError as error:
        if not _is_withheld(error):
            raise
        return Overview()


async def find_berth(api: Api, namespace: str) -> Presence:
    """If the caller cannot ask it, it counts as running where it is installed. Or a job would go elsewhere."""
    try:
        overview = await read_overview(api, namespace)
    except ApiError as error:
        if not _is_withheld(error):
            raise
        return Presence(await _is_installed(api))
    return Presence(True, overview.summary) if overview.leader else Presence(False)


async def _is_installed(api: Api) -> bool:
    """Kubernetes lets every user see which APIs there are."""
    try:
        await api.request("GET", reports_api.ROOT)
    except ApiError as error:
        if not error.status:
            raise
        return error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return True


def _is_withheld(error: ApiError) -> bool:
    return error.status == HTTPStatus.FORBIDDEN or error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
