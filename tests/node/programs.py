"""The node's programs, fetched once into the user's cache. Nothing is installed on the machine."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from berth.sandbox.binaries import KUBERNETES, fetch_binaries, fetch_helm, fetch_programs
from berth.sandbox.locking import locked

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# The first release whose containerd knows CDI. Its programs run on the release before it too.
_SUITE = "trixie"
_FROM_DEBIAN = ["containerd", "containerd-shim-runc-v2", "ctr", "busybox"]


def fetch_all():
    """The directories of all that the tests run. They cannot fetch any of it themselves: they have only loopback."""
    packages = [f"kubernetes-node={KUBERNETES}", "runc", "cni-plugins"]
    from_conda = fetch_programs(f"kubernetes-node-{KUBERNETES}", packages, ["kubelet", "runc"])
    return [fetch_binaries(), fetch_helm().parent, from_conda, _fetch_from_debian()]


def _fetch_from_debian():
    """What conda-forge lacks."""
    target = platformdirs.user_cache_path("berth") / f"containerd-{_SUITE}"
    with locked(target.parent):
        if not target.exists():
            print(f"Fetching containerd and busybox from Debian into {target}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=target.parent) as name:
                work = Path(name)
                _unpack(work, "containerd", "busybox-static")
                (work / "bin").mkdir()
                for program in _FROM_DEBIAN:
                    shutil.copy(work / "root/usr/bin" / program, work / "bin")
                (work / "bin").rename(target)
    return target


def _unpack(work, *packages):
    """apt checks the signatures, but keeps its lists in `work`, so that the machine's stay as they are."""
    (work / "lists/partial").mkdir(parents=True)
    (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {_mirror()} {_SUITE} main\n")
    options = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": work,
        "APT::Sandbox::User": "root",
        "Acquire::Retries": 3,
    }
    apt = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in options.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=work, check=True)
    for archive in work.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, work / "root"], check=True)


def _mirror():
    release = platform.freedesktop_os_release().get("VERSION_CODENAME")
    query = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)", f"Release: {release}"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        sys.exit(f"apt has no source for Debian {release}; add one under /etc/apt/sources.list.d")
    return mirrors[0]
