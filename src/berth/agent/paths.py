"""Where the agent finds the kubelet, the runtime and the toolkit."""

from dataclasses import dataclass
from pathlib import Path

from berth.translate.objects import names


@dataclass(frozen=True, slots=True)
class Paths:
    kubelet: Path
    cdi: Path
    """Where the agent writes its own CDI files."""
    toolkit: Path
    """Where the toolkit's spec is, unless that is in `cdi` too."""
    containerd_config: Path

    @property
    def socket(self) -> Path:
        return self.kubelet / "plugins_registry" / f"{names.DRIVER}.sock"

    @property
    def faults(self) -> Path:
        """The file of GPU faults. It is beside the CDI files, to last until a reboot. The runtime skips its suffix."""
        return self.cdi / f"{names.DRIVER}.faults"

    @property
    def device_plugins(self) -> Path:
        return self.kubelet / "device-plugins"
