"""Gives the checker every change, and writes each down so that a broken rule can be looked into afterwards."""

import asyncio
import gzip
import json
import time

from tests.faults.client import WORKLOADS, collection


async def follow(client, checker, journal):
    with gzip.open(journal, "wt", compresslevel=1) as file:

        def tell(kind, gone, item):
            change = time.time(), kind, gone, item
            print(json.dumps(change), file=file)
            checker.see(*change)

        async def watch(kind, path):
            async for gone, item in client.changes(path):
                item["metadata"].pop("managedFields", None)
                tell(kind, gone, item)

        async def keep_time():
            while True:
                await asyncio.sleep(0.2)
                # No more than was asked for: while this process is held up, it hears nothing either.
                tell("Time", False, 0.2)

        kinds = "Node", "ResourceSlice", "ResourceClaim", "PersistentVolumeClaim", "VirtualCluster", "Pod", *WORKLOADS
        async with asyncio.TaskGroup() as tasks:
            for kind in kinds:
                tasks.create_task(watch(kind, collection(kind)))
            tasks.create_task(watch("Lease", f"{collection('Lease', 'kube-system')}?fieldSelector=metadata.name=berth"))
            tasks.create_task(keep_time())
