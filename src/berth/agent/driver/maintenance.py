"""What a Node's labels ask of a program that holds the driver open."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping

from berth.agent.offer import Refusal
from berth.agent.pods import NodePods, pod_name
from berth.cache.disruption_budgets import Budgets
from berth.kube.api import ApiError
from berth.model.errors import BadInput
from berth.translate.objects import names
from berth.translate.objects.core import Pod

log = logging.getLogger(__name__)

LABEL = "berth.dev/gpu-maintenance"
BY_HAND = Refusal("Maintenance", f"the agent has let go of the driver until the Node's label {LABEL} is removed")

_OPERANDS = "nvidia.com/gpu.deploy."
_UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"
_WHY = "The GPU Operator is upgrading this node's driver."
_RETRY_SECONDS = 5


def pause_for(labels: Mapping[str, str]) -> Refusal | None:
    """Why the agent must close the driver: an open one can be neither unloaded nor reset.

    The GPU Operator stops its own clients by changing the labels that their DaemonSets select. The agent follows those
    labels but keeps running, since the pods that the operator drains cannot end without it.
    """
    if LABEL in labels:
        return BY_HAND
    for key, value in labels.items():
        if key.startswith(_OPERANDS) and (task := value.partition("paused-for-")[2]):
            return Refusal("Maintenance", f"the GPU Operator has paused the driver's clients for a {task}")
    return None


class UpgradeDrain:
    """Before it upgrades a driver, the operator removes the pods that name nvidia.com/gpu. This removes the others.

    They have a share by annotation alone, or a claim of their own, and would keep the old driver loaded for ever.
    """

    def __init__(self, pods: NodePods, holders: Callable[[], Iterable[Pod]]) -> None:
        self._pods, self._holders = pods, holders
        self._due = asyncio.Event()

    def see(self, labels: Mapping[str, str]) -> None:
        """Call this at every change of the Node, since the operator may be at that step for only a moment."""
        state = labels.get(_UPGRADE_STATE, "upgrade-done")
        if state == "pod-deletion-required":
            self._due.set()
        elif state not in ("drain-required", "pod-restart-required", "upgrade-failed"):
            self._due.clear()

    async def run(self) -> None:
        while True:
            await self._due.wait()
            evicted: list[Pod] = []
            for pod in filter(_is_left_to_the_agent, list(self._holders())):
                try:
                    if await self._budgets_allow(pod, evicted):
                        await self._pods.evict(pod, names.DRIVER_UPGRADE, _WHY)
                        evicted.append(pod)
                    else:
                        log.warning("the driver's upgrade waits for the disruption budget of %s", pod_name(pod))
                except (ApiError, BadInput) as error:
                    log.warning("cannot evict %s for the driver's upgrade: %s", pod_name(pod), error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _budgets_allow(self, pod: Pod, evicted: list[Pod]) -> bool:
        """The agent ends a pod by deleting it, so the API server does not check this."""
        budgets = Budgets(is_ready=lambda each: each.ready)
        for budget in await self._pods.budgets(pod.metadata.namespace):
            budgets.put(budget)
        return budgets.allow([pod], uncounted=evicted)


def _is_left_to_the_agent(pod: Pod) -> bool:
    """As the operator does, this waits for a pod that no controller would make again."""
    asks = any(names.GPU in each.resources.limits | each.resources.requests for each in pod.spec.containers)
    return pod.active and not asks and bool(pod.metadata.owner_references) and not pod.comes_with_node
