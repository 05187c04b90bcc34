"""Whether the container runtime applies CDI devices. One that does not starts the pod without them, silently."""

import glob
import re
from pathlib import Path
from typing import Any

import msgspec

from berth.agent.offer import Refusal

_CRI_SECTIONS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")
"""The CRI plugin's name in versions 1, 2 and 3 of containerd's configuration."""


class _Config(msgspec.Struct):
    imports: list[str] = []
    plugins: dict[str, dict[str, Any]] = {}


def check_runtime(runtime: str, config: Path) -> Refusal | None:
    """`runtime` is the Node's containerRuntimeVersion, such as containerd://1.7.24."""
    if runtime.startswith("cri-o://"):  # CRI-O's releases follow those of Kubernetes, and had CDI long before DRA.
        return None
    found = re.match(r"containerd://v?(\d+)\.(\d+)", runtime)
    version = (int(found[1]), int(found[2])) if found else (0, 0)
    if version < (1, 7):
        return _no_cdi(f"the runtime {runtime!r} is not known to have CDI; use containerd 1.7 or later, or CRI-O")
    modern = version >= (2, 0)
    try:
        sections = _cri_sections(config)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        if modern:
            return None
        return _no_cdi(
            f"{runtime} has CDI off by default, and its configuration cannot be read ({error}); "
            "name the file with --containerd-config"
        )
    # In 1.7 an imported section replaces the whole of an earlier one.
    settings = [section["enable_cdi"] for section in (sections if modern else sections[-1:]) if "enable_cdi" in section]
    if settings[-1] is True if settings else modern:
        return None
    return _no_cdi(
        f"{runtime} has CDI off; set enable_cdi = true in the CRI plugin's section of {config}, "
        "and of any import that has that section, then restart containerd"
    )


def _no_cdi(message: str) -> Refusal:
    return Refusal("RuntimeWithoutCDI", message)


def _cri_sections(config: Path) -> list[dict[str, Any]]:
    """The CRI sections of the file and of its imports, in the order in which containerd reads them."""
    sections = []
    files = [config.resolve()]
    for file in files:
        document = msgspec.toml.decode(file.read_bytes(), type=_Config)
        sections += [document.plugins[name] for name in _CRI_SECTIONS if name in document.plugins]
        for pattern in document.imports:
            imported = (Path(match).resolve() for match in sorted(glob.glob(str(file.parent / pattern))))
            files.extend(path for path in imported if path not in files)
    return sections
