"""Where the agent finds the kubelet, the runtime, the driver and the toolkit."""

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
    host: Path
    """Where the host's root directory is mounted."""
    job_mapping: Path | None
    """Where NVIDIA's DCGM exporter reads who has each card."""

    @property
    def socket(self) -> Path:
        return self.kubelet / "plugins_registry" / f"{names.DRIVER}.sock"

    @property
    def faults(self) -> Path:
        """The file of GPU faults. It is beside the CDI files, to last until a reboot. The runtime skips its suffix."""
        return self.cdi / f"{names.DRIVER}.faults"

    @property
    def card_spec(self) -> Path:
        return self.cdi / f"{names.DRIVER}.cards.yaml"

    @property
    def device_plugins(self) -> Path:
        return self.kubelet / "device-plugins"


def replace_file(path: Path, content: bytes) -> None:
    """Its readers never see half of it. The runtime and the exporter both skip the draft, by its suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_bytes(content)
    draft.replace(path)
