"""CDI files: the toolkit's, which bring a card and its driver, and the agent's, which only set variables."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml

from berth.agent.offer import Refusal
from berth.translate.objects import names

TOOLKIT_KIND = "nvidia.com/gpu"
CLAIM_KIND = f"{names.DRIVER}/claim"

_PREFIX = f"{names.DRIVER}-"


class ClaimName(NamedTuple):
    namespace: str
    name: str
    uid: str


class _Device(msgspec.Struct):
    name: str | int


class _Spec(msgspec.Struct):
    kind: str
    devices: list[_Device]


def toolkit_devices(directories: Iterable[Path]) -> set[str]:
    """The device names in the toolkit's CDI specs. An unusable file is skipped, as the container runtime skips it."""
    found: set[str] = set()
    for path in (path for directory in directories for path in directory.glob("*")):
        if path.suffix in (".yaml", ".json") and not path.name.startswith(_PREFIX):
            with suppress(OSError):
                found |= _toolkit_names(path.read_bytes())
    return found


@lru_cache(maxsize=16)  # Cached, because the same long files are read every few seconds.
def _toolkit_names(text: bytes) -> frozenset[str]:
    decode = msgspec.json.decode if text.lstrip().startswith(b"{") else msgspec.yaml.decode
    try:
        spec = decode(text, type=_Spec)
    except (msgspec.DecodeError, ValueError):
        return frozenset()
    return frozenset(str(device.name) for device in spec.devices if spec.kind == TOOLKIT_KIND)


def check_writable(directory: Path) -> Refusal | None:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        # Check access rather than write a test file: the runtime rereads all its specs whenever a file here changes.
        if os.access(directory, os.W_OK):
            return None
    return Refusal("CannotHandOver", f"{directory} cannot be written; check --cdi-dir, and run the agent as root")


class ClaimFiles:
    """One CDI file for each prepared claim. The DRA plugin keeps no other state."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write(self, claim: ClaimName, devices: Mapping[str, Mapping[str, str]]) -> None:
        """`devices` gives the variables of each device, by its name."""
        spec = {
            "cdiVersion": "0.5.0",
            "kind": CLAIM_KIND,
            "devices": [
                {"name": name, "containerEdits": {"env": [f"{key}={value}" for key, value in variables.items()]}}
                for name, variables in devices.items()
            ],
        }
        path = self._path(claim.uid)
        draft = path.with_suffix(".tmp")
        self._directory.mkdir(parents=True, exist_ok=True)
        # Early releases of containerd 1.7 read no CDI version that has annotations, hence the comment.
        draft.write_text(f"# {claim.namespace}/{claim.name}\n{yaml.safe_dump(spec, sort_keys=False)}")
        draft.replace(path)

    def remove(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)

    def claims(self) -> Iterator[ClaimName]:
        for path in sorted(self._directory.glob(f"{_PREFIX}*.yaml")):
            with suppress(FileNotFoundError, ValueError):
                namespace, name = path.read_text().partition("\n")[0].removeprefix("# ").split("/")
                yield ClaimName(namespace, name, path.stem.removeprefix(_PREFIX))

    def _path(self, uid: str) -> Path:
        return self._directory / f"{_PREFIX}{uid}.yaml"
