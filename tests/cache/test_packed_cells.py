"""A VirtualCluster's status fits in etcd at the limit of cells, and a restart reads it back."""

import random
import uuid

import msgspec
import pytest

from berth.model.errors import BadInput
from berth.model.gang_digest import gang_digest, nameless
from berth.translate.objects.virtual_cluster import CellStatus, SeatStatus, VirtualCluster, VirtualClusterStatus
from berth.translate.status import packed_cells
from berth.translate.status.packed_cells import packed, unpacked
from berth.translate.tenants.spec import MAX_CELLS
from tests.build import cell, team
from tests.world import World, fleet

ETCD_LIMIT = 1536 * 1024


def busiest_status():
    """At Kubernetes' own limits too: 5,000 nodes, and 150,000 pods that are each a gang."""
    chance = random.Random(0)
    nodes = [f"ip-10-{n // 250}-{n % 250}-{chance.randrange(250)}.us-west-2.compute.internal" for n in range(5000)]
    seats = [SeatStatus(2, False, node, [gpu, gpu + 1]) for node in nodes for gpu in (0, 2, 4, 6)]
    gangs = [f"job/vision/sweep-{n}/{uuid.UUID(int=chance.getrandbits(128))}" for n in range(150_000)]
    chance.shuffle(seats)
    cells = [CellStatus("2 H100 within node", [seats[n]], gangs[n::MAX_CELLS]) for n in range(MAX_CELLS)]
    return VirtualClusterStatus(cells=cells)


def test_the_busiest_status_fits_and_loses_nothing():
    status = busiest_status()
    stored = packed(status)
    assert len(msgspec.json.encode(stored)) < 0.85 * ETCD_LIMIT
    expected = [msgspec.structs.replace(each, gangs=[*map(gang_digest, each.gangs)]) for each in status.cells]
    assert unpacked(VirtualCluster(status=stored)).status.cells == expected


def test_the_digest_is_a_storage_format():
    assert gang_digest("gang/default/a") == "4233d26a49"
    keys = "gang/default/a", "job/default/a/u", "pod/u"
    assert [*map(nameless, keys)] == [*map(nameless, map(nameless, keys))] == ["4233d26a49", "d83dddb087/u", "pod/u"]


def test_a_restart_keeps_each_standing(monkeypatch):
    monkeypatch.setattr(packed_cells, "PLAIN_BYTES", 10)
    world = World(*fleet(2), team("default", cell(1, count=8)))
    gangs = [f"g{n}" for n in range(16)]
    for gang in gangs:
        world.submit(gang)
    before = [*map(world.guaranteed, gangs)], world.cluster.tenants.status("default")
    assert (sum(before[0]), [each.guarantee for each in before[1].cells]) == (8, ["packed"])
    world.restart()
    assert ([*map(world.guaranteed, gangs)], world.cluster.tenants.status("default")) == before


def test_packed_cells_outlast_a_spec_that_is_wrong(monkeypatch):
    monkeypatch.setattr(packed_cells, "PLAIN_BYTES", 10)
    world = World(*fleet(1), team("default", cell(8)))
    world.submit("g", 1, 8)
    before = world.cluster.tenants.status("default")
    after = World(*fleet(1))
    with pytest.raises(BadInput):
        after.store(team("default", cell(-8)) | {"status": msgspec.to_builtins(before)})
    assert after.cluster.tenants.status("default").cells == before.cells


@pytest.mark.parametrize("text", ["", "not base64", "eJwDAAAAAAE=", "é"])
def test_a_damaged_record_counts_as_none(text):
    world = World(
        *fleet(1), team("default", cell(8)) | {"status": {"cells": [{"guarantee": "packed", "gangs": [text]}]}}
    )
    world.submit("g", 1, 8)
    assert world.guaranteed("g")
