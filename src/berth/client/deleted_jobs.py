"""What a Job's Events tell once it has gone. They last an hour, and a Job that never ran leaves nothing else."""

import msgspec

from berth.client.jobs import Listing
from berth.kube.api import Api, if_allowed
from berth.translate.objects.core import Object, Part, seconds
from berth.translate.status.workload_report import JOB, Report, State

_ENDS = {
    "Completed": State.SUCCEEDED,
    "BackoffLimitExceeded": State.FAILED,
    "DeadlineExceeded": State.FAILED,
    "FailedIndexes": State.FAILED,
    "MaxFailedIndexesExceeded": State.FAILED,
    "PodFailurePolicy": State.FAILED,
}
"""The reasons that the Job controller gives."""


class _Subject(Part):
    uid: str = ""


class _Event(Object):
    involved_object: _Subject = msgspec.field(default_factory=_Subject)
    reason: str = ""
    message: str = ""

    @property
    def created(self) -> float:
        return seconds(self.metadata.creation_timestamp)


async def deleted_job(api: Api, namespace: str, name: str) -> Report | None:
    """The latest Job of this name. Its state is `DELETING` unless an Event says how it ended."""
    only = {"fieldSelector": f"involvedObject.kind={JOB},involvedObject.name={name}"}
    answer = await if_allowed(api.request("GET", f"/api/v1/namespaces/{namespace}/events", params=only))
    if not (events := msgspec.json.decode(answer, type=Listing[_Event]).items if answer else []):
        return None
    # An Event's name ends in its time, which tells apart those of one second.
    uid = max(events, key=lambda each: (each.created, each.metadata.name)).involved_object.uid
    events = [each for each in events if each.involved_object.uid == uid]
    end = next((each for each in events if each.reason in _ENDS), None)
    state = _ENDS[end.reason] if end else State.DELETING
    return Report(
        namespace,
        name,
        JOB,
        uid,
        gangs=[],
        state=state,
        reason=end.message if end and state is State.FAILED else "",
        scheduler="",
        created=min(each.created for each in events),
        size=0,
        devices=0,
        device="GPU",
        gpu_memory=0,
        priority=None,
        virtual_cluster=None,
        standing=None,
        ignored=[],
        pods=[],
        replaced={},
    )
