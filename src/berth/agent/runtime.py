"""Whether the container runtime applies CDI devices. One that does not starts the pod without them, silently."""

import glob
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import msgspec

from berth.agent.driver.host import Host
from berth.agent.kubelet.cri_pb2 import StatusRequest
from berth.agent.kubelet.cri_pb2_grpc import RuntimeServiceStub
from berth.agent.offer import Refusal

_CRI_SECTIONS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")
"""The CRI plugin's name in versions 1, 2 and 3 of containerd's configuration."""

_DEFAULT_SOCKET = "/run/containerd/containerd.sock"
_ANSWER_SECONDS = 2
_UNREADABLE = OSError, ValueError, msgspec.DecodeError


class _Listener(msgspec.Struct):
    address: str = ""


class _Config(msgspec.Struct):
    imports: list[str] = []
    grpc: _Listener = msgspec.field(default_factory=_Listener)
    plugins: dict[str, dict[str, Any]] = {}


class _RunningConfig(msgspec.Struct):
    enable_cdi: bool = msgspec.field(name="enableCDI")


class Runtime:
    """containerd reads its files only as it starts, so it is asked. The files decide only until it has answered."""

    def __init__(self, host: Host, config: Path) -> None:
        self._host, self._config = host, config
        self._has_cdi: bool | None = None
        """Its last answer, which stands while it restarts: to withdraw the GPUs would cost gangs their cells."""

    async def check(self, runtime: str) -> Refusal | None:
        """`runtime` is the Node's containerRuntimeVersion, such as containerd://1.7.24."""
        if runtime.startswith("cri-o://"):  # CRI-O's releases follow those of Kubernetes, and had CDI long before DRA.
            return None
        found = re.match(r"containerd://v?(\d+)\.(\d+)", runtime)
        version = (int(found[1]), int(found[2])) if found else (0, 0)
        if version < (1, 7):
            return _no_cdi(f"the runtime {runtime!r} is not known to have CDI; use containerd 1.7 or later, or CRI-O")
        with suppress(grpc.RpcError, msgspec.DecodeError):
            self._has_cdi = await self._ask()
        if self._has_cdi:
            return None
        refusal = _check_files(runtime, self._config, modern=version >= (2, 0))
        if refusal or self._has_cdi is None:
            return refusal
        return _no_cdi(f"{runtime} is running with CDI off, though {self._config} has it on; restart containerd")

    async def _ask(self) -> bool:
        addresses = [_DEFAULT_SOCKET]
        with suppress(*_UNREADABLE):
            addresses += (each.grpc.address for each in _documents(self._config) if each.grpc.address)
        async with grpc.aio.insecure_channel(f"unix:{self._host.path(addresses[-1])}") as channel:
            status = await RuntimeServiceStub(channel).Status(StatusRequest(verbose=True), timeout=_ANSWER_SECONDS)
        return msgspec.json.decode(status.info["config"], type=_RunningConfig).enable_cdi


def _check_files(runtime: str, config: Path, *, modern: bool) -> Refusal | None:
    try:
        sections = [each.plugins[name] for each in _documents(config) for name in _CRI_SECTIONS if name in each.plugins]
    except _UNREADABLE as error:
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


def _documents(config: Path) -> list[_Config]:
    """The file and its imports, in the order in which containerd reads them."""
    documents = []
    files = [config.resolve()]
    for file in files:
        documents.append(msgspec.toml.decode(file.read_bytes(), type=_Config))
        for pattern in documents[-1].imports:
            imported = (Path(match).resolve() for match in sorted(glob.glob(str(file.parent / pattern))))
            files.extend(path for path in imported if path not in files)
    return documents
