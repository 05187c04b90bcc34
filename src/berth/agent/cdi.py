"""The CDI file of each prepared claim, which sets its containers' variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml

from berth.agent.offer import Refusal
from berth.agent.paths import replace_file
from berth.translate.objects import names

CLAIM_KIND = f"{names.DRIVER}/claim"
CLAIM_PREFIX = f"{names.DRIVER}-"

Variables = Mapping[str, str]


class ClaimName(NamedTuple):
    namespace: str
    name: str
    uid: str


class _Edits(msgspec.Struct):
    env: list[str]


class _Device(msgspec.Struct, rename="camel"):
    container_edits: _Edits


class _Spec(msgspec.Struct):
    devices: list[_Device]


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

    def write(self, claim: ClaimName, devices: Mapping[str, Variables]) -> None:
        """`devices` gives the variables of each device, by its name."""
        spec = {
            "cdiVersion": "0.5.0",
            "kind": CLAIM_KIND,
            "devices": [
                {"name": name, "containerEdits": {"env": [f"{key}={value}" for key, value in variables.items()]}}
                for name, variables in devices.items()
            ],
        }
        # Early releases of containerd 1.7 read no CDI version that has annotations, hence the comment.
        text = f"# {claim.namespace}/{claim.name}\n{yaml.safe_dump(spec, sort_keys=False)}"
        replace_file(self._path(claim.uid), text.encode())

    def remove(self, uid: str) -> None:
        self._path(uid).unlink(missing_ok=True)

    def read(self) -> dict[ClaimName, list[Variables]]:
        """The variables of each claim's devices. A damaged file is left out."""
        return dict(self._read())

    def _read(self) -> Iterator[tuple[ClaimName, list[Variables]]]:
        for path in sorted(self._directory.glob(f"{CLAIM_PREFIX}*.yaml")):
            with suppress(OSError, ValueError, msgspec.DecodeError):
                text = path.read_text()
                namespace, name = text.partition("\n")[0].removeprefix("# ").split("/")
                yield ClaimName(namespace, name, path.stem.removeprefix(CLAIM_PREFIX)), _variables(text)

    def _path(self, uid: str) -> Path:
        return self._directory / f"{CLAIM_PREFIX}{uid}.yaml"


@lru_cache(maxsize=512)  # Cached, because every file is read once a second.
def _variables(text: str) -> list[Variables]:
    devices = msgspec.yaml.decode(text, type=_Spec).devices
    return [dict(each.split("=", 1) for each in device.container_edits.env) for device in devices]
