"""Programs that conda-forge lacks, fetched once from Debian into the user's cache. Nothing is installed."""

import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from berth.sandbox.locking import locked

KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

# The first release whose containerd knows CDI, and that has promtool. Its programs run on the release before it too.
_SUITE = "trixie"


def is_available():
    return KEYRING.exists() and shutil.which("apt-get") is not None


def fetch_programs(packages, programs):
    """The directory that holds the programs. It is named after the first package."""
    target = platformdirs.user_cache_path("berth") / f"{packages[0]}-{_SUITE}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with locked(target.parent):
        if not target.exists():
            print(f"Fetching {' and '.join(packages)} from Debian into {target}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=target.parent) as name:
                work = Path(name)
                _unpack(work, *packages)
                (work / "bin").mkdir()
                for program in programs:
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
