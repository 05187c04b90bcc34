"""What the API server gives a pod as it is created, before any webhook sees it."""

from collections.abc import Sequence

from msgspec.structs import replace

from berth.model.errors import BadInput, quoted
from berth.translate.objects.core import Container, Object, Pod, PodSpec, PriorityClass
from berth.translate.objects.pod_defaults import Limit, LimitRange, RuntimeClass

_SYSTEM_PRIORITIES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class PodDefaults:
    def __init__(self, objects: Sequence[Object], notes: list[str]) -> None:
        self._notes = notes
        self._priorities = {each.metadata.name: each for each in objects if isinstance(each, PriorityClass)}
        self._runtimes = {each.metadata.name: each for each in objects if isinstance(each, RuntimeClass)}
        self._limits: dict[str, list[Limit]] = {}
        for item in (each for each in objects if isinstance(each, LimitRange)):
            for_containers = (each for each in item.spec.limits if each.type == "Container")
            self._limits.setdefault(item.metadata.namespace, []).extend(for_containers)

    def apply(self, pod: Pod) -> None:
        if pod.spec.priority is None:
            pod.spec = self._with_priority(pod.spec)
        if pod.spec.node_name or pod.metadata.resource_version:  # It has been created, and has what it was given then.
            return
        for limit in self._limits.get(pod.metadata.namespace, ()):
            first, others = (
                [_within(limit, c) for c in some] for some in (pod.spec.init_containers, pod.spec.containers)
            )
            pod.spec = replace(pod.spec, init_containers=first, containers=others)
        if runtime := self._runtimes.get(name := pod.spec.runtime_class_name):
            pod.spec = _under(runtime, pod.spec)
        elif name:
            self._notes.append(f"RuntimeClass {quoted(name)} is not in the input, so it adds nothing to its pods")

    def _with_priority(self, spec: PodSpec) -> PodSpec:
        classes, name = self._priorities, spec.priority_class_name
        defaults = sorted((each for each in classes.values() if each.global_default), key=lambda each: each.value)
        if found := classes.get(name) if name else next(iter(defaults), None):
            policy = spec.preemption_policy or found.preemption_policy
            return replace(spec, priority=found.value, preemption_policy=policy)
        if name and name not in _SYSTEM_PRIORITIES:
            self._notes.append(f"PriorityClass {quoted(name)} is not in the input, so its pods have priority 0")
        return replace(spec, priority=_SYSTEM_PRIORITIES.get(name, 0))


def _within(limit: Limit, container: Container) -> Container:
    """Of each chain, the last that has the resource counts. A container's own limit is its request by default."""
    own = container.resources
    requests = limit.min | limit.max | limit.default | limit.default_request | own.limits | own.requests
    return replace(container, resources=replace(own, requests=requests, limits=limit.max | limit.default | own.limits))


def _under(runtime: RuntimeClass, spec: PodSpec) -> PodSpec:
    selector, tolerations = runtime.scheduling.node_selector, runtime.scheduling.tolerations
    for key, value in selector.items():
        if spec.node_selector.get(key, value) != value:
            sets = f"RuntimeClass {runtime.metadata.name} sets {quoted(key)} to {quoted(value)}"
            raise BadInput(f"spec.nodeSelector: {sets}; remove that key")
    return replace(
        spec,
        overhead=spec.overhead or runtime.overhead.pod_fixed,
        node_selector=spec.node_selector | selector,
        tolerations=[*spec.tolerations, *(each for each in tolerations if each not in spec.tolerations)],
    )
