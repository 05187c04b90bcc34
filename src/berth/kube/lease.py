"""Leader election by Lease. Each replica measures time on its own clock, so clock skew does not matter."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec

from berth.kube.api import Api, ApiError

log = logging.getLogger(__name__)

NAMESPACE, NAME = "kube-system", "berth"
"""Fixed, wherever Berth is installed, so that a scheduler started by hand cannot lead beside the chart's."""

LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"

DURATION_SECONDS = 12
"""A standby takes over once the Lease has not changed for this long."""

VALID_SECONDS = 8
"""How long a leader acts after sending a successful renewal. The rest of the Lease lets its last writes finish."""

RENEW_SECONDS = 2
_POLL_SECONDS = 0.5


class Spec(msgspec.Struct, rename="camel"):
    holder_identity: str = ""
    lease_duration_seconds: int = DURATION_SECONDS
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class Record(msgspec.Struct):
    metadata: dict[str, Any]
    spec: Spec = msgspec.field(default_factory=Spec)


async def read_lease(api: Api) -> Record | None:
    try:
        return msgspec.json.decode(await api.request("GET", f"{LEASES}/{NAME}"), type=Record)
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


async def current_leader(api: Api) -> str | None:
    """The leader, if any. A Lease can look expired through clock skew, so wait to see whether it is renewed."""
    first = await read_lease(api)
    if first is None or not first.spec.renew_time:
        return None
    age = (datetime.now(UTC) - datetime.fromisoformat(first.spec.renew_time)).total_seconds()
    if first.spec.holder_identity and abs(age) < 2 * RENEW_SECONDS:
        return first.spec.holder_identity
    for _ in range(int(1.5 * RENEW_SECONDS / _POLL_SECONDS)):
        await asyncio.sleep(_POLL_SECONDS)
        if (later := await read_lease(api)) and later.spec.holder_identity and later.spec != first.spec:
            return later.spec.holder_identity
    return None


class Lease:
    def __init__(self, api: Api, identity: str, annotations: Mapping[str, str] | None = None) -> None:
        self._api, self._identity, self._annotations = api, identity, annotations or {}
        self._valid_until = self._read_at = -float("inf")
        self._record: Record | None = None
        self._last_term = 0
        """The highest term seen, whoever held it. A deleted Lease is recreated from it, so that terms never repeat."""
        self.term = 0
        """Higher each time that the Lease is taken, even by the replica that had it last."""

    @property
    def held(self) -> bool:
        """Whether this replica leads. It reads only the clock, so it is false at once after a long pause."""
        return _now() < self._valid_until

    @property
    def seconds_for_writes(self) -> float:
        """A write that has not been answered by then is dropped, a second before a standby could take over."""
        return self._valid_until + DURATION_SECONDS - VALID_SECONDS - 1 - _now() if self.held else 0

    @property
    def reachable(self) -> bool:
        return _now() < self._read_at + DURATION_SECONDS

    async def acquire(self) -> None:
        seen, since, trouble = None, _now(), ""
        while True:
            try:
                async with asyncio.timeout(VALID_SECONDS):
                    record = await self._read()
                    spec = record.spec if record else seen or Spec()  # A deleted Lease keeps its holder.
                    if spec != seen:
                        if spec.holder_identity not in ("", self._identity, seen and seen.holder_identity):
                            log.info("standing by, as %s leads", spec.holder_identity)
                        seen, since = spec, _now()
                    if spec.holder_identity in ("", self._identity) or _now() > since + spec.lease_duration_seconds:
                        await self._write(record, self._identity)
                        return
            except (ApiError, TimeoutError) as error:
                if str(error) != trouble and not (isinstance(error, ApiError) and error.status == HTTPStatus.CONFLICT):
                    log.warning(
                        "cannot take the Lease %s/%s: %s", NAMESPACE, NAME, (trouble := str(error)) or "timed out"
                    )
            await asyncio.sleep(_POLL_SECONDS)

    async def keep(self) -> None:
        """Keep renewing the Lease, and return when it is lost."""
        while self.held:
            await asyncio.sleep(RENEW_SECONDS if self._record else _POLL_SECONDS)
            # After a request with no answer, the stored version is unknown.
            record, self._record = self._record, None
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(min(self._valid_until - _now(), VALID_SECONDS / 2)):
                    record = record or await self._read()
                    if not self.held or (record and record.spec.holder_identity != self._identity):
                        break
                    await self._write(record, self._identity, renewing=True)
        self._valid_until = -float("inf")

    async def release(self) -> None:
        """Give up the Lease, so that a standby need not wait for it to expire."""
        self._valid_until = -float("inf")
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(VALID_SECONDS / 2):
                if (record := await self._read()) and record.spec.holder_identity == self._identity:
                    await self._write(record, "")

    async def _read(self) -> Record | None:
        record = await read_lease(self._api)
        self._read_at = _now()
        if record:
            self._last_term = record.spec.lease_transitions
        return record

    async def _write(self, record: Record | None, holder: str, *, renewing: bool = False) -> None:
        """The record's version makes this fail if anyone has written since it was read."""
        asked, stamp = _now(), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        before = record.spec if record else Spec(lease_transitions=max(self._last_term, self.term))
        changes = bool(holder) and not renewing
        spec = Spec(
            holder,
            DURATION_SECONDS,
            stamp if changes else before.acquire_time,
            stamp,
            before.lease_transitions + changes,
        )
        metadata: dict[str, Any] = record.metadata if record else {"name": NAME}
        body = Record({**metadata, "annotations": {**metadata.get("annotations", {}), **self._annotations}}, spec)
        answer = await (
            self._api.request("PUT", f"{LEASES}/{NAME}", body) if record else self._api.request("POST", LEASES, body)
        )
        self._record, self._read_at = msgspec.json.decode(answer, type=Record), _now()
        # A renewal that comes too late must not revive a term that has ended.
        if holder and (self.held or not renewing):
            self._valid_until, self.term = asked + VALID_SECONDS, spec.lease_transitions


def _now() -> float:
    """On Linux this also counts the time for which the machine was suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
