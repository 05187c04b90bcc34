"""Berth's Helm release on one cluster."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import yaml

from berth.kube.api import Api, ApiError
from berth.sandbox.chart import CHART, RELEASE, HelmError, helm, manifests, render
from berth.sandbox.extensions import definitions
from berth.translate.objects.core import Object
from berth.translate.objects.decode import from_json
from berth.webhook.renewal import CONFIGURATIONS

NO_IMAGE = "no-image.invalid/berth"
"""The placeholder image, used when none is given. No registry can ever have this host."""

_DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_HELMS_MARK = "meta.helm.sh/release-namespace"
_SCHEDULERS_ROLE = "/apis/rbac.authorization.k8s.io/v1/clusterroles/berth-scheduler"
_PUBLIC_SUMMARY = "/api/v1/namespaces/kube-public/configmaps/berth-status"
"""Where 0.1.0's scheduler named every waiting job. Helm removes the rights to it, but does not know of it."""


def preview(namespace: str, earlier: Mapping[str, Any], value_flags: Sequence[str]) -> str:
    """Everything that an installation makes, as YAML. Raises BadInput for values that the chart refuses."""
    first = yaml.safe_dump({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
    return first + render({"image": NO_IMAGE, **earlier}, "--include-crds", *value_flags, namespace=namespace)


def scheduler_flags(previewed: str) -> list[tuple[str, str]]:
    deployments = {each["metadata"]["name"]: each for each in manifests(previewed) if each["kind"] == "Deployment"}
    (container,) = deployments["berth-scheduler"]["spec"]["template"]["spec"]["containers"]
    return [(flag, value) for flag, _, value in (each.partition("=") for each in container["args"])]


def agents_nodes(previewed: str) -> dict[str, str] | None:
    """The labels of the nodes on which the agent hands over GPUs, if it does anywhere."""
    specs = (each["spec"]["template"]["spec"] for each in manifests(previewed) if each["kind"] == "DaemonSet")
    return next((spec["nodeSelector"] for spec in specs if "--no-devices" not in spec["containers"][0]["args"]), None)


def earlier_values(kubeconfig: Path | None, context: str | None, namespace: str) -> dict[str, Any] | None:
    """Those that the release was given, without the chart's defaults. None if they cannot be read."""

    def get(what: str) -> Any:
        return json.loads(helm("get", what, RELEASE, "--output=json", *_where(kubeconfig, context, namespace)))

    try:
        values, version = get("values") or {}, get("metadata")["version"]
    except HelmError as error:
        return {} if "release: not found" in str(error) else None
    if version != yaml.safe_load((CHART / "Chart.yaml").read_text(encoding="utf-8"))["version"]:
        # Another version's programs may not know this chart's flags, nor keep to its policies.
        values.pop("image", None)
    return values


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


@dataclass(frozen=True)
class Release:
    api: Api
    kubeconfig: Path | None
    context: str | None
    namespace: str

    async def apply(self, earlier: Mapping[str, Any], value_flags: Sequence[str]) -> None:
        """Install or upgrade, with exactly the values that `preview` was given."""
        # Helm would create the definitions, but never upgrade them.
        for definition in definitions():
            await self.api.request(
                "PATCH",
                f"{_DEFINITIONS}/{definition['metadata']['name']}",
                definition,
                content_type="application/apply-patch+yaml",
                params={"fieldManager": "berth", "force": "true"},
            )
        flags = "--install", "--create-namespace", "--skip-crds", "--server-side=true", "--force-conflicts"
        values = "--reset-values", "--values=-", *value_flags
        await self._helm("upgrade", RELEASE, CHART, *flags, *values, stdin=json.dumps(earlier))
        try:
            await self.api.request("DELETE", _PUBLIC_SUMMARY)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def values(self) -> dict[str, Any]:
        """With the chart's defaults."""
        return json.loads(await self._helm("get", "values", RELEASE, "--all", "--output=json")) or {}

    async def remove(self) -> None:
        await self._helm("uninstall", RELEASE)

    async def _helm(self, *arguments: object, stdin: str = "") -> str:
        where = _where(self.kubeconfig, self.context, self.namespace)
        return await asyncio.to_thread(helm, *arguments, *where, stdin=stdin)


def _where(kubeconfig: Path | None, context: str | None, namespace: str) -> list[str]:
    where = {"namespace": namespace, "kubeconfig": kubeconfig, "kube-context": context}
    return [f"--{flag}={value}" for flag, value in where.items() if value]
