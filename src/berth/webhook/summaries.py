"""The aggregated API's `summaries`: the cluster's totals, its leader, and the waiting jobs of one namespace."""

from collections.abc import Mapping

import msgspec

from berth.informer.stored_summary import SummaryReader
from berth.kube.api import Api
from berth.translate.status.cluster_summary import SUMMARIES, OverviewList
from berth.webhook.aggregated_api import Resource


def summaries(api: Api) -> Resource:
    reader = SummaryReader(api)

    async def read(namespace: str, query: Mapping[str, str]) -> bytes:
        with_leader, with_detail = query.get("leader") != "false", query.get("detail") == "true"
        overview = await reader.read(namespace, with_leader=with_leader, with_detail=with_detail)
        return msgspec.json.encode(OverviewList([overview]))

    return Resource(SUMMARIES, "Summary", read)
