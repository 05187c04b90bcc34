"""A host's files, written to a directory."""

import shutil
from pathlib import Path


def write(root, name, text=""):
    path = root / name.lstrip("/")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def install_driver(root, driver_root, version, libraries="usr/lib/x86_64-linux-gnu"):
    """Its NVML is a copy of the C maths library, so that it can be loaded. The calls go to the fake."""
    directory = Path(driver_root, libraries)
    write(root, f"{directory}/libcuda.so.{version}")
    nvml = write(root, f"{directory}/libnvidia-ml.so.{version}")
    shutil.copy(next(word for word in Path("/proc/self/maps").read_text().split() if "/libm.so" in word), nvml)
    (link := nvml.with_name("libnvidia-ml.so.1")).unlink(missing_ok=True)
    link.symlink_to(directory / nvml.name)


def make_devices(root, dev_root="", cards=8):
    for name in ("ctl", "-uvm", *range(cards)):
        write(root, f"{dev_root}/dev/nvidia{name}")


def install_gke_driver(root, version):
    install_driver(root, "/home/kubernetes/bin/nvidia", version, "lib64")
    make_devices(root)
