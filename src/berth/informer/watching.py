"""Watches the API server, and keeps a Cluster equal to what it says."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from http import HTTPStatus

from berth.cache.cluster import Cluster
from berth.kube.api import Api, ApiError
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, Relisting, watch
from berth.model.errors import BadInput
from berth.translate.objects.core import Metadata, Node, Object, Pod, PriorityClass, ResourceSlice
from berth.translate.objects.decode import from_json
from berth.translate.objects.pod_defaults import LimitRange, RuntimeClass
from berth.translate.objects.sharing import with_shared_parts
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads.kinds import KINDS, OPTIONAL
from berth.translate.workloads.operators import WRAPPERS
from berth.translate.workloads.operators.ray import RayJob

log = logging.getLogger(__name__)

VIRTUAL_CLUSTERS = KINDS[VirtualCluster].path()
# Not watched: kinds whose effect is on each pod, and kinds like Deployment, whose child has all that is read.
# A RayJob is watched all the same, since it is suspended in its cluster's place.
_UNWATCHED = {PriorityClass, LimitRange, RuntimeClass, *(kind.type for kind in WRAPPERS)} - {RayJob}
SOURCES = [kind for kind in KINDS if kind not in _UNWATCHED]

_PATIENCE_SECONDS = 5
"""How long everything waits for the list of an optional kind, so that a brief failure costs its gangs no holds."""


class Informer:
    def __init__(
        self, api: Api, cluster: Cluster, changed: asyncio.Event, kinds: Iterable[type[Object]] = SOURCES
    ) -> None:
        self._api, self._cluster, self._changed = api, cluster, changed
        self._stale = set(kinds)
        self._timers: dict[type[Object], asyncio.TimerHandle] = {}
        self.observer: Callable[[Object, bool], None] = lambda item, gone: None
        """Is told of each object just after it is put, or just before it is dropped."""

    @property
    def current(self) -> bool:
        """Whether every kind is being followed, or is known to be unreadable. Nothing may be decided otherwise."""
        return not self._stale

    async def follow(self, kind: type[Object]) -> None:
        # A running pod's gang is fixed when the pod is first parsed, so its owners must be listed first.
        while kind is Pod and self._stale - {Pod, Node, ResourceSlice}:
            await asyncio.sleep(0.02)
        known: dict[str, Object] = {}  # Only while the kind is being listed again.
        # A slice is far larger once it is decoded, and the cache does not keep it so.
        trim = bytes if kind is ResourceSlice else partial(_decoded, kind, known)
        self._await_list(kind)
        async for event in watch(
            self._api, KINDS[kind].path(), strict=True, trim=trim, older=KINDS[kind].older_paths()
        ):
            match event:
                case Changed(item):
                    self._apply(self._put, item, kind)
                case Deleted(item):
                    self._apply(self._drop, item, kind)
                case Listed(items):
                    known.clear()
                    self._replace(kind, items)
                    self._settle(kind, None)
                case Relisting():
                    self._await_list(kind)
                case Interrupted(error):
                    self._interrupted(kind, error)
            if isinstance(event, Relisting | Interrupted) and not known and kind is not ResourceSlice:
                known.update((each.identity, each) for each in self._cluster.objects(kind))
            self._changed.set()

    def _interrupted(self, kind: type[Object], error: ApiError) -> None:
        fix = "; grant list and watch on it" if error.status == HTTPStatus.FORBIDDEN else ""
        if kind not in OPTIONAL:
            log.warning("paused until this works: %s%s", error, fix)
            self._stale.add(kind)
            return
        log.warning("the pods of each %s wait until this works: %s%s", kind.KIND, error, fix)
        if error.transient:
            self._await_list(kind, error.cause[:500])
        else:
            self._settle(kind, error.cause[:500] + fix)

    def _await_list(self, kind: type[Object], cause: str = "the API server is slow to list that kind") -> None:
        if kind in self._cluster.pods.unreadable.causes:
            return
        self._stale.add(kind)
        if kind in OPTIONAL and kind not in self._timers:
            self._timers[kind] = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._settle, kind, cause)

    def _settle(self, kind: type[Object], cause: str | None) -> None:
        """Stop waiting for a kind: it has been listed, or `cause` says why it cannot be."""
        if timer := self._timers.pop(kind, None):
            timer.cancel()
        self._cluster.pods.set_unreadable(kind, cause)
        self._stale.discard(kind)
        self._changed.set()

    def _replace(self, kind: type[Object], items: list[Object | bytes]) -> None:
        """It empties `items` as it goes, so that a large cluster is not in memory twice."""
        listed = {Object(_metadata(item)).identity for item in items}
        for known in self._cluster.objects(kind):
            if known.identity not in listed:
                with suppress(BadInput):  # Dropping a ResourceSlice parses its Node again, which may be invalid.
                    self._drop(known)
        del listed
        if gone := self._cluster.pods.unreadable.objects(kind):
            gone -= {(kind, meta.namespace, meta.name) for meta in map(_metadata, items)}
        items.reverse()
        while items:
            self._apply(self._put, items.pop(), kind)
        for key in gone:
            self._cluster.pods.set_unreadable(key, None)

    def _put(self, item: Object) -> None:
        self._cluster.put(item)
        self.observer(item, False)

    def _drop(self, item: Object) -> None:
        self.observer(item, True)
        self._cluster.drop(item)

    def _apply(self, change: Callable[[Object], None], item: Object | bytes, kind: type[Object]) -> None:
        cause = None
        try:
            if isinstance(item, Object):
                change(item)
            elif kind in OPTIONAL and change == self._drop:  # One that cannot be decoded needs only its name for this.
                change(kind(_metadata(item)))
            else:
                change(with_shared_parts(from_json(item, kind)))
        except BadInput as error:
            log.warning("cannot use %s %s: %s", kind.KIND, _metadata(item).name, cause := str(error))
        except Exception:  # A crash would recur at each restart, so one object would stop all scheduling.
            log.exception("cannot use %s %s", kind.KIND, _metadata(item).name)
        if kind in OPTIONAL and (cause or self._cluster.pods.unreadable.causes):
            meta = _metadata(item)
            self._cluster.pods.set_unreadable((kind, meta.namespace, meta.name), cause)


def _decoded(kind: type[Object], known: Mapping[str, Object], item: bytes) -> Object | bytes:
    """An object that has not changed is the one that the cache has, so that listing again takes little memory."""
    try:
        new = from_json(item, kind)
    except Exception:  # It is decoded again when it is put, which reports the fault.
        return item
    old = known.get(new.identity)
    return old if old is not None and old == new else with_shared_parts(new)


def _metadata(item: Object | bytes) -> Metadata:
    return (item if isinstance(item, Object) else from_json(item, Object)).metadata
