"""A real etcd and API server on tmpfs, whose state can be saved and put back, and programs measured against them."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from berth.kube.api import Api, ApiError, connect
from berth.sandbox import control_plane

PODS = "/api/v1/namespaces/default/pods"

_COLLECTIONS = {
    "Node": "/api/v1/nodes",
    "Pod": PODS,
    "DeviceClass": "/apis/resource.k8s.io/v1/deviceclasses",
    "ResourceSlice": "/apis/resource.k8s.io/v1/resourceslices",
    "ResourceClaimTemplate": "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates",
}
_PATIENCE_SECONDS = 900


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def mebibytes(pid: int, field: str = "VmHWM") -> float:
    """Resident memory: by default its peak, or with VmRSS its present size."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


class Plane:
    def __init__(self, api: Api, directory: Path, commands: dict[str, list[str]]) -> None:
        self.api, self.directory, self.commands = api, directory, commands
        self.kubeconfig = directory / "kubeconfig"
        self._programs: dict[str, subprocess.Popen] = {}

    @property
    def cpu_seconds(self) -> float:
        return sum(cpu_seconds(self._programs[name].pid) for name in ("etcd", "kube-apiserver"))

    async def create(self, manifests: Iterable[dict]) -> None:
        async def work(left: Iterator[dict]) -> None:
            for manifest in left:
                await self.api.request("POST", _COLLECTIONS[manifest["kind"]], manifest)

        await asyncio.gather(*map(work, [iter(manifests)] * 32))

    def save(self) -> Path:
        etcd, copy = self._programs["etcd"], Path(tempfile.mkdtemp(dir=self.directory))
        etcd.send_signal(signal.SIGSTOP)
        os.waitpid(etcd.pid, os.WUNTRACED)
        shutil.copytree(self.directory / "etcd", copy, dirs_exist_ok=True)
        etcd.send_signal(signal.SIGCONT)
        return copy

    async def restart(self, saved: Path | None = None) -> None:
        """This is quicker than deleting pods and making them again, and it gives each program the very same start."""
        self.stop()
        if saved:
            shutil.rmtree(self.directory / "etcd")
            shutil.copytree(saved, self.directory / "etcd")
        for name in ("etcd", "kube-apiserver"):
            self._start(name, self.commands[name])
        await self.until(self._is_ready)

    @contextmanager
    def running(self, command: Sequence[object], name: str = "scheduler") -> Iterator[int]:
        """Yields the program's process ID."""
        self._start(name, command)
        try:
            yield self._programs[name].pid
        finally:
            self.stop(name)

    async def until(self, done: Callable[[], Awaitable[bool]], every: float = 0.1) -> None:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            while not await done():
                for name, program in self._programs.items():
                    if program.poll() is not None:
                        raise RuntimeError(f"{name} exited: {self.log(name).read_text()[-2000:]}")
                await asyncio.sleep(every)

    def log(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def stop(self, *names: str) -> None:
        for program in map(self._programs.pop, names or list(self._programs)):
            program.kill()
            program.wait()

    def _start(self, name: str, command: Sequence[object]) -> None:
        with self.log(name).open("wb") as log:
            self._programs[name] = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)

    async def _is_ready(self) -> bool:
        try:
            await asyncio.wait_for(self.api.request("GET", "/readyz"), 2)
        except (ApiError, TimeoutError):
            return False
        return True


@asynccontextmanager
async def empty_plane(binaries: Path) -> AsyncIterator[Plane]:
    with tempfile.TemporaryDirectory(prefix="berth-bench-", dir="/dev/shm") as name:
        directory = Path(name)
        commands = control_plane.configure(binaries, directory, directory / "kubeconfig")
        async with connect(directory / "kubeconfig") as api:
            plane = Plane(api, directory, commands)
            try:
                await plane.restart()
                # Pods need this account, and no controller is running to make it.
                account = {"metadata": {"name": "default"}}
                await api.request("POST", "/api/v1/namespaces/default/serviceaccounts", account)
                yield plane
            finally:
                plane.stop()
