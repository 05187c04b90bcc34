"""Bringing a sandbox up and taking it down."""

import asyncio
import os
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import platformdirs

from berth.informer.watching import VIRTUAL_CLUSTERS
from berth.kube.api import Api, ApiError, connect
from berth.sandbox import control_plane, nvl72
from berth.sandbox.binaries import fetch_binaries, fetch_helm
from berth.sandbox.creating import create
from berth.sandbox.errors import SandboxError
from berth.sandbox.extensions import configure_recorder, configure_webhook, definitions
from berth.sandbox.fleet import Manifest, default_fleet, other_accelerators
from berth.sandbox.locking import locked
from berth.sandbox.pod_logs import served_at
from berth.sandbox.processes import spawn
from berth.sandbox.state import Record, StateDirectory
from berth.translate.history.reports import RUNS
from berth.translate.objects import reports_api

_START_SECONDS = 120
_BUSY = "busy"


class Sandbox:
    """One cluster, known by its state directory. Making one fetches nothing and starts nothing."""

    def __init__(self, directory: Path | None = None) -> None:
        self._state = StateDirectory(directory or platformdirs.user_state_path("berth") / "sandbox")
        self.directory = self._state.path
        self.kubeconfig = self._state.kubeconfig
        self.logs = self._state.logs

    def up(self, *, with_berth: bool = True, with_logs: bool = False) -> bool:
        """Start it and wait until it is ready. False if it was already up; a broken one is replaced.

        Without Berth it is a base for tests, which add the NVL72 rack and the other accelerators if they need them.
        Its pods then have logs only `with_logs`.
        """
        binaries = fetch_binaries()
        if with_berth:
            fetch_helm()
        with _os_errors_explained():
            made_directory = not self.directory.exists()
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self.directory):
                record = self._state.read() or self._state.claim(made_directory)
                if record.ready and all(process.running() for process in record.processes):
                    return False
                self._stop(record)
                self._state.delete_logs()
                try:
                    asyncio.run(_Start(self._state, record).run(binaries, with_berth, with_berth or with_logs))
                except BaseException:
                    self._stop(record)
                    raise
        return True

    def make_busy(self) -> bool:
        """Add generated teams, history and jobs to a sandbox that is up. False if it has them already."""
        with _os_errors_explained(), locked(self.directory):
            if not (record := self._state.read()) or not record.ready:
                raise SandboxError(f"the sandbox in {self.directory} is not up")
            if any(process.name == _BUSY for process in record.processes):
                return False
            others = len(record.processes)
            try:
                asyncio.run(_Start(self._state, record).run_flow())
            except BaseException:
                # The cluster stays, since it may hold the user's own work.
                while len(record.processes) > others:
                    record.processes.pop().kill()
                self._state.write(record)
                raise
        return True

    def down(self) -> bool:
        """End its processes and delete its files. False if there was no sandbox."""
        if not self.directory.is_dir():
            return False
        with _os_errors_explained(), locked(self.directory):
            record = self._state.read()
            if record is None:
                return False
            self._stop(record)
            self._state.delete_logs()
            self._state.release(record)
        return True

    def _stop(self, record: Record) -> None:
        """The logs stay, to explain a start that failed."""
        while record.processes:
            record.processes.pop().kill()
        record.ready = False
        self._state.write(record)
        self._state.delete_cluster()


def says_ready(log: Path) -> bool:
    """Whether one of Berth's own programs has logged that it is ready."""
    return re.search(rb"\bready\b", log.read_bytes()) is not None


