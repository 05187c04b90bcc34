"""Checks a cluster, by reading it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import TypeAlias

from berth.install.checks import hardware, history, installation, workloads
from berth.install.checks.survey import Findings, Survey, warning
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.model.finding import Finding
from berth.translate.objects.settings import Settings

_Check: TypeAlias = Callable[[Survey], Findings]

# The keys are public: they are the `check` field of `berth doctor -o json`.
_BERTH_CHECKS: dict[str, _Check] = {
    "scheduler": installation.scheduler,
    "webhook": installation.webhook,
    "policies": installation.policies,
    "aggregated-api": history.aggregated_api,
    "recorder": history.recorder,
}
_CLUSTER_CHECKS: dict[str, _Check] = {
    "kubernetes": installation.kubernetes,
    "topology": hardware.topology,
    "gpus": hardware.gpus,
    "kueue": workloads.kueue,
    "tpu-webhooks": workloads.tpu_webhooks,
}
_WORKLOAD_CHECKS: dict[str, _Check] = {
    "guarantees": workloads.guarantees,
    "failing-nodes": hardware.failing_nodes,
    "foreign-pods": workloads.foreign_pods,
    "missed-admission": workloads.missed_admission,
}


async def preflight(api: Api, settings: Settings | None = None) -> list[Finding]:
    """The checks that matter before installing. `settings` are those that Berth is about to be given."""
    return await _run(_CLUSTER_CHECKS, Survey(api, settings))


async def examine(api: Api) -> list[Finding]:
    return await _run(_BERTH_CHECKS | _CLUSTER_CHECKS | _WORKLOAD_CHECKS, Survey(api, None))


async def _run(checks: Mapping[str, _Check], survey: Survey) -> list[Finding]:
    await survey.get("/version")  # A cluster that cannot be reached is one error, not one for each check.
    results = await asyncio.gather(*(_run_check(name, check, survey) for name, check in checks.items()))
    return [finding for findings in results for finding in findings]


async def _run_check(name: str, check: _Check, survey: Survey) -> list[Finding]:
    findings = []
    try:
        async for finding in check(survey):
            findings.append(finding)
    except ApiError as error:
        fix = "Ask an administrator for that right." if error.status == HTTPStatus.FORBIDDEN else "Try again."
        findings.append(warning(f"Could not check {name}: {error.cause}.", fix))
    except BadInput as error:
        findings.append(warning(f"Could not check {name}: {error}.", "Correct that object."))
    return [replace(finding, check=name) for finding in findings]
