"""Checks a cluster, by reading it."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import TypeAlias

from berth.install.checks import hardware, installation, workloads
from berth.install.checks.survey import Findings, Survey, warning
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.model.finding import Finding
from berth.translate.objects.settings import Settings

_Check: TypeAlias = Callable[[Survey], Findings]

_OF_BERTH = installation.scheduler, installation.webhook, installation.policies
_OF_THE_CLUSTER = installation.kubernetes, hardware.topology, hardware.gpus, workloads.kueue, workloads.tpu_webhooks
_OF_THE_WORK = workloads.guarantees, workloads.foreign_pods, workloads.missed_admission


async def preflight(api: Api, settings: Settings | None = None) -> list[Finding]:
    """The checks that matter before installing. `settings` are those that Berth is about to be given."""
    return await _run(_OF_THE_CLUSTER, Survey(api, settings))


async def examine(api: Api) -> list[Finding]:
    return await _run((*_OF_BERTH, *_OF_THE_CLUSTER, *_OF_THE_WORK), Survey(api, None))


async def _run(checks: Sequence[_Check], survey: Survey) -> list[Finding]:
    await survey.get("/version")  # A cluster that cannot be reached is one error, not one for each check.
    return [finding for some in await asyncio.gather(*(_one(check, survey) for check in checks)) for finding in some]


async def _one(check: _Check, survey: Survey) -> list[Finding]:
    name, findings = check.__name__.replace("_", "-"), []
    try:
        async for finding in check(survey):
            findings.append(finding)
    except ApiError as error:
        fix = "Ask an administrator for that right." if error.status == HTTPStatus.FORBIDDEN else "Try again."
        findings.append(warning(f"Could not check {name}: {error.cause}.", fix))
    except BadInput as error:
        findings.append(warning(f"Could not check {name}: {error}.", "Correct that object."))
    return [replace(finding, check=name) for finding in findings]