class _Start:
    """One attempt to start the programs, each after those that it depends on."""

    def __init__(self, state: StateDirectory, record: Record) -> None:
        self._state = state
        self._record = record

    async def run(self, binaries: Path, with_berth: bool, with_logs: bool) -> None:
        state = self._state
        state.data.mkdir(mode=0o700)
        state.logs.mkdir()
        commands = control_plane.configure(binaries, state.data, state.kubeconfig)
        async with connect(state.kubeconfig) as api:
            for name in ("etcd", "kube-apiserver"):
                self._spawn(name, commands[name])
            await self._wait("kube-apiserver", lambda: _answers(api, "/readyz"))

            for name in ("kube-controller-manager", "kube-scheduler"):
                self._spawn(name, commands[name])
            await self._create(api, definitions())
            await self._wait("kube-apiserver", lambda: _answers(api, VIRTUAL_CLUSTERS))

            ours = {"kubelet": ["berth.sandbox.kubelet", str(state.kubeconfig)]}
            fleet = default_fleet()
            if with_berth:
                fleet += *nvl72.device_classes(), *nvl72.rack(), *other_accelerators()
            if with_logs:
                (log_port,) = control_plane.free_ports(1)
                ours["kubelet"] += str(log_port), str(state.data)
                fleet = list(served_at(log_port, fleet))
            await self._create(api, fleet)
            if with_berth:
                ours["berth"] = ["berth", "scheduler", "--kubeconfig", str(state.kubeconfig)]
                webhook = configure_webhook(state.data, state.kubeconfig, with_reports=True)
                ours["webhook"] = ["berth", *webhook.arguments]
                ours["recorder"] = ["berth", *configure_recorder(state.data, state.kubeconfig)]
                # Create these first, so that the API server has loaded them by the time the webhook has started.
                await self._create(api, [*webhook.configurations, *webhook.history])
            for name, arguments in ours.items():
                self._spawn(name, [sys.executable, "-m", *arguments])
            for name in ours:
                await self._wait(name, partial(asyncio.to_thread, says_ready, state.log(name)))

            # A namespace refuses pods until it has this account.
            account = "/api/v1/namespaces/default/serviceaccounts/default"
            await self._wait("kube-controller-manager", lambda: _answers(api, account))
            if with_berth:
                await self._create(api, webhook.api_service)
                await self._wait("webhook", lambda: _answers(api, reports_api.path(RUNS)))
        self._record.ready = True
        state.write(self._record)

    async def run_flow(self) -> None:
        self._spawn(_BUSY, [sys.executable, "-m", "berth.sandbox.busy", str(self._state.kubeconfig)])
        await self._wait(_BUSY, partial(asyncio.to_thread, says_ready, self._state.log(_BUSY)))

    def _spawn(self, name: str, command: Sequence[str]) -> None:
        self._record.processes.append(spawn(name, command, self._state.log(name), _environment()))
        self._state.write(self._record)

    async def _create(self, api: Api, manifests: Iterable[Manifest]) -> None:
        try:
            await create(api, manifests)
        except ApiError as error:
            log = self._state.log("kube-apiserver")
            raise SandboxError(f"cannot fill the cluster: {error}; see {log}") from None

    async def _wait(self, name: str, ready: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            done = await ready()
            for process in self._record.processes:
                if not process.running():
                    raise self._failure(process.name, "exited")
            if done:
                return
            if time.monotonic() > deadline:
                raise self._failure(name, f"was not ready after {_START_SECONDS} s")
            await asyncio.sleep(0.1)

    def _failure(self, name: str, what: str) -> SandboxError:
        log = self._state.log(name)
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
        return SandboxError(f"{name} {what}: {last_line or 'it logged nothing'}; see {log}")


async def _answers(api: Api, path: str) -> bool:
    try:
        # The API server accepts connections before it serves them, and may die in between.
        await asyncio.wait_for(api.request("GET", path), 2)
    except (ApiError, TimeoutError):
        return False
    return True


def _environment() -> dict[str, str]:
    """The user's environment, without the variables that would configure etcd or a proxy."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("ETCD_") and not name.lower().endswith("_proxy")
    }
    # etcd 3.4 runs on Arm only when told that it may.
    return kept | {"ETCD_UNSUPPORTED_ARCH": "arm64"}


@contextmanager
def _os_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SandboxError(f"cannot set up the sandbox's files or programs: {error}") from None
