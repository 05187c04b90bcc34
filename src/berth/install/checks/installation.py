"""Kubernetes itself, and Berth's own parts."""

import re
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from typing import Any

from cryptography import x509

from berth.client.overview import read_overview
from berth.client.scheduler_settings import Component, read_component
from berth.install.checks.survey import ADMISSION, Findings, Survey, error, ok, title, warning
from berth.kube.api import if_allowed
from berth.model.finding import Finding
from berth.translate.objects.names import CERTIFICATE_EXPIRES

_OLDEST = 1, 30
"""The first release with stable admission policies and match conditions."""

_ISSUED_BY = "cert-manager.io/inject-ca-from"
_OVERDUE = timedelta(days=14)
"""A certificate this close to expiry should have been renewed already, so renewal has failed."""


async def kubernetes(survey: Survey) -> Findings:
    version = (await survey.get("/version"))["gitVersion"]
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        yield error(f"Kubernetes {version} lacks the admission features that the chart uses.", f"Upgrade to {oldest}.")
    elif await survey.get("/apis/resource.k8s.io/v1"):
        yield ok(f"Kubernetes {version}, with Dynamic Resource Allocation.")
    else:
        yield warning(
            f"Kubernetes {version} does not serve resource.k8s.io/v1, so the agent cannot hand over GPUs.",
            "For GPU memory shares and chosen GPUs, upgrade to 1.34. Everything else works without.",
        )


async def scheduler(survey: Survey) -> Findings:
    deployed = await if_allowed(read_component(survey.api, "scheduler"))
    if leader := (await read_overview(survey.api, "")).leader:
        yield ok(f"Berth is scheduling, led by {leader}.")
        if deployed and deployed.status.ready_replicas < deployed.spec.replicas:
            yield warning(readiness(deployed), look_at(deployed))
    elif deployed:
        yield error(f"Berth is installed, but no scheduler leads. {readiness(deployed)}", look_at(deployed))
    else:
        yield error("Berth is not running, so pods that name it will wait.", "Run `berth install`.")


async def webhook(survey: Survey) -> Findings:
    if not (configuration := await survey.webhook()):
        yield warning(
            "The webhook is not registered, so pods get no SKU, TPU identity, toleration or claim.",
            "Run `berth install`.",
        )
        return
    deployed = await if_allowed(read_component(survey.api, "webhook"))
    in_cluster = any("service" in each["clientConfig"] for each in configuration.get("webhooks", ()))
    if in_cluster and deployed and not deployed.status.ready_replicas:
        yield error(f"Berth's pods cannot be created. {readiness(deployed)}", look_at(deployed))
    yield _certificate(await _expiry(survey, configuration), _ISSUED_BY in _annotations(configuration))


async def policies(survey: Survey) -> Findings:
    if await survey.get(f"{ADMISSION}/validatingadmissionpolicybindings/berth-pods"):
        yield ok("The admission policies are in force.")
    else:
        yield warning(
            "The admission policies are missing, so tenants can forge what Berth writes and use each other's claims.",
            "Run `berth install`.",
        )


def _certificate(expiry: datetime | None, cert_manager: bool) -> Finding:
    fix = (
        "See why it is not issued: `kubectl describe certificates -A -l app.kubernetes.io/name=berth`."
        if cert_manager
        else "The webhook renews it, and logs why it cannot. Mend that, or restart the webhook."
    )
    if expiry is None:
        return error("The webhook has no certificate, so Berth's pods cannot be created.", fix)
    left = expiry - datetime.now(UTC)
    if left <= timedelta(0):
        return error(f"The webhook's certificate expired on {expiry:%F}, so Berth's pods cannot be created.", fix)
    if left < _OVERDUE:
        return warning(f"The webhook's certificate expires on {expiry:%F}, and has not been renewed.", fix)
    return ok(f"The webhook's certificate is valid until {expiry:%F}.")


async def _expiry(survey: Survey, configuration: Any) -> datetime | None:
    """When the certificate or its authority expires, whichever comes first."""
    annotations = _annotations(configuration)
    stated = annotations.get(CERTIFICATE_EXPIRES)
    if _ISSUED_BY in annotations:
        namespace, _, name = annotations[_ISSUED_BY].partition("/")
        issued = await survey.get(f"/apis/cert-manager.io/v1/namespaces/{namespace}/certificates/{name}")
        stated = (issued or {}).get("status", {}).get("notAfter")
    try:
        bundle = b64decode(configuration["webhooks"][0]["clientConfig"]["caBundle"])
        # While an authority is being replaced, the bundle holds both.
        authority = max(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(bundle))
        return min(authority, datetime.fromisoformat(stated).astimezone(UTC)) if stated else authority
    except (LookupError, ValueError):
        return None


def _annotations(configuration: Any) -> dict[str, str]:
    return dict(configuration["metadata"].get("annotations", {}))


def readiness(deployed: Component) -> str:
    return f"Deployment {title(deployed)} has {deployed.status.ready_replicas} of {deployed.spec.replicas} pods ready."


def look_at(deployed: Component) -> str:
    meta = deployed.metadata
    pods = f"-n {meta.namespace} -l app.kubernetes.io/component={meta.labels['app.kubernetes.io/component']}"
    return f"See why with `kubectl describe pods {pods}` and `kubectl logs {pods}`."
