"""Ends the pod that stays over its share of a card.

It does not wait for a shortage: nothing can be reclaimed on a GPU, and a neighbour's allocation would fail at once.
"""

import asyncio
import logging
from collections.abc import Iterable

from prometheus_client import Counter

from berth.agent.pods import URGENT_GRACE_SECONDS, NodePods, pod_name
from berth.agent.usage.holdings import Usage
from berth.kube.api import ApiError
from berth.model.quantity import MIB, format_size
from berth.model.shares import OverShare
from berth.translate.objects import names

log = logging.getLogger(__name__)

_STRIKES = 3
"""The samples in a row that must find a pod over, so that a brief peak is let pass."""

_EVICTIONS = Counter("berth_share_evictions", "Pods that were evicted for staying over their share of a GPU.")


class Watchdog:
    def __init__(self, pods: NodePods, action: OverShare) -> None:
        self._pods, self._action = pods, action
        self._strikes: dict[tuple[str, str], int] = {}
        self._offenders: dict[str, Usage] = {}
        self._dealt_with: set[str] = set()
        self._logged: set[str] = set()
        self._due = asyncio.Event()

    def observe(self, usages: Iterable[Usage]) -> None:
        over = {(each.holding.pod.identity, each.holding.card): each for each in usages if _is_over(each)}
        self._strikes = {key: self._strikes.get(key, 0) + 1 for key in over}
        self._offenders = {uid: each for (uid, card), each in over.items() if self._strikes[uid, card] >= _STRIKES}
        self._dealt_with &= self._pods.by_uid.keys()
        self._logged &= self._pods.by_uid.keys()
        if self._offenders and self._action is not OverShare.IGNORE:
            self._due.set()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            await asyncio.gather(
                *(self._act(each) for uid, each in self._offenders.items() if uid not in self._dealt_with)
            )

    async def _act(self, usage: Usage) -> None:
        pod, booking = usage.holding.pod, usage.holding.booking
        offence = (
            f"uses {_rounded_up(usage.memory or 0)} of {usage.holding.card} on {self._pods.node}, "
            f"over its share of {format_size(booking.share)}"
        )
        message = f"This pod {offence}. Ask for a larger share, or keep the program to $BERTH_GPU_FRACTION of the card."
        if self._action is OverShare.WARN or not booking.enforced:
            log.warning("%s %s", pod_name(pod), offence)
            await self._pods.tell(pod, names.OVER_SHARE, message)
        else:
            try:
                # Not as a disruption: its Job would start it again for ever, to the same end.
                await self._pods.evict(pod, names.OVER_SHARE, message, URGENT_GRACE_SECONDS, disruption=False)
            except ApiError as error:
                if not error.outdated and pod.identity not in self._logged:
                    self._logged.add(pod.identity)
                    log.warning("cannot evict %s, which %s: %s", pod_name(pod), offence, error)
                return
            _EVICTIONS.inc()
            log.warning("Evicted %s: it %s.", pod_name(pod), offence)
        self._dealt_with.add(pod.identity)


def _is_over(usage: Usage) -> bool:
    booking = usage.holding.booking
    return bool(booking.share) and usage.holding.pod.active and (usage.memory or 0) > booking.limit


def _rounded_up(size: int) -> str:
    return format_size(-(-size // MIB) * MIB)
