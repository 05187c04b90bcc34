"""A Kubeflow operator's verdict while the webhook cannot list the job's pods."""

import asyncio
from types import SimpleNamespace

import pytest

from berth.kube.api import ApiError
from berth.webhook.job_status import without_false_failure
from tests.operators import pytorch


def patch_when_the_list_fails(status, scheduler):
    async def labelled(*_):
        raise ApiError(status, "GET /pods")

    before = pytorch("j", 1, restart="Never")
    failed = before | {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    return asyncio.run(without_false_failure(SimpleNamespace(labelled=labelled), failed, before, [scheduler]))


@pytest.mark.parametrize("status", [0, 429, 500, 503])
def test_the_verdict_on_berths_job_waits_out_a_passing_error(status):
    with pytest.raises(ApiError):
        patch_when_the_list_fails(status, "berth")


@pytest.mark.parametrize(("status", "scheduler"), [(403, "berth"), (503, "another")])
def test_a_lasting_error_or_another_schedulers_job_is_let_through(status, scheduler):
    assert patch_when_the_list_fails(status, scheduler) == []
