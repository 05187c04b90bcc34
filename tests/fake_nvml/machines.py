"""Machines for the fake NVML.

    nvml = FakeNvml(tmp_path / "nvml.json", hgx_h100())
    subprocess.Popen([...], env=os.environ | nvml.env)   # for another process
    nvml.install(monkeypatch)                            # for this one
    nvml.lose(3); nvml.xid(5, 79); nvml.change(0, mig=[1, 1])   # seen at the next call, by either

A GPU is a dictionary. What it leaves out, or has as None, is "not supported":

    uuid, name, memory   as NVML gives them
    reserved   the part of the memory that the driver keeps; 0 by default
    minor      the N of /dev/nvidiaN; its index by default
    recovery   the driver's recovery action: 0 for none, 1 for a reset, 2 for a reboot
    processes  each has a `pid`, which must exist, its `memory`, its `sm` percentage, and a `type` of C, G or C+G
    unlisted   the bytes held by processes of other PID namespaces
    numa       the nodes that it is close to
    pcie       its path from the root: NUMA node, host bridge, outer switch, inner switch, board
    nvlinks    each port's far end: a GPU's index, "switch", "cpu", or None while it is down
    partition  GPUs reach each other through switches only if this is the same
    fabric     cluster (a UUID), clique, and optionally state and status
    mig        [current, pending]
    errors     NVML's return code by function, as in {"MemoryInfo": 999}

The machine's own keywords are `driver`, `errors`, `missing` (what an old driver lacks), `hanging` (functions that do
not return while they are listed) and `installed`. Functions are named as in fake_library.Driver.
"""

import json
import os
import threading
from pathlib import Path
from uuid import NAMESPACE_OID, uuid5

GIB = 2**30


class FakeNvml:
    def __init__(self, path, gpus, **machine):
        self.path = Path(path)
        self.gpus = gpus
        self.machine = {}
        self.change_machine(**machine)

    @property
    def uuids(self):
        return [gpu["uuid"] for gpu in self.gpus]

    @property
    def env(self):
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"FAKE_NVML": str(self.path), "PYTHONPATH": os.pathsep.join(paths)}

    @property
    def in_use(self):
        """Whether the last process to open the driver still has it open, which would stop it from unloading."""
        return Path(f"{self.path}.users").read_text() != "0"

    def install(self, monkeypatch):
        """For this process, and those that inherit its environment."""
        import pynvml

        from tests.fake_nvml.fake_library import load

        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(pynvml, "CDLL", load)
        monkeypatch.setattr(pynvml, "nvmlLib", None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return self

    def lose(self, index):
        self.change(index, lost=True)

    def xid(self, index, number):
        """Only a process that is already listening hears it."""
        self.change(index, xids=[*self.gpus[index].get("xids", ()), number])

    def change(self, index, **fields):
        self.gpus[index].update(fields)
        self.change_machine()

    def change_machine(self, **fields):
        self.machine.update(fields)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps({"gpus": self.gpus, **self.machine}))
        draft.replace(self.path)


def wait_until_unwatched():
    """A stopped follower's thread ends only at its next pulse, and until then it shares this process's driver."""
    for thread in threading.enumerate():
        if thread.name == "nvml":
            thread.join(20)
            assert not thread.is_alive()


def gpu(index, name, memory, host="node", **fields):
    """Machines with different `host` have different UUIDs."""
    return {"uuid": f"GPU-{uuid5(NAMESPACE_OID, f'{host}/{index}')}", "name": name, "memory": memory, **fields}


def hgx_h100(count=8, **fields):
    """NV18 between all, through NVSwitch. Four to a NUMA node."""
    common = {"nvlinks": ["switch"] * 18, "mig": [0, 0], **fields}
    return [
        gpu(index, "NVIDIA H100 80GB HBM3", 80 * GIB, numa=[index // 4], pcie=[index // 4, index], **common)
        for index in range(count)
    ]


def dgx1(**fields):
    """Eight V100s in a cube mesh, with no switch."""
    far_ends = ["123344", "032255", "061133", "170022", "560077", "471166", "245577", "354466"]
    return [
        gpu(
            index,
            "Tesla V100-SXM2-32GB",
            32 * GIB,
            numa=[index // 4],
            pcie=[index // 4, 0, index // 2, 0, index],
            nvlinks=[int(end) for end in ends],
            **fields,
        )
        for index, ends in enumerate(far_ends)
    ]


def consumer_pair(**fields):
    """No NVLink, MIG or fabric, and PHB between them."""
    return [
        gpu(index, "NVIDIA GeForce RTX 4090", 24 * GIB, numa=[0], pcie=[0, 0, index], **fields) for index in range(2)
    ]
