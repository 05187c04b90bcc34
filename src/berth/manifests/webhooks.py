"""The objects that tell the API server when to call `berth webhook`."""

from base64 import b64encode
from typing import Any

from berth.manifests import names

MUTATE = "/mutate"
VALIDATE = "/validate"


def webhook_configurations(url: str, authority: bytes) -> list[dict[str, Any]]:
    """`authority` is the PEM certificate that vouches for the server at `url`."""

    def configuration(kind: str, name: str, path: str, rule: dict[str, Any], when: dict[str, str]) -> dict[str, Any]:
        webhook = {
            "name": name,
            "clientConfig": {"url": url + path, "caBundle": b64encode(authority).decode()},
            "rules": [{"apiVersions": ["v1"], **rule}],
            # The API server works these out itself, so an outage blocks only what matches them.
            "matchConditions": [{"name": title, "expression": expression} for title, expression in when.items()],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        return {
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": kind,
            "metadata": {"name": "berth"},
            "webhooks": [webhook],
        }

    wishes_change = " || ".join(
        _has_new_wish(f"{one}.{place}", f"{other}.{place}")
        for place in ("metadata", "spec.template.metadata")
        for one, other in (("object", "oldObject"), ("oldObject", "object"))
    )
    return [
        configuration(
            "MutatingWebhookConfiguration",
            "pods.berth.dev",
            MUTATE,
            {"apiGroups": [""], "resources": ["pods"], "operations": ["CREATE"]},
            {"asks-for-berth": _asks_for_berth("object.spec")},
        ),
        configuration(
            "ValidatingWebhookConfiguration",
            "jobs.berth.dev",
            VALIDATE,
            {"apiGroups": ["batch"], "resources": ["jobs"], "operations": ["CREATE", "UPDATE"]},
            {
                "asks-for-berth": _asks_for_berth("object.spec.template.spec"),
                "new-or-reannotated": f"oldObject == null || {wishes_change}",
            },
        ),
    ]


def _asks_for_berth(pod_spec: str) -> str:
    return f"{pod_spec}.?schedulerName.orValue('') == '{names.SCHEDULER}'"


def _has_new_wish(metadata: str, other: str) -> str:
    """The scheduler's own mark does not count: it must be able to requeue a Job while the webhook is down."""
    return (
        f"{metadata}.?annotations.orValue({{}}).exists(key, "
        f"key.startsWith('{names.PREFIX}') && key != '{names.REQUEUED_FOR}' "
        f"&& {metadata}.?annotations[?key] != {other}.?annotations[?key])"
    )
