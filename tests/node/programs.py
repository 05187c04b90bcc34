"""The node's programs, fetched once into the user's cache. Nothing is installed on the machine."""

from berth.sandbox.binaries import KUBERNETES, fetch_binaries, fetch_helm, fetch_programs
from tests import debian

_FROM_DEBIAN = ["containerd", "containerd-shim-runc-v2", "ctr", "busybox"]


def fetch_all():
    """The directories of all that the tests run. They cannot fetch any of it themselves: they have only loopback."""
    packages = [f"kubernetes-node={KUBERNETES}", "runc", "cni-plugins"]
    from_conda = fetch_programs(f"kubernetes-node-{KUBERNETES}", packages, ["kubelet", "runc"])
    from_debian = debian.fetch_programs(["containerd", "busybox-static"], _FROM_DEBIAN)
    return [fetch_binaries(), fetch_helm().parent, from_conda, from_debian]
