"""Gathers what `berth plan --live` needs, without writing to the cluster."""

import json
from collections.abc import Iterable
from dataclasses import replace

from berth.client.overview import visible_summary
from berth.client.scheduler_settings import deployed_settings
from berth.formats.window import Text
from berth.informer.snapshot import list_once, take_snapshot
from berth.kube.api import Api, if_allowed
from berth.plan.children import CATALOGUED
from berth.plan.files import read_entries
from berth.plan.live_overlay import overlay
from berth.plan.loader import Loaded
from berth.plan.manifests import Manifest
from berth.translate.objects.settings import Settings


async def load_live(api: Api, files: Iterable[tuple[str, Text]], given: Settings, namespace: str, now: float) -> Loaded:
    """The flags in `given` override the running scheduler's settings."""
    notes: list[str] = []
    entries = read_entries(files, notes, namespace, await _catalogued(api, namespace))
    deployed = await deployed_settings(api, namespace)
    settings = replace(
        deployed,
        levels=given.levels or deployed.levels,
        node_selector=given.node_selector or deployed.node_selector,
        evicts=given.evicts and deployed.evicts,
        scheduler_names=given.scheduler_names | deployed.scheduler_names,
    )
    loaded = overlay(entries, await take_snapshot(api, notes), settings, now)
    if not settings.levels and (summary := await visible_summary(api, namespace)):
        loaded.cluster.sync()
        known = {level.name for level in loaded.cluster.engine.free_view.tree.levels}
        if unknown := [level for level in summary.levels if level not in known]:
            notes.append(f"the scheduler also has the levels {', '.join(unknown)}; give its --levels to plan with them")
    loaded.notes[:0] = notes
    return loaded


async def _catalogued(api: Api, namespace: str) -> list[Manifest]:
    """The objects that the files' workloads may name, such as a TrainJob's runtime."""
    found: list[Manifest] = []
    for (group, kind), plural in CATALOGUED.items():
        version = f"{group}/v1alpha1"
        items = await if_allowed(list_once(api, f"/apis/{version}/{plural}"))
        if items is None and not kind.startswith("Cluster"):
            items = await if_allowed(list_once(api, f"/apis/{version}/namespaces/{namespace}/{plural}"))
        found += (json.loads(item) | {"apiVersion": version, "kind": kind} for item in items or ())
    return found
