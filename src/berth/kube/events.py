"""Events: what `kubectl describe` shows people about an object."""

import logging
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from berth.kube.api import Api, ApiError

log = logging.getLogger(__name__)


class Subject(NamedTuple):
    kind: str
    name: str
    uid: str
    namespace: str = ""
    api_version: str = "v1"


def timestamp() -> str:
    """Now, as Kubernetes writes it."""
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def tell(api: Api, subject: Subject, reason: str, message: str, *, warning: bool = True) -> None:
    """Write an Event. Nothing depends on Events, so a failure is only logged."""
    kind, name, uid, namespace, api_version = subject
    now = timestamp()
    event = {
        "metadata": {"generateName": f"{name[:200].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "uid": uid},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": "berth"},
        "count": 1,
        "firstTimestamp": now,
        "lastTimestamp": now,
    }
    try:
        await api.request("POST", f"/api/v1/namespaces/{namespace or 'default'}/events", event)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND and "is being terminated" not in str(error):  # Its namespace is going.
            log.warning("%s", error)
