"""A replica's life: stand by, lead for a term, and stand by again."""

import asyncio
import gc
import logging
import signal
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import uvloop

from berth.kube.api import Term, connect
from berth.kube.lease import Lease
from berth.scheduler import metrics
from berth.scheduler.loop import Scheduler
from berth.serving.telemetry import Address, probes
from berth.translate.objects import names
from berth.translate.objects.settings import Settings

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_STUCK_SECONDS = 300


@dataclass
class Replica:
    kubeconfig: Path | None
    context: str | None
    settings: Settings
    notice: float
    volume_timeout: float
    namespace: str
    """Where the summary is kept."""

    def __post_init__(self) -> None:
        self._stopping = threading.Event()
        self._scheduler: Scheduler | None = None
        self._last_seen: float | None = None
        """When the leader's event loop last ran. None on a standby."""

    async def serve(self, http: Address | None) -> None:
        stop = asyncio.Event()

        def on_signal() -> None:
            stop.set()
            self._stopping.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        async with connect(self.kubeconfig, self.context) as api:
            identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
            lease = Lease(api, identity, {names.SUMMARY_NAMESPACE: self.namespace})
            async with probes(http, lambda: self._is_ready(lease), self._is_healthy):
                while not stop.is_set():
                    waits = [asyncio.create_task(each) for each in (lease.acquire(), stop.wait())]
                    done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                    for task in pending:
                        task.cancel()
                    await asyncio.gather(*done)  # Raise any error, or this loop would spin on it.
                    if lease.held and not stop.is_set():
                        await self._lead(lease)
                await lease.release()

    async def _lead(self, lease: Lease) -> None:
        """The term has a thread of its own, so that no long decision can make the Lease run out."""
        log.info("leading, in term %d", lease.term)
        keeping = asyncio.create_task(lease.keep())
        metrics.LEADER.set(1)
        self._last_seen = time.monotonic()
        try:
            # Each bind is a request over TLS, which costs less CPU in uvloop than in asyncio's own loop.
            await asyncio.to_thread(uvloop.run, self._term(lease))
        finally:
            keeping.cancel()
            self._scheduler = self._last_seen = None
            metrics.forget_term()
            gc.collect()  # Free this term's cache before the next term builds its own.

    async def _term(self, lease: Lease) -> None:
        """Nothing is carried over from an earlier term: what another leader did is known only from the cluster."""
        stop = asyncio.Event()
        async with connect(self.kubeconfig, self.context, Term(lease.term, lambda: lease.seconds_for_writes)) as api:
            self._scheduler = Scheduler(
                api, self.settings, self.notice, self.volume_timeout, lease.term, self.namespace
            )
            running = asyncio.create_task(self._scheduler.run(stop))
            while not running.done():
                if not lease.held:
                    log.warning("lost the Lease, and with it every decision that was not carried out")
                    await _cancel_other_tasks()
                    return
                if self._stopping.is_set():
                    stop.set()
                self._last_seen = time.monotonic()
                await asyncio.wait([running], timeout=_POLL_SECONDS)
            running.result()

    def _is_ready(self, lease: Lease) -> bool:
        """A standby is ready if it could take over, or no rolling upgrade would ever end."""
        if self._last_seen is None:
            return lease.reachable
        return bool(self._scheduler and self._scheduler.current)

    def _is_healthy(self) -> bool:
        return self._last_seen is None or time.monotonic() < self._last_seen + _STUCK_SECONDS


async def _cancel_other_tasks() -> None:
    """Including binds, which outlive the scheduler's own tasks and must stop before their connections close."""
    # Again and again, since a request that fails just as it is cancelled can lose the cancellation and be retried.
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(asyncio.gather(*tasks, return_exceptions=True)), _POLL_SECONDS)
