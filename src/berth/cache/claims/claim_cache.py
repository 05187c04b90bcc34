"""What a pod's own ResourceClaims add to its requirements."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import msgspec

from berth.cache.claims.matches import Matches
from berth.cache.claims.sharing import Sharing
from berth.cache.claims.store import ClaimStore, Entry, Key, entries_of, key_of, unnamed
from berth.cache.claims.usage import Usage
from berth.cache.nodes import NodeCache
from berth.cache.owners import is_placeholder
from berth.engine.engine import Engine
from berth.model import node_info
from berth.model.claims import Claim
from berth.model.errors import BadInput
from berth.model.gang import PodRequirements
from berth.model.node_rules import NODE_NAME, DerivedNodeRule, Requirement
from berth.model.reasons import ClaimNotReady, Invalid, Reason, Unsupported
from berth.model.topology import NODE, NVLINK_DOMAIN
from berth.translate.dra import extended_resources
from berth.translate.dra.allocations import nodes_of, read_node_selector
from berth.translate.dra.claims import MOST_CONSUMERS, ClaimSpec, ClassMissing, read_claim
from berth.translate.dra.slices import Reach
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import UnknownField
from berth.translate.objects.resource_claims import DeviceClass, DeviceTaintRule, ResourceClaim, ResourceClaimTemplate
from berth.translate.workloads.gangs import Together
from berth.translate.workloads.pod_info import PodInfo

_MOST_SPECS = 1024
_REACH = "being out of reach of its claim's devices"


class ClaimCache:
    def __init__(self, engine: Engine, nodes: NodeCache, pods: Mapping[str, PodInfo]) -> None:
        self._engine, self._nodes, self._pods, self.inventory = engine, nodes, pods, nodes.inventory
        self.store = ClaimStore()
        self.usage = Usage(engine, nodes, self.store, pods)
        self.sharing = Sharing(engine, self.usage)
        self._matches = Matches(nodes)
        self._specs: dict[bytes, ClaimSpec] = {}
        self._waiting: dict[str, list[Key]] = {}
        """The claims and templates of each pod that `constrain` has seen, until it is placed."""
        self._wanted_by: dict[Key, set[str]] = {}
        self._sharers: tuple[Sequence[Pod], dict[Key, list[str]]] | None = None
        self._outdated: set[str] = set()
        self._seen: object = None
        self._served: Mapping[str, str] = {}

    def put(self, item: Object) -> None:
        match item:
            case ResourceClaim():
                try:
                    self.store.put(item)
                finally:
                    self.usage.claim_changed(key_of(item))
            case ResourceClaimTemplate():
                self.store.templates[key_of(item)] = item
                self._outdated.update(self._wanted_by.get(key_of(item), ()))
            case DeviceClass():
                self.inventory.put_class(item)
            case DeviceTaintRule():
                self.inventory.put_rule(item)

    def drop(self, item: Object) -> None:
        match item:
            case ResourceClaim():
                self.usage.claim_changed(key_of(item))
                self.store.drop(key_of(item))
            case ResourceClaimTemplate() if self.store.templates.pop(key_of(item), None):
                self._outdated.update(self._wanted_by.get(key_of(item), ()))
            case DeviceClass():
                self.inventory.drop_class(item)
            case DeviceTaintRule():
                self.inventory.drop_rule(item)

    def objects(self, kind: type[Object]) -> list[Object]:
        stores: dict[type[Object], Mapping[Any, Object]] = {
            ResourceClaim: self.store.claims,
            ResourceClaimTemplate: self.store.templates,
            DeviceClass: self.inventory.classes,
            DeviceTaintRule: self.inventory.rules,
        }
        return list(stores[kind].values())

    def placed(self, pod: Pod) -> None:
        """Record a pod that is bound or being bound. Called again at each update of the pod."""
        if pod.spec.resource_claims or self._served or self.store.extended:
            self._wait_for(pod.identity, [])
            self.usage.add(pod)

    def remove(self, uid: str) -> None:
        self._wait_for(uid, [])
        self.usage.remove(uid)

    def sync(self, now: float | None = None) -> None:
        self._nodes.sync_devices()
        for key in self.usage.sync(now) | self.sharing.take_reopened():
            self._outdated.update(self._wanted_by.get(key, ()))
        self._sharers = None
        if (seen := (self.inventory.version, self._nodes.claimable.version, self._engine.levels)) != self._seen:
            self._seen = seen
            self._specs.clear()
            self._matches.forget()
            self._outdated.update(self._waiting)
        if (served := self.inventory.served if self.inventory.pools else {}) != self._served:
            self._served = served
            self._outdated.update(uid for uid in self._pods if not self._engine.assignment(uid))

    def take_outdated(self) -> list[str]:
        """The pods for which `constrain` may now answer differently."""
        outdated, self._outdated = self._outdated, set()
        return sorted(outdated)

    def constrain(
        self, info: PodInfo, requirements: PodRequirements, gang: Sequence[Pod], from_templates: bool = False
    ) -> PodRequirements | Reason:
        """`gang` includes the pod. With `from_templates`, a template stands in for a claim that it has yet to make."""
        pod = info.pod
        if not pod.spec.resource_claims and not self._served:
            return requirements
        entries, extended = list(entries_of(pod)), self.extended_uses(pod)
        if not entries and not extended:
            return requirements
        templates = [(pod.metadata.namespace, each.template) for each in entries if each.template]
        self._wait_for(pod.identity, [*(each.key for each in entries), *templates] or [unnamed(pod)])
        claims: list[Claim] = []
        demands: list[DerivedNodeRule] = []
        for entry in {each.key: each for each in entries}.values():
            for finding in self._needs(pod, entry, gang, from_templates or is_placeholder(pod.identity)):
                if isinstance(finding, Reason):
                    return finding
                if isinstance(finding, Claim):
                    claims.append(finding)
                else:
                    demands.append(finding)
        for resource in dict.fromkeys(use.resource for use in extended):
            document = extended_resources.claim_spec((u for u in extended if u.resource == resource), self._served)
            spec = self.read(pod, resource, document)
            # With a bad class it fits only where a device plugin serves the resource.
            claims.append(Claim(resource, spec.claim.requests if isinstance(spec, ClaimSpec) else ((),), (), resource))
        requirements = reduce(PodRequirements.also, demands, requirements)
        return _shared(self._with_gpus(info, replace(requirements, claims=tuple(claims))))

    def together(self, pod: Pod, gang: Sequence[Pod]) -> Iterator[Together]:
        """The domains that its claims make it share with other members of its gang."""
        for entry in entries_of(pod) if len(gang) > 1 and pod.spec.resource_claims else ():
            document = self._document(pod, entry, from_templates=True)
            if isinstance(document, Reason) or isinstance(spec := self.read(pod, entry.name, document), Reason):
                continue
            if spec.compute_domain is not None and any(
                level.answers_to(NVLINK_DOMAIN) for level in self._engine.levels
            ):
                yield Together(NVLINK_DOMAIN, spec.compute_domain, optional=True)
            if not self.is_allocated(entry.key) and self._sharers_of(entry.key, gang)[1:]:
                reaches = self._matches.reaches(spec.claim)
                if len(reaches) > 1 or self._matches.binds_to_node(spec.claim):
                    yield Together(self._level_of(reaches, spec.claim), entry.key)

    def is_allocated(self, key: Key) -> bool:
        return key in self.store.allocations or key in self.usage.assumed

    def claim_for(self, pod: Pod, entry: Entry) -> ResourceClaim | Reason:
        claim, name = self.store.claims.get(entry.key), pod.metadata.name
        if not claim and not entry.template:
            return ClaimNotReady(name, f"ResourceClaim {entry.key[1]}", "does not exist")
        if not claim and (pod.metadata.namespace, entry.template) not in self.store.templates:
            return ClaimNotReady(name, f"ResourceClaimTemplate {entry.template}", "does not exist")
        if not claim:
            return ClaimNotReady(name, f"its claim {entry.name}", f"has yet to be made from template {entry.template}")
        what, uid = f"ResourceClaim {claim.metadata.name}", pod.metadata.uid
        if claim.metadata.deletion_timestamp:
            return ClaimNotReady(name, what, "is being deleted")
        if entry.template and uid and all(owner.uid != uid for owner in claim.metadata.owner_references):
            return ClaimNotReady(name, what, "was made for another pod")
        users = {each.uid for each in claim.status.reserved_for}.union(self.usage.users.get(entry.key, ()))
        if len(users - {pod.identity}) >= MOST_CONSUMERS:
            return ClaimNotReady(name, what, f"is in use by {MOST_CONSUMERS} pods, the most that Kubernetes allows")
        return claim

    def read(self, pod: Pod, name: str, document: Mapping[str, Any]) -> ClaimSpec | Reason:
        """`name` is the pod's own for the claim."""
        text = msgspec.json.encode(document, order="sorted")
        try:
            if text not in self._specs:
                if len(self._specs) > _MOST_SPECS:
                    self._specs.clear()
                self._specs[text] = read_claim(document, self.inventory.classes)
        except ClassMissing as missing:
            return ClaimNotReady(pod.metadata.name, f"DeviceClass {missing}", "does not exist")
        except UnknownField as error:
            return Unsupported(pod.metadata.name, f"{error.path} in its claim {name}")
        except BadInput as error:
            return Invalid(pod.metadata.name, f"claim {name}: {error}")
        return self._specs[text]

    def extended_uses(self, pod: Pod) -> list[extended_resources.Use]:
        try:
            return extended_resources.uses_of(pod.spec, self._served)
        except BadInput:  # The pod waits for that already.
            return []

    def nodes_for(self, key: Key) -> DerivedNodeRule | None:
        """Where a claim that is allocated can be used."""
        terms = None
        if key in self.store.allocations:
            terms = read_node_selector(self.store.claims[key])
        elif assumed := self.usage.assumed.get(key):
            devices = [self.inventory.devices.get(each.device) for each in assumed.allocation]
            if not all(devices):
                terms = ()
            elif requirements := nodes_of([*filter(None, devices)], assumed.node):
                terms = (requirements,)
        return None if terms is None else DerivedNodeRule(_REACH, terms)

    def can_be_used_on(self, key: Key, node: str) -> bool:
        rule, labels = self.nodes_for(key), self._nodes.labels_of(node)
        return not rule or any(Reach("", term).covers(node, labels) for term in rule.alternatives)

    def exist(self, pod: Pod) -> bool:
        return all(entry.key in self.store.claims for entry in entries_of(pod))

    def _needs(
        self, pod: Pod, entry: Entry, gang: Sequence[Pod], from_templates: bool
    ) -> Iterator[Claim | DerivedNodeRule | Reason]:
        if isinstance(document := self._document(pod, entry, from_templates), Reason):
            yield document
        elif not self.sharing.admits_more(entry.key):
            yield ClaimNotReady(pod.metadata.name, f"ResourceClaim {entry.key[1]}", "is being reclaimed")
        elif self.is_allocated(entry.key):
            yield from filter(None, [self.nodes_for(entry.key)])
        elif isinstance(spec := self._checked(pod, entry.name, document), Reason):
            yield spec
        elif len(sharers := self._sharers_of(entry.key, gang)) > MOST_CONSUMERS:
            yield Invalid(
                pod.metadata.name, f"more than {MOST_CONSUMERS} pods share claim {entry.name}; use a template"
            )
        elif sharers[:1] in ([], [pod.identity]):
            yield spec.claim._replace(name=entry.name)
        elif len(reaches := self._matches.reaches(spec.claim)) == 1:  # The first of them asks for the devices.
            node, requirements = reaches.pop()
            if term := (Requirement(NODE_NAME, "In", (node,)),) if node else requirements:
                yield DerivedNodeRule(_REACH, (term,))

    def _document(self, pod: Pod, entry: Entry, from_templates: bool) -> Mapping[str, Any] | Reason:
        template = self.store.templates.get((pod.metadata.namespace, entry.template or ""))
        if from_templates and template and entry.key not in self.store.claims:
            return template.spec.spec
        claim = self.claim_for(pod, entry)
        return claim if isinstance(claim, Reason) else claim.spec

    def _checked(self, pod: Pod, name: str, document: Mapping[str, Any]) -> ClaimSpec | Reason:
        spec = self.read(pod, name, document)
        error = isinstance(spec, ClaimSpec) and self._matches.error(spec.claim)
        return Invalid(pod.metadata.name, f"claim {name}: {error}") if error else spec

    def _with_gpus(self, info: PodInfo, requirements: PodRequirements) -> PodRequirements:
        request, annotations = requirements.gpus, info.annotations
        count, classes = request.count, set[node_info.DeviceClass]()
        for claim in requirements.claims:
            fewest, its_classes = self._matches.gpus(claim)
            # A vendor's own resource is in the count already, and a device plugin can serve it too.
            count += fewest if not claim.resource or requirements.amount(claim.resource) else 0
            classes |= its_classes
        if not classes:
            return requirements
        request = request._replace(
            count=count,
            types=request.types or annotations.gpu_types,
            link=annotations.gpu_link if count > 1 else 0,
            classes=tuple(sorted(classes.union(request.classes))),
        )
        return replace(requirements, gpus=request)

    def _sharers_of(self, key: Key, gang: Sequence[Pod]) -> list[str]:
        if self._sharers is None or self._sharers[0] is not gang:
            self._sharers = gang, {}
            for pod in gang:
                for each in {entry.key for entry in entries_of(pod)}:
                    self._sharers[1].setdefault(each, []).append(pod.identity)
        return self._sharers[1].get(key, [])

    def _level_of(self, reaches: set[Reach], claim: Claim) -> str:
        """One at which pods are sure to reach the same devices: a rack, say, if each device serves whole racks."""
        keys = {rule.key for reach in reaches for rule in reach.requirements}
        if len(keys) != 1 or any(reach.node for reach in reaches) or self._matches.binds_to_node(claim):
            return NODE.name
        return next((level.name for level in self._engine.levels if level.answers_to(*keys)), NODE.name)

    def _wait_for(self, uid: str, keys: list[Key]) -> None:
        for key in set(self._waiting.pop(uid, ())):
            self._wanted_by[key].remove(uid)
            if not self._wanted_by[key]:
                del self._wanted_by[key]
        for key in keys:
            self._waiting[uid] = keys
            self._wanted_by.setdefault(key, set()).add(uid)


@lru_cache(maxsize=4096)
def _shared(requirements: PodRequirements) -> PodRequirements:
    """One object for like pods, which makes comparing them quick."""
    return requirements
