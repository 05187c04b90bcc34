"""The aggregated API, and the recorder behind it."""

from http import HTTPStatus
from typing import Any

from berth.client.history import read_runs
from berth.client.scheduler_settings import Component, read_component
from berth.informer.journal import MOST_ENTRIES, Journal, is_packed
from berth.install.checks.installation import look_at, readiness
from berth.install.checks.survey import Findings, Survey, error, ok, warning
from berth.kube.api import ApiError, if_allowed
from berth.model.finding import Finding
from berth.translate.history.reports import RunQuery
from berth.translate.objects.reports_api import API_SERVICE

_GOES_ON = "Scheduling goes on, and ended runs wait in the journal."


def unavailable(api_service: Any) -> str | None:
    """Why the API server cannot reach it, if it cannot."""
    conditions = api_service.get("status", {}).get("conditions", [])
    condition: dict[str, str] = next((each for each in conditions if each["type"] == "Available"), {})
    return None if condition.get("status") == "True" else str(condition.get("message", "it has not been tried yet"))


async def aggregated_api(survey: Survey) -> Findings:
    if (service := await survey.get(API_SERVICE)) and (cause := unavailable(service)):
        yield error(
            f"The API server cannot reach Berth's aggregated API, so history cannot be read, and namespaces "
            f"finish deleting only while a scheduler leads: {cause}.",
            "See that the webhook is ready, and that no firewall keeps the control plane from its `webhook.apiPort`.",
        )


async def recorder(survey: Survey) -> Findings:
    if not (service := await survey.get(API_SERVICE)) or unavailable(service):
        return
    namespace = service["spec"]["service"]["namespace"]
    try:
        problem = (await read_runs(survey.api, namespace, RunQuery(limit=1))).problem
    except ApiError as failure:
        if failure.status < HTTPStatus.INTERNAL_SERVER_ERROR:
            raise
        if not (deployed := await read_component(survey.api, "recorder")):
            yield warning(
                "No recorder runs, so no history is kept.", "Run `berth install --set recorder.enabled=true`."
            )
            return
        yield await _why_down(survey, deployed, failure)
    else:
        if not problem:
            yield ok("History is being recorded.")
            return
        yield warning(
            f"The recorder stores nothing, since {problem}. {_GOES_ON}",
            "If its disk is full, raise `recorder.storage.size`. A shorter `recorder.retention` keeps it from filling.",
        )
    if sum(map(is_packed, await if_allowed(Journal(survey.api, namespace).backlog()) or ())) >= MOST_ENTRIES * 3 // 4:
        yield error("The journal is nearly full. Once it is, the oldest runs are lost.", "Mend the recorder.")


async def _why_down(survey: Survey, deployed: Component, failure: ApiError) -> Finding:
    if deployed.status.ready_replicas:
        cause = failure.cause.removesuffix("; see `berth doctor`")
        return warning(f"The recorder runs, but {cause}. {_GOES_ON}", look_at(deployed))
    namespace = deployed.metadata.namespace
    claim = await survey.get(f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/berth-recorder")
    if not claim or claim["status"].get("phase") != "Pending":
        return warning(f"History is not being recorded. {readiness(deployed)} {_GOES_ON}", look_at(deployed))
    name = claim["spec"].get("storageClassName")
    if name and await survey.get(f"/apis/storage.k8s.io/v1/storageclasses/{name}"):
        fix = f"See why with `kubectl describe pvc berth-recorder -n {namespace}`."
        return warning(f"The recorder waits for its volume from StorageClass {name}. {_GOES_ON}", fix)
    missing = f"StorageClass {name}" if name else "default StorageClass"
    return warning(
        f"The recorder has no volume, since the cluster has no {missing}. {_GOES_ON}",
        "Name a class in `recorder.storage.className`, or keep history in PostgreSQL with `recorder.databaseSecret`.",
    )
