"""Keeps the engine's tenants in step with VirtualClusters, and says which one a pod belongs to."""

from itertools import chain

from msgspec import structs

from berth.engine.engine import Engine
from berth.engine.state.view import Layout
from berth.model.errors import BadInput, quoted
from berth.model.gang import PodRequirements
from berth.model.gang_digest import gang_digest, nameless
from berth.model.node_rules import NodeRules
from berth.model.tenant import PastUse, Tenant, TenantStatus
from berth.model.tenant_tree import TenantTree
from berth.translate.history.notes import RunNote, read_note
from berth.translate.objects import names
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster, VirtualClusterStatus
from berth.translate.status.packed_cells import packed, unpacked
from berth.translate.tenants.fair_share import read_past_use, write_past_use
from berth.translate.tenants.job_defaults import with_gpu_types
from berth.translate.tenants.spec import TenantSpec, read_records, read_tenant_spec, write_status
from berth.translate.tenants.untyped import is_untyped, with_vendors
from berth.translate.workloads.compat.queues import IMPLIED, Queues
from berth.translate.workloads.gang_keys import workload_gang
from berth.translate.workloads.operators import owner_key
from berth.translate.workloads.pod_info import PodInfo

_RECORD_SECONDS = 60


class TenantCache:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self.items: dict[str, VirtualCluster] = {}
        self.namespaces: dict[str, frozenset[str]] = {}
        """Each virtual cluster's namespaces, from its last valid spec."""
        self._queue_names: dict[str, frozenset[str]] = {}
        self.queues = Queues(self.namespaces, self._queue_names)
        self._tenants: dict[str, TenantSpec] = {}
        self._errors: dict[str, str] = {}
        self._by_namespace: dict[str, list[TenantSpec]] = {}
        self._tree: TenantTree | None = None
        self._past_uses: dict[str, PastUse] = {}
        self._recorded: dict[str, tuple[set[str], list[str]]] = {}
        """By tenant, the gangs in its status, and those of them that are recorded with a UID. Made when needed."""
        self.shortfalls: dict[str, list[str]] = {}
        """By tenant, what it will lack at later dates, as last worked out."""
        self._layout: Layout | None = None
        self._untyped: dict[str, set[NodeRules]] = {}
        """By tenant, the rules of its untyped guarantees."""
        self._selected: object = None
        """The nodes that those selected when they were last given their vendors."""

    def put(self, item: VirtualCluster) -> frozenset[str]:
        """Returns the namespaces whose pods must be read again. A bad edit leaves the last good spec in force."""
        name = item.metadata.name
        before, self.items[name] = self.items.get(name), item
        self.namespaces.setdefault(name, frozenset())
        self._recorded.pop(name, None)
        # A status cannot be created with its object, so one that is restored from a backup comes a moment later.
        if before and name in self._tenants and (past := read_past_use(item)) and past != read_past_use(before):
            self._restore_past_use(name, past)
        if before and before.spec == item.spec:
            return frozenset()
        try:
            spec = read_tenant_spec(item, self._settings.levels)
        except BadInput as error:
            self._errors[name] = f"This spec is not in force: {error}"
            raise
        self._errors.pop(name, None)
        self._layout = self._selected = None
        self._put_tenant(spec.tenant)
        return self._replace(name, spec)

    def sync(self) -> None:
        """Follow the nodes, since an untyped guarantee is for the vendor that the cluster has."""
        if not self._untyped or self._layout is (layout := self._engine.layout):
            return
        masks = {rules: layout.node_filter.selected(rules).tobytes() for rules in set().union(*self._untyped.values())}
        before, self._layout, self._selected = self._selected, layout, (self._engine.reshapes, masks)
        for name in self._untyped if self._selected != before else ():
            self._put_tenant(self._tenants[name].tenant)

    def _put_tenant(self, tenant: Tenant) -> None:
        item = self.items[tenant.name]
        records = read_records(unpacked(item))
        self._engine.put_tenant(with_vendors(tenant, records, self._engine.nodes), records, read_past_use(item))

    def drop(self, item: VirtualCluster) -> frozenset[str]:
        name = item.metadata.name
        self.items.pop(name, None)
        self.namespaces.pop(name, None)
        self._errors.pop(name, None)
        self._past_uses.pop(name, None)
        self._recorded.pop(name, None)
        self._engine.drop_tenant(name)
        return self._replace(name, None)

    def of(self, namespace: str, wanted: str | None) -> TenantSpec | None:
        """The virtual cluster of a pod in this namespace, which may name the one that it wants."""
        own = self._by_namespace.get(namespace, [])
        if spec := next((spec for spec in own if spec.tenant.name == wanted), None):
            return spec
        choices = ", ".join(spec.tenant.name for spec in own)
        if wanted:
            problem = f"does not list namespace {namespace}" if wanted in self._tenants else "does not exist"
            fix = f"use {choices}" if own else "remove the annotation, or have the namespace added to one"
            raise BadInput(f"metadata.annotations[{names.VIRTUAL_CLUSTER}]: {quoted(wanted)} {problem}; {fix}")
        if len(own) > 1:
            if default := next(filter(None, (self.queues.listing(namespace, queue) for queue in IMPLIED)), None):
                return self._tenants[default]
            raise BadInput(
                f"namespace {namespace} is in several virtual clusters; set {names.VIRTUAL_CLUSTER} to one of {choices}"
            )
        return own[0] if own else None

    def with_defaults(self, tenant: str | None, requirements: PodRequirements) -> PodRequirements:
        types = self._tenants[tenant].gpu_types if tenant in self._tenants else ()
        return with_gpu_types(requirements, types, self._engine.devices) if types else requirements

    def idle_after(self, tenant: str | None) -> int | None:
        return self._tenants[tenant].idle_after if tenant in self._tenants else None

    def only_one_of(self, namespace: str) -> TenantSpec | None:
        own = self._by_namespace.get(namespace, [])
        return own[0] if len(own) == 1 else None

    def recorded_gang(self, info: PodInfo) -> str | None:
        """The key under which its tenant's status has a guaranteed pod, when its workload's UID cannot be read."""
        item, owner = self.items.get(info.tenant or ""), owner_key(info.pod)
        if not (item and item.status and owner) or info.pod.metadata.annotations.get(names.STANDING) != "guaranteed":
            return None
        kind, namespace, name = owner
        start = workload_gang(kind.KIND, namespace, info.gang_name or name, uid="")
        if (tenant := item.metadata.name) not in self._recorded:
            gangs = {nameless(gang) for record in read_records(unpacked(item)) for gang in record.gangs}
            self._recorded[tenant] = gangs, sorted(gang for gang in gangs if "/" in gang)
        (recorded, with_uids), prefix = self._recorded[tenant], nameless(start)
        if nameless(info.gang) in recorded or gang_digest(info.gang) in recorded:
            return None
        plain = (start + gang.removeprefix(prefix) for gang in with_uids if gang.startswith(prefix))
        # A packed status has only each key's digest, so try the UIDs that the pod knows.
        meta = info.pod.metadata
        note = read_note(meta.annotations.get(names.RUN, ""), RunNote)
        uids = [*(each.uid for each in meta.owner_references), *([note.uid] if note else ())]
        return next(chain(plain, (start + uid for uid in uids if gang_digest(start + uid) in recorded)), None)

    @property
    def tree(self) -> TenantTree:
        if self._tree is None:
            self._tree = TenantTree({name: spec.tenant.parent for name, spec in self._tenants.items()})
        return self._tree

    def cycle_through(self, name: str) -> str | None:
        """The error, if following its parents leads back to it."""
        chain = self.tree.cycles.get(name)
        return f"spec.parent: {' -> '.join((name, *chain))} is a cycle; remove one of these parents" if chain else None

    def status(self, name: str) -> VirtualClusterStatus:
        problems, item = [self._errors[name]] if name in self._errors else [], self.items[name]
        past: PastUse | None
        if name in self._tenants:
            problems += filter(None, [self.cycle_through(name), self._missing_parent(name)])
            status, past = self._engine.tenant_status(name), self._past_use(name)
            status.problems += self.shortfalls.get(name, ())
        else:  # Keep its cells and its past in the status, for when the spec is fixed.
            status, past = TenantStatus(records=read_records(unpacked(item))), read_past_use(item)
        return structs.replace(packed(write_status(status, problems)), fair_share=past and write_past_use(past))

    def _missing_parent(self, name: str) -> str | None:
        parent = self._tenants[name].tenant.parent
        return f"spec.parent: {quoted(parent)} does not exist" if parent and parent not in self._tenants else None

    def _restore_past_use(self, name: str, past: PastUse) -> None:
        written = self._past_uses.get(name)
        if not written or write_past_use(written) != write_past_use(past):
            self._engine.raise_past_use(name, past)
            self._past_uses.pop(name, None)

    def _past_use(self, name: str) -> PastUse:
        """It changes all the time, so the status is given a new figure only now and then."""
        past = self._engine.past_use(name)
        if name not in self._past_uses or past.at >= self._past_uses[name].at + _RECORD_SECONDS:
            self._past_uses[name] = past
        return self._past_uses[name]

    def _replace(self, name: str, spec: TenantSpec | None) -> frozenset[str]:
        before = self._tenants.pop(name, None)
        self._queue_names.pop(name, None)
        self._untyped.pop(name, None)
        if spec:
            self._tenants[name], self.namespaces[name], self._queue_names[name] = spec, spec.namespaces, spec.queues
            if rules := {cell.rules for cell in spec.tenant.cells if is_untyped(cell)}:
                self._untyped[name] = rules
        self._tree = None
        self._by_namespace.clear()
        for _, each in sorted(self._tenants.items()):
            for namespace in each.namespaces:
                self._by_namespace.setdefault(namespace, []).append(each)
        return frozenset().union(*(each.namespaces for each in (before, spec) if each))
