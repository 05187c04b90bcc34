"""Which pods the agent's nodes could run, counting those that an autoscaler has yet to add."""

from dataclasses import replace

from berth.cache.nodes import NodeCache
from berth.engine.engine import Engine
from berth.model.gang import PodRequirements
from berth.model.node_info import NodeInfo
from berth.model.node_rules import DerivedNodeRule, NodeRules, Requirement, Toleration
from berth.translate.objects.selectors import selects
from berth.translate.workloads.spec.gpu_claim import AGENT, NO_AGENT

_PASSING_TAINTS = (
    *(f"node.kubernetes.io/{each}" for each in ("unschedulable", "not-ready", "unreachable", "network-unavailable")),
    *(f"node.kubernetes.io/{each}-pressure" for each in ("memory", "disk", "pid")),
)
"""These may be gone by the time that the pod is placed."""


class AgentNodes:
    def __init__(self, engine: Engine, nodes: NodeCache, selector: tuple[Requirement, ...]) -> None:
        self._engine, self._nodes, self.selector = engine, nodes, selector
        self._rule = DerivedNodeRule("the agent", tuple(filter(None, [(Requirement(AGENT, "Exists"),), selector])))

    def could_run(self, requirements: PodRequirements) -> bool:
        """Whether a new pod needs a claim. It cannot be given one later, so a pod with nowhere else to go gets one."""
        if not self._nodes.agents and not self.selector:
            return False
        rules = requirements.rules
        # A new pod has no claim yet, and so is read with NO_AGENT. A pod that mixes kinds of device is kept off too.
        demands = tuple(each for each in rules.demands if each != NO_AGENT)
        if any(each.alternatives == NO_AGENT.alternatives for each in demands):
            return False
        tolerations = (*rules.tolerations, *map(Toleration, _PASSING_TAINTS))
        asked = replace(requirements, rules=replace(rules, tolerations=tolerations, demands=demands))
        # An agent's node shows no GPUs while its agent starts.
        if self.slots(asked) or any(not node.devices.gpus for node in self.matching(asked)):
            return True
        if self._engine.slots(asked, empty=True):
            # A device plugin's node would do. With no agent's node to judge by, go by the labels that one will have.
            labels = {each.key: each.values[0] for each in self.selector if each.operator == "In"}
            terms = [(*rules.selector, *term) for term in rules.affinity or [()]]
            return not self._nodes.agents and any(selects(term, labels) for term in terms)
        # No node would hold it. Unless it rules out the agent's pools, the one that is added may be theirs.
        return bool(self.matching(asked)) or asked.gpus.shares or self.may_be_added(rules)

    def slots(self, requirements: PodRequirements) -> dict[str, int]:
        """By node, how many such pods it would hold if it were empty."""
        return self._engine.slots(requirements.also(self._rule), empty=True)

    def matching(self, requirements: PodRequirements) -> list[NodeInfo]:
        """The nodes with the labels and the model that the pod asks for, whatever their size and taints."""
        rules, request = replace(requirements.rules, tolerations=(Toleration(),)), requirements.gpus
        nodes = map(self._engine.nodes.__getitem__, self.slots(PodRequirements((), rules=rules)))
        return [node for node in nodes if not node.devices.gpus or any(map(request.accepts, node.devices.gpus))]

    def may_be_added(self, rules: NodeRules) -> bool:
        """Whether the selector of the agent's nodes is known, and these rules do not contradict it."""

        def agrees(each: Requirement) -> bool:
            fixed = (known.values for known in self.selector if (known.key, known.operator) == (each.key, "In"))
            return all(any(map(each.allows, values)) for values in fixed)

        terms = ((*rules.selector, *term) for term in rules.affinity or [()])
        return bool(self.selector) and any(all(map(agrees, term)) for term in terms)
