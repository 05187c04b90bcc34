import shutil
import uuid

import pytest

from berth.agent import cgroups
from berth.agent.cgroups import PodCgroups, host_limit
from berth.agent.pressure import MemoryLimit
from berth.model.quantity import MIB
from tests.agent.cgroup_trees import Tree, write_meminfo

A, B, C = (str(uuid.uuid5(uuid.NAMESPACE_DNS, name)) for name in "abc")


@pytest.fixture(params=[(1, "cgroupfs"), (1, "systemd"), (2, "cgroupfs"), (2, "systemd")], ids=str)
def tree(request, tmp_path):
    return Tree(tmp_path, *request.param)


def test_pods_of_every_class_are_measured_without_their_cache(tree):
    tree.write(tree.pod(A, "guaranteed"), 10, cache=400)
    tree.write(tree.pod(B, "burstable"), 20)
    tree.write(tree.pod(B, "burstable") / "container", 19)
    tree.write(tree.pod(C, "besteffort"), 30, cache=8)
    found = PodCgroups.find(tree.root)
    assert found.usage() == {A: 10 * MIB, B: 20 * MIB, C: 30 * MIB}
    assert found.usage_of(C) == 30 * MIB


def test_each_enclosing_cap_is_a_room(tree):
    tree.write(tree.top, 300, cache=200, cap=512)
    tree.write(tree.kubepods, 100, cache=100, cap=400)
    tree.write(tree.pod(A), 99, cap=100)
    assert list(PodCgroups.find(tree.root).limits()) == [
        MemoryLimit(f"the cgroup /{tree.kubepods.name}", 400 * MIB, 300 * MIB),
        MemoryLimit("the cgroup /", 512 * MIB, 212 * MIB),
    ]


def test_a_cgroup_without_a_cap_or_without_files_is_no_room(tree):
    tree.write(tree.kubepods, 100)
    assert list(PodCgroups.find(tree.root).limits()) == []


def test_files_that_vanish_midway_are_left_out(tree):
    for uid in (A, B, C):
        tree.write(tree.pod(uid), 10)
    found = PodCgroups.find(tree.root)
    (tree.pod(A) / "memory.stat").unlink()
    (tree.pod(B) / "memory.stat").write_text("")
    assert found.usage() == {C: 10 * MIB}
    shutil.rmtree(tree.kubepods)
    assert (found.usage(), found.usage_of(C), list(found.limits())) == ({}, 0, [])
    assert PodCgroups.find(tree.root) is None


def test_the_other_drivers_leftover_is_passed_over(tree):
    for leftover in ("kubepods/burstable", "kubepods.slice/kubepods-burstable.slice"):
        (tree.top / leftover).mkdir(parents=True, exist_ok=True)
    tree.write(tree.pod(A), 10)
    assert PodCgroups.find(tree.root).usage() == {A: 10 * MIB}


def test_pods_are_found_below_a_kubelets_own_cgroup_root(tmp_path):
    tree = Tree(tmp_path)
    tree.kubepods.rmdir()
    own = tmp_path / "kubelet.slice"
    burstable = own / "kubelet-kubepods.slice" / "kubelet-kubepods-burstable.slice"
    tree.write(own, 50, cap=200)
    tree.write(burstable / f"kubelet-kubepods-burstable-pod{A.replace('-', '_')}.slice", 10)
    found = PodCgroups.find(tmp_path)
    assert found.usage() == {A: 10 * MIB}
    assert list(found.limits()) == [MemoryLimit("the cgroup /kubelet.slice", 200 * MIB, 150 * MIB)]


def test_the_host_has_what_is_available_not_what_is_free(tmp_path, monkeypatch):
    write_meminfo(tmp_path / "meminfo", 1000, 600)
    monkeypatch.setattr(cgroups, "MEMINFO", tmp_path / "meminfo")
    assert host_limit() == MemoryLimit("the host", 1000 * MIB, 600 * MIB)


@pytest.mark.skipif(not cgroups.MEMINFO.exists(), reason="needs Linux")
def test_this_kernels_meminfo_can_be_read():
    room = host_limit()
    assert 0 < room.available < room.capacity
