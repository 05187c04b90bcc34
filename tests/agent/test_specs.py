"""Finding the driver on a host, and keeping a current CDI spec of its cards."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import yaml

from berth.agent.driver import generation
from berth.agent.driver.generation import SpecKeeper
from berth.agent.driver.host import Host
from berth.agent.driver.maintenance import pause_for
from berth.agent.driver.specs import card_devices, read_specs
from berth.agent.offer import driver_has_limits
from berth.agent.paths import Paths
from berth.model.machine import DiscoveredGpu, Machine
from tests.agent.hosts import install_driver, install_gke_driver, make_devices, write

OPERATOR = "/run/nvidia/driver"
MACHINE = Machine((DiscoveredGpu(0, "GPU-a", "", 1, minor=1),), driver="580.82.07")


def spec(kind="nvidia.com/gpu", name="GPU-a", version="580.82.07", root="", controls=("ctl", "-uvm"), **card):
    """In the shape that `nvidia-ctk cdi generate` prints."""

    def node(suffix):
        return {"path": f"/dev/nvidia{suffix}", "hostPath": f"{root}/dev/nvidia{suffix}"}

    library = f"/usr/lib/x86_64-linux-gnu/libcuda.so.{version}"
    return {
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [{"name": name, "containerEdits": {"deviceNodes": [node(card.pop("number", 1)) | card]}}],
        "containerEdits": {
            "deviceNodes": list(map(node, controls)),
            "mounts": [{"hostPath": root + library, "containerPath": library}],
        },
    }


@pytest.fixture
def root(tmp_path):
    (tmp_path / "host").mkdir()
    return tmp_path / "host"


@pytest.fixture
def keeper(tmp_path, root, monkeypatch):
    monkeypatch.setattr(generation, "_RETRY_SECONDS", 0)
    keeper = SpecKeeper(Paths(tmp_path, tmp_path / "run", tmp_path / "etc", tmp_path, root, None))
    return lambda machine=MACHINE: asyncio.run(keeper.devices(machine))


@pytest.fixture
def toolkit(root):
    """Installs a stand-in for nvidia-ctk, with the shell that it needs under the host's root."""
    if os.geteuid():
        pytest.skip("chroot needs root")
    for name in ("/bin/sh", *re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))):
        shutil.copy(name, write(root, name))

    def install(directory, script):
        # Like the real one it needs a temporary file, and the chart leaves only /run writable.
        start = 'echo "$@" >>/calls; : >"${TMPDIR:-/tmp}/nvcdi-spec.yaml"'
        (root / "run").mkdir(exist_ok=True)
        write(root, f"{directory}/nvidia-ctk", f"#!/bin/sh\n{start}\n{script}\n").chmod(0o755)
        write(root, f"{directory}/nvidia-cdi-hook")

    return install


def test_specs_are_read_from_yaml_and_json_and_bad_files_are_skipped(tmp_path):
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(spec()))
    (tmp_path / "b.json").write_text(json.dumps(spec(), indent="\t"))
    (tmp_path / "c.yaml.old").write_text(yaml.safe_dump(spec()))
    (tmp_path / "cut.yaml").write_text("devices: [")
    (tmp_path / "binary.yaml").write_bytes(b"\xff\x00")
    (tmp_path / "latin.json").write_bytes(b'{"kind": "caf\xe9", "devices": []}')
    (tmp_path / "date.yaml").write_text("made: 2025-31-12")
    assert [path.name for path in read_specs([tmp_path, tmp_path / "absent"])] == ["a.yaml", "b.json"]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"etc/a": spec()}, ""),
        ({"etc/a": spec(version="570.1"), "run/a": spec()}, ""),
        ({"etc/a": spec(), "run/a": spec(version="570.1")}, "it is for driver 570.1 and the node has 580.82.07"),
        ({"etc/a": spec(root=OPERATOR)}, "the node has no /run/nvidia/driver/usr/lib"),
        ({"etc/a": spec(root="/\0")}, "the node has no /"),
        ({"etc/a": spec(number=0)}, "GPU 0 is now /dev/nvidia1"),
        ({"etc/a": spec(major=510)}, "/dev/nvidia1 has another major number"),
        ({"etc/a": spec(controls=["ctl"])}, "it lacks /dev/nvidia-uvm"),
        ({"etc/a": spec(), "etc/b": spec()}, "define the same devices"),
        ({"etc/a": spec(name="0"), "run/a": spec("management.nvidia.com/gpu")}, "no CDI spec names it"),
    ],
)
def test_a_spec_that_no_longer_describes_the_node_is_not_used(tmp_path, root, files, problem):
    install_driver(root, "/", "580.82.07")
    make_devices(root)
    for name, content in files.items():
        write(tmp_path, f"{name}.yaml", yaml.safe_dump(content))
    found = card_devices(read_specs([tmp_path / "etc", tmp_path / "run"]), MACHINE, Host(root))
    assert problem in found.problem
    assert list(found.usable) == ([] if problem else ["GPU-a"])


