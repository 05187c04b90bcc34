"""The control plane's programs and Helm, fetched once from conda-forge into the user's cache."""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import platformdirs

from berth.sandbox.errors import SandboxUnavailable
from berth.sandbox.locking import locked

KUBERNETES = "1.34"
HELM = "4"

_CHANNEL = "conda-forge"
_PACKAGES = [f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", "etcd"]
_PROGRAMS = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"]
_DOWNLOAD_SECONDS = 30 * 60


def fetch_binaries() -> Path:
    """The directory that holds the programs. The first call downloads them, with progress on stderr."""
    if sys.platform not in ("linux", "darwin"):
        raise SandboxUnavailable(f"Kubernetes has no control plane for {sys.platform}; use Linux or WSL")
    return fetch_programs(f"kubernetes-{KUBERNETES}", _PACKAGES, _PROGRAMS)


def fetch_helm() -> Path:
    """The program itself."""
    return fetch_programs(f"helm-{HELM}", [f"kubernetes-helm={HELM}"], ["helm"], f"Helm {HELM}") / "helm"


def fetch_programs(
    name: str, packages: list[str], programs: list[str], title: str = f"Kubernetes {KUBERNETES}"
) -> Path:
    """Install packages into the cache under `name`, unless their programs are there already."""
    prefix = platformdirs.user_cache_path("berth") / name
    # Written last, so an interrupted download is never taken for a finished one.
    complete = prefix / ".complete"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with locked(prefix.parent):
            if not (complete.exists() and all((prefix / "bin" / each).exists() for each in programs)):
                print(f"Fetching {title} from {_CHANNEL} into {prefix}", file=sys.stderr)
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(asyncio.wait_for(_install(prefix, packages), _DOWNLOAD_SECONDS))
                complete.touch()
    except Exception as error:  # Rattler's errors have no common base.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise SandboxUnavailable(f"cannot fetch {title} from {_CHANNEL}: {cause}") from None
    return prefix / "bin"


async def _install(prefix: Path, packages: list[str]) -> None:
    import rattler  # The image leaves it out.

    prefix.mkdir()
    # Inside the prefix, so that the next attempt clears whatever an interrupted one leaves.
    with tempfile.TemporaryDirectory(dir=prefix, ignore_cleanup_errors=True) as downloads:
        gateway = rattler.Gateway(cache_dir=Path(downloads, "index"), show_progress=True)
        records = await rattler.solve([_CHANNEL], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(
            records, prefix, Path(downloads, "packages"), execute_link_scripts=False, show_progress=True
        )
