"""The agent's report, on its ResourceSlice, of the pods whose GPUs are idle."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from berth.model.errors import BadInput

IDLE_PODS = "berth.dev/idle-pods"

REPORT_SECONDS = 60
"""A pod is listed once it has been idle this long, and a report that lists any pod is renewed this often."""

_Time = Annotated[datetime, msgspec.Meta(tz=True)]


class IdlePods(msgspec.Struct, frozen=True):
    """Times are seconds since 1970, by the node's clock. A pod that is not listed is active, or not known."""

    observed: float
    """When all of this was last true. It says nothing of the time since, for the agent may have stopped."""
    since: dict[str, float]
    """By the pod's UID: from when all its cards on this node have been seen idle without a break."""


class _Written(msgspec.Struct):
    observed: _Time
    since: dict[str, _Time]


def read_idle_pods(annotations: Mapping[str, str]) -> IdlePods | None:
    if IDLE_PODS not in annotations:
        return None
    try:
        written = msgspec.json.decode(annotations[IDLE_PODS], type=_Written)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"{IDLE_PODS}: {error}") from None
    return IdlePods(written.observed.timestamp(), {uid: time.timestamp() for uid, time in written.since.items()})


def idle_pods_annotation(idle: IdlePods | None) -> dict[str, str]:
    """Empty if no pod is idle."""
    if idle is None or not idle.since:
        return {}
    written = _Written(_time(idle.observed), {uid: _time(since) for uid, since in sorted(idle.since.items())})
    return {IDLE_PODS: msgspec.json.encode(written).decode()}


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(int(seconds), UTC)