def test_links_are_followed_within_the_host(root):
    write(root, "/run/socket")
    write(root, "/var/other")
    (root / "var/run").symlink_to("/run")
    (root / "var/up").symlink_to("../../../run")
    (root / "loop").symlink_to("loop")
    host = Host(root)
    assert host.path("/var/run/socket") == host.path("/var/up/socket") == root / "run/socket"
    assert not host.has("/loop/socket")


def test_beside_the_operator_a_spec_is_made_once_and_again_for_a_new_driver(tmp_path, root, keeper, toolkit):
    def install(version):
        install_driver(root, "/opt/driver", version)
        toolkit("/opt/toolkit", f"echo '{json.dumps(spec('gpu.berth.dev/card', version=version, root='/opt/driver'))}'")

    make_devices(root, "/opt/driver")
    write(root, "/run/nvidia/validations/driver-ready", "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/opt/driver\n")
    management = spec("management.nvidia.com/gpu", "all")
    management["containerEdits"]["hooks"] = [{"path": "/opt/toolkit/nvidia-cdi-hook"}]
    write(tmp_path, "run/management.yaml", yaml.safe_dump(management))
    install("580.82.07")
    assert keeper().usable["GPU-a"].id == keeper().usable["GPU-a"].id == "gpu.berth.dev/card=GPU-a"
    assert (root / "calls").read_text() == (
        "cdi generate --vendor=gpu.berth.dev --class=card --device-name-strategy=uuid --driver-root=/opt/driver "
        "--dev-root=/opt/driver --nvidia-cdi-hook-path=/opt/toolkit/nvidia-cdi-hook\n"
    )
    install("595.45.04")
    assert not keeper(replace(MACHINE, driver="595.45.04")).problem


def test_with_the_hosts_own_packages_the_device_files_are_made_first_and_a_failure_is_told(root, keeper, toolkit):
    assert "it finds no NVIDIA driver" in keeper().problem
    install_driver(root, "/", "580.82.07", "usr/lib64")
    assert "install the NVIDIA Container Toolkit" in keeper().problem
    toolkit("/usr/bin", """echo 'time="now" level=error msg="no luck"' >&2; exit 1""")
    assert keeper().problem.endswith('/usr/bin/nvidia-ctk failed: "no luck"')
    assert [line.split()[1] for line in (root / "calls").read_text().splitlines()] == [
        "create-device-nodes",
        "generate",
    ]


def test_a_toolkit_that_hangs_is_given_up_on(root, keeper, toolkit, monkeypatch):
    monkeypatch.setattr(generation, "_RUN_SECONDS", 0.1)
    install_driver(root, OPERATOR, "580.82.07")
    os.mkfifo(root / "never")
    toolkit("/usr/local/nvidia/toolkit", "read line </never")
    assert "did not finish" in keeper().problem


def test_on_gke_a_container_gets_what_gkes_device_plugin_gives(tmp_path, root, keeper):
    install_gke_driver(root, "580.82.07")
    (root / "dev/nvidia-uvm").unlink()
    assert "has not yet made /dev/nvidia-uvm" in keeper().problem
    make_devices(root)
    assert list(keeper().usable) == ["GPU-a"]
    made = yaml.safe_load((tmp_path / "run/gpu.berth.dev.cards.yaml").read_text())
    assert made["devices"][0]["containerEdits"] == {"deviceNodes": [{"path": "/dev/nvidia1"}]}
    assert [each["path"] for each in made["containerEdits"]["deviceNodes"]] == ["/dev/nvidiactl", "/dev/nvidia-uvm"]
    assert [each["containerPath"] for each in made["containerEdits"]["mounts"]] == ["/usr/local/nvidia"]


@pytest.mark.parametrize(("version", "has"), [("615.71.09", True), ("595.45.04", False), ("", False)])
def test_only_new_drivers_have_memory_limits(version, has):
    assert driver_has_limits(Machine(driver=version)) is has


@pytest.mark.parametrize(
    ("value", "pauses"),
    [("true", False), ("false", False), ("paused-for-mig-change", True), ("own_paused-for-driver-upgrade", True)],
)
def test_the_operators_labels_pause_the_agent(value, pauses):
    assert bool(pause_for({"nvidia.com/gpu.deploy.dcgm": value, "other": "paused-for-lunch"})) is pauses
