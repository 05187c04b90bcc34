"""Plays a CSI provisioner whose volumes are each on one node."""

from tests.faults.client import collection
from tests.volumes import SELECTED_NODE, volume


async def provision(client):
    volumes, made = collection("PersistentVolume"), {}
    async for gone, claim in client.changes(collection("PersistentVolumeClaim")):
        meta = claim["metadata"]
        uid, host = meta["uid"], meta.get("annotations", {}).get(SELECTED_NODE)
        if gone and uid in made:
            await client.send("DELETE", f"{volumes}/{made.pop(uid)}")
        elif host and not gone and uid not in made:
            made[uid], reference = f"{host}.{uid}", {key: meta[key] for key in ("namespace", "name", "uid")}
            await client.send(
                "POST", volumes, volume(made[uid], at={"kubernetes.io/hostname": host}, claimRef=reference)
            )
