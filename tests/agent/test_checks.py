"""What the agent looks at before it offers devices."""

import asyncio
import json

import grpc
import pytest

from berth.agent.driver.host import Host
from berth.agent.kubelet import cri_pb2, cri_pb2_grpc
from berth.agent.offer import describe, offer_of
from berth.agent.runtime import Runtime
from berth.agent.stock_plugin import check_stock_plugin
from berth.model.machine import DiscoveredGpu, Machine

CRI_V2 = '[plugins."io.containerd.grpc.v1.cri"]\n'
CRI_V3 = "[plugins.'io.containerd.cri.v1.runtime']\n"
ON, OFF = "enable_cdi = true\n", "enable_cdi = false\n"
IMPORTS = 'imports = ["conf.d/*.toml", "config.toml"]\n'


@pytest.mark.parametrize(
    ("runtime", "config", "imported", "fix"),
    [
        ("containerd://1.6.20~ds1", CRI_V2 + ON, "", "1.7 or later"),
        ("containerd://1.7.24", CRI_V2 + ON, "", None),
        ("containerd://1.7.11-k3s2", "[plugins.cri]\n" + ON, "", None),
        ("containerd://1.7.24", CRI_V2 + "# " + ON, "", "set enable_cdi = true"),
        ("containerd://1.7.24", None, "", "--containerd-config"),
        ("containerd://1.7.24", "not toml", "", "--containerd-config"),
        ("containerd://1.7.24", IMPORTS + CRI_V2, CRI_V2 + ON, None),
        ("containerd://1.7.24", IMPORTS + CRI_V2 + ON, CRI_V2, "set enable_cdi = true"),
        ("containerd://1.7.24", "[plugins]\ncri = true\n", "", "--containerd-config"),
        ("containerd://1.7.24", "imports = [1]\n", "", "--containerd-config"),
        ("containerd://1.7.24", CRI_V2 + 'enable_cdi = "false"\n', "", "set enable_cdi = true"),
        ("containerd://2.0.4", None, "", None),
        ("containerd://2.1.0", IMPORTS + CRI_V3 + ON, CRI_V3, None),
        ("containerd://2.1.0", IMPORTS + CRI_V3 + OFF, CRI_V3, "set enable_cdi = true"),
        ("containerd://2.1.0", CRI_V2 + OFF, "", "set enable_cdi = true"),
        ("cri-o://1.34.1", None, "", None),
        ("docker://27.1.1", None, "", "or CRI-O"),
    ],
)
def test_the_runtime_must_have_cdi(tmp_path, runtime, config, imported, fix):
    (tmp_path / "conf.d").mkdir()
    (tmp_path / "conf.d/99-nvidia.toml").write_text(imported)
    if config is not None:
        (tmp_path / "config.toml").write_text(config)
    refusal = asyncio.run(Runtime(Host(tmp_path), tmp_path / "config.toml").check(runtime))
    assert fix in refusal.message if fix else refusal is None


class Containerd(cri_pb2_grpc.RuntimeServiceServicer):
    has_cdi = False

    async def Status(self, request, context):
        return cri_pb2.StatusResponse(
            info={"config": json.dumps({"enableCDI": self.has_cdi})} if request.verbose else {}
        )


@pytest.mark.parametrize("version", ["containerd://1.7.24", "containerd://2.1.0"])
def test_cdi_counts_as_on_only_once_containerd_has_restarted(tmp_path_factory, version):
    root = tmp_path_factory.mktemp("host")
    config = root / "config.toml"
    config.write_text('grpc.address = "/c.sock"\n' + CRI_V2 + ON)

    async def check():
        runtime, containerd, server = Runtime(Host(root), config), Containerd(), grpc.aio.server()
        cri_pb2_grpc.add_RuntimeServiceServicer_to_server(containerd, server)
        server.add_insecure_port(f"unix:{root}/c.sock")
        await server.start()
        assert "is running with CDI off" in (await runtime.check(version)).message
        containerd.has_cdi = True
        assert await runtime.check(version) is None
        await server.stop(None)
        config.write_text("half written")
        assert await runtime.check(version) is None

    asyncio.run(check())


def checkpoint(resource):
    return json.dumps({"Data": {"PodDeviceEntries": None, "RegisteredDevices": {resource: ["a"]}}, "Checksum": 1})


@pytest.mark.parametrize(
    ("capacity", "file", "text", "sign"),
    [
        ({"nvidia.com/gpu": "0"}, "kubelet.sock", "", "in the Node's capacity"),
        ({}, "nvidia-gpu.sock", "", "its socket nvidia-gpu.sock"),
        ({}, "kubelet_internal_checkpoint", checkpoint("nvidia.com/gpu"), "in the kubelet's checkpoint"),
    ],
)
def test_each_sign_of_the_stock_plugin_is_named_with_the_fix(tmp_path, capacity, file, text, sign):
    (tmp_path / file).write_text(text)
    message = check_stock_plugin(capacity, tmp_path).message
    assert sign in message
    assert f"delete {tmp_path}/kubelet_internal_checkpoint, restart the kubelet" in message


def test_other_device_plugins_are_no_obstacle(tmp_path):
    (tmp_path / "rdma.sock").touch()
    (tmp_path / "kubelet_internal_checkpoint").write_text(checkpoint("nvidia.com/hostdev"))
    assert check_stock_plugin({"nvidia.com/hostdev": "8"}, tmp_path) is None


def test_a_card_that_the_toolkit_lacks_is_out_and_a_spec_that_lacks_all_is_refused():
    machine = Machine(
        (
            DiscoveredGpu(0, "GPU-a", "", 1),
            DiscoveredGpu(1, "GPU-b", "", 1),
            DiscoveredGpu(2, "GPU-c", "", 1, fault="is lost"),
        )
    )
    assert describe(offer_of(machine, {"GPU-a": "id"}, "why")) == (
        "1 of 3 GPUs are offered; GPU 1 (GPU-b) has no CDI device: why; GPU 2 (GPU-c) is lost; shares are watched"
    )
    assert offer_of(machine, {}, "why").reason == "NoToolkitSpec"
    assert offer_of(Machine(), {}, "").reason == "NoGPUs"
