"""A binder that decides nothing: it deals the pods out over the nodes. No scheduler can bind faster."""

import asyncio
import sys
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from berth.kube.api import Api, connect
from berth.kube.watch import watch
from berth.translate.objects.core import Object
from berth.translate.objects.decode import from_json

IN_FLIGHT = 32


async def bind(api: Api, pairs: Iterator[tuple[str, str]]) -> None:
    for pod, node in pairs:
        binding = {"metadata": {"name": pod}, "target": {"kind": "Node", "name": node}}
        await api.request("POST", f"/api/v1/namespaces/default/pods/{pod}/binding", binding)


async def main(kubeconfig: Path) -> None:
    async with connect(kubeconfig) as api:
        watches = watch(api, "/api/v1/pods"), watch(api, "/api/v1/nodes")
        lists = await asyncio.gather(*map(anext, watches))
        pods, nodes = ([from_json(item, Object).metadata.name for item in each.items] for each in lists)
        binds = asyncio.gather(*(bind(api, pairs) for pairs in [zip(pods, cycle(nodes))] * IN_FLIGHT))
        async for _ in watches[0]:  # Any scheduler must follow the pods, and that is work for the API server too.
            if binds.done():
                binds.result()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
