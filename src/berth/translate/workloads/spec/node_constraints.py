"""A pod's hard constraints. Each is either translated here, or named as one that Berth cannot honour."""

from collections.abc import Iterable, Iterator

from berth.model.errors import BadInput, located, quoted
from berth.model.node_rules import ANY_ADDRESS, NodeRules, Port, Requirement, Toleration, is_plain_integer
from berth.translate.nodes.declared_features import feature_rules
from berth.translate.objects import core, names
from berth.translate.objects.core import REQUIRED, Pod, PodSpec
from berth.translate.objects.selectors import equal_to, read_node_term

OS_LABEL = "kubernetes.io/os"


def node_rules(pod: Pod, labels: Iterable[tuple[str, str]] = ()) -> NodeRules:
    """`labels` are those that its node must have besides the ones in its nodeSelector."""
    spec = pod.spec
    selector = equal_to(spec.node_selector) + tuple(Requirement(key, "In", (value,)) for key, value in labels)
    systems = {spec.os.name if spec.os else "", pod.metadata.labels.get(OS_LABEL, "")} - {""}
    others = tuple(sorted({"linux", "windows"} - systems)) if len(systems) == 1 else ("linux", "windows")
    if systems:
        selector += (Requirement(OS_LABEL, "NotIn", others),)
    required = spec.affinity and spec.affinity.node_affinity and spec.affinity.node_affinity.required
    with located(f"spec.affinity.nodeAffinity.{REQUIRED}"):
        affinity = tuple(filter(None, map(read_node_term, required.node_selector_terms))) if required else None
    return NodeRules(
        selector, affinity, read_tolerations(spec.tolerations, "spec.tolerations"), (*feature_rules(spec),)
    )


def read_tolerations(tolerations: Iterable[core.Toleration], field: str) -> tuple[Toleration, ...]:
    result = []
    for position, toleration in enumerate(tolerations):
        operator = toleration.operator or "Equal"
        if operator in ("Equal", "Exists"):
            value = toleration.value if operator == "Equal" else None
            result.append(Toleration(toleration.key, value, toleration.effect))
        elif operator not in ("Gt", "Lt"):
            raise BadInput(f"{field}[{position}].operator: {quoted(operator)} is unknown; use Equal, Exists, Gt or Lt")
        elif is_plain_integer(toleration.value):
            result.append(Toleration(toleration.key, toleration.value, toleration.effect, operator))
        else:
            raise BadInput(f"{field}[{position}].value: {operator} needs a number, not {quoted(toleration.value)}")
    return tuple(result)


def host_ports(spec: PodSpec) -> tuple[Port, ...]:
    sidecars = (container for container in spec.init_containers if container.restart_policy == "Always")
    ports = {
        Port(number, port.protocol or "TCP", port.host_ip or ANY_ADDRESS)
        for container in (*spec.containers, *sidecars)
        for port in container.ports
        if (number := port.host_port or (port.container_port if spec.host_network else 0)) > 0
    }
    return tuple(sorted(ports))


def unsupported_fields(spec: PodSpec) -> Iterator[str]:
    if any(each.name == names.CLAIM and not each.resource_claim_name for each in spec.resource_claims):
        yield f"spec.resourceClaims with the name {names.CLAIM}"
    if any(bool(each.resource_claim_name) == bool(each.resource_claim_template_name) for each in spec.resource_claims):
        yield "spec.resourceClaims without exactly one of resourceClaimName and resourceClaimTemplateName"
    if spec.security_context and spec.security_context.supplemental_groups_policy == "Strict":
        yield "spec.securityContext.supplementalGroupsPolicy: Strict"
