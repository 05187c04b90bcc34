"""Berth's Helm release on one cluster."""

import asyncio
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import yaml

from berth.kube.api import Api, ApiError
from berth.sandbox.chart import CHART, RELEASE, HelmError, helm, manifests, render
from berth.sandbox.extensions import virtual_cluster_definition
from berth.translate.objects.core import Object
from berth.translate.objects.decode import from_json
from berth.webhook.renewal import CONFIGURATIONS

NO_IMAGE = "no-image.invalid/berth"
"""The placeholder image, used when none is given. No registry can ever have this host."""

_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_HELMS_MARK = "meta.helm.sh/release-namespace"
_SCHEDULERS_ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/berth-scheduler"


def preview(namespace: str, value_flags: Sequence[str]) -> str:
    """Everything that an installation makes, as YAML. Raises BadInput for values that the chart refuses."""
    first = yaml.safe_dump({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
    return first + render({"image": NO_IMAGE}, "--include-crds", *value_flags, namespace=namespace)


def scheduler_flags(previewed: str) -> list[tuple[str, str]]:
    deployments = {each["metadata"]["name"]: each for each in manifests(previewed) if each["kind"] == "Deployment"}
    (container,) = deployments["berth-scheduler"]["spec"]["template"]["spec"]["containers"]
    return [(flag, value) for flag, _, value in (each.partition("=") for each in container["args"])]


async def installed_in(api: Api) -> str | None:
    """The release's namespace, which Helm notes on whatever it makes."""
    return (await _annotations(api, _SCHEDULERS_ROLE) or {}).get(_HELMS_MARK)


async def installed_without_helm(api: Api) -> bool:
    """Whether Berth's objects exist with no Helm release, as under Argo CD. Helm would refuse to adopt them."""
    found = [await _annotations(api, path) for path in (_SCHEDULERS_ROLE, *CONFIGURATIONS)]
    return any(each is not None and _HELMS_MARK not in each for each in found)


async def _annotations(api: Api, path: str) -> dict[str, str] | None:
    try:
        return from_json(await api.request("GET", path), Object).metadata.annotations
    except ApiError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise


def dropped(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """The values that were given before and are not now, each as `agent.enabled=true`."""
    for key, value in before.items():
        if isinstance(value, dict):
            yield from dropped(value, after.get(key) or {}, f"{prefix}{key}.")
        elif key not in after:
            yield f"{prefix}{key}={json.dumps(value)}"


@dataclass(frozen=True)
class Release:
    api: Api
    kubeconfig: Path | None
    context: str | None
    namespace: str

    async def apply(self, value_flags: Sequence[str]) -> None:
        """Install or upgrade. No value is kept from an earlier run, so a command always has the same result."""
        # Helm would create the definition, but never upgrade it.
        definition = virtual_cluster_definition()
        await self.api.request(
            "PATCH",
            f"{_DEFINITIONS}/{definition['metadata']['name']}",
            definition,
            content_type="application/apply-patch+yaml",
            params={"fieldManager": "berth", "force": "true"},
        )
        flags = "--install", "--create-namespace", "--skip-crds", "--reset-values", "--server-side=true"
        await self._helm("upgrade", RELEASE, CHART, *flags, "--force-conflicts", *value_flags)

    async def values(self, *, defaults: bool = True) -> dict[str, Any]:
        return json.loads(await self._helm("get", "values", RELEASE, f"--all={defaults}", "--output=json")) or {}

    async def given(self) -> dict[str, Any]:
        """The values that the last installation was given, if there was one."""
        try:
            return await self.values(defaults=False)
        except HelmError:
            return {}

    async def remove(self) -> None:
        await self._helm("uninstall", RELEASE)

    async def _helm(self, *arguments: object) -> str:
        where = {"namespace": self.namespace, "kubeconfig": self.kubeconfig, "kube-context": self.context}
        flags = [f"--{flag}={value}" for flag, value in where.items() if value]
        return await asyncio.to_thread(helm, *arguments, *flags)
