"""Which of a Kubeflow operator's verdicts stand."""

import pytest

from berth.translate.admission.job_failures import is_only_disrupted
from berth.translate.objects import names
from berth.translate.objects.core import Condition, Pod, seconds
from berth.translate.objects.decode import from_document
from berth.translate.workloads.operators.kubeflow import PyTorchJob
from tests.build import pod

THEN = "2027-01-01T00:00:00Z"
FOR_A_POD = "PyTorchJob j is failed because 1 Worker replica(s) failed."
PAST_ITS_LIMIT = "Job j has failed because it has reached the specified backoff limit"


def member(phase="Running", deleted=False, disruption=None):
    manifest = pod("p", on="n")
    manifest["metadata"]["creationTimestamp"] = THEN
    manifest["metadata"] |= {"deletionTimestamp": THEN} if deleted else {}
    condition = {"type": "DisruptionTarget", "status": "True", "reason": disruption, "lastTransitionTime": THEN}
    return from_document(manifest | {"status": {"phase": phase, "conditions": [condition] * bool(disruption)}}, Pod)


DRAINED = member(deleted=True, disruption="EvictionByEvictionAPI")
SHUT_DOWN = member("Failed", disruption="TerminationByKubelet")


def withheld(pods, message=FOR_A_POD, after=1, lost_at=None, **policy):
    status = {"startTime": THEN, "conditions": [{"type": names.LOST_POD, "lastTransitionTime": lost_at}]}
    job = from_document({"metadata": {"name": "j"}, "spec": {"runPolicy": policy}, "status": status}, PyTorchJob)
    return is_only_disrupted(job, Condition("Failed", "True", message=message), pods, seconds(THEN) + after)


@pytest.mark.parametrize(
    "pods",
    [[DRAINED], [DRAINED, member("Failed")], [member(deleted=True)], [member()], [SHUT_DOWN]],
    ids=["drained", "and a peer has crashed", "deleted", "gone already", "its node shuts down"],
)
def test_a_disruption_fails_no_job(pods):
    assert withheld(pods)


def test_a_peers_crash_is_excused_after_the_drained_pod_has_gone_but_not_in_the_next_attempt():
    assert withheld([member("Failed")], lost_at=THEN)
    assert not withheld([member("Failed")], lost_at="2026-12-31T23:59:55Z")
    assert not withheld([member("Failed")], lost_at=THEN, after=600)


def test_a_jobs_own_failures_stand():
    assert not withheld([member(), member("Failed")])
    greedy = member(deleted=True)
    greedy.status.conditions.append(Condition(names.ENDED_BY_AGENT, "True", names.OVER_SHARE))
    assert not withheld([greedy])
    assert not withheld([member(deleted=True)], PAST_ITS_LIMIT)
    assert not withheld([DRAINED], after=60, activeDeadlineSeconds=60)


def test_a_job_that_nobody_restarts_fails_in_the_end():
    assert not withheld([SHUT_DOWN], after=600)
    assert withheld([DRAINED], after=3600)
