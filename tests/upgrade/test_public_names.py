"""Scripts, dashboards and alerts match on these words, so renaming a class or a field must not change them."""

import importlib
import pkgutil

import pytest
from prometheus_client import REGISTRY
from prometheus_client.metrics import MetricWrapperBase

from berth import scheduler, webhook
from berth.engine.cycle.decisions import Cause
from berth.model.reasons import Reason
from berth.scheduler import metrics
from berth.translate.status.cluster_summary import DeviceType, Share, Summary

REASON_CODES = """
    BindFailed BindRefused CardTooSmall CellsLackNodes CellsLent ClaimInUse ClaimNotOwned ClaimNotReady ClaimShared
    ClaimTerminating ClaimUnbound ClaimsClash DependencyFailed DeviceTaken Gated Gathering HeldForOthers Holding
    Incomplete Invalid
    JobFailed LevelMissing MakingRoom MixedModels NoCell NoRoom NobodyToFollow NotLent Outgrown OverLimit Overtaken
    OwnerUnknown
    PreparingDevices PreparingDevicesFailed Provisioning ProvisioningFailed ProvisioningOverdue Restarting RolesClash
    StorageMissing TiedToFullNodes TiedToVolume TiesUnmet Unsupported VolumeOutOfReach WaitingForCells WaitingForGang
    WaitingForJob
"""
METRIC_LABELS = {
    "berth_binds": ("result",),
    "berth_deciding_seconds": (),
    "berth_device_seconds": ("virtual_cluster", "model"),
    "berth_evicted_gangs": ("cause",),
    "berth_gang_wait_seconds": (),
    "berth_gpu_memory_free_bytes": ("model",),
    "berth_gpus": ("model", "state"),
    "berth_leader": (),
    "berth_estimates_timestamp_seconds": (),
    "berth_view_current": (),
    "berth_virtual_cluster_gpus": ("virtual_cluster", "state"),
    "berth_waiting_gangs": (),
    "berth_webhook_certificate_expiry_timestamp_seconds": (),
    "berth_webhook_reviews": ("path", "allowed"),
}


@pytest.fixture(scope="module")
def definitions():
    """Every top-level value of the scheduler and the webhook, and so every reason that they import."""
    packages = scheduler, webhook
    names = [each.name for top in packages for each in pkgutil.walk_packages(top.__path__, f"{top.__name__}.")]
    return [value for name in names for value in vars(importlib.import_module(name)).values()]


def concrete(kind):
    subclasses = kind.__subclasses__()
    return [leaf for each in subclasses for leaf in concrete(each)] if subclasses else [kind]


@pytest.mark.usefixtures("definitions")
def test_each_reason_has_its_own_released_code():
    assert sorted(reason.code for reason in concrete(Reason)) == REASON_CODES.split()


def test_metrics_have_their_released_names_and_labels(definitions):
    declared = (each for each in definitions if isinstance(each, MetricWrapperBase))
    assert {each.describe()[0].name: each._labelnames for each in declared} == METRIC_LABELS


def test_evictions_are_counted_under_the_released_causes():
    assert {cause.value for cause in Cause} == {
        "reclaim",
        "hurry",
        "priority",
        "overtime",
        "maintenance",
        "broken",
        "idle",
        "department",
    }


def test_devices_are_counted_under_the_released_states():
    tenant = Share("vision", guaranteed=8, used=7, borrowed=6, unseated=5, problems=[])
    metrics.show(Summary(types=[DeviceType("H100", gpus=9, idle=3, held=4, failed=1)], virtual_clusters=[tenant]))
    samples = [sample for family in REGISTRY.collect() for sample in family.samples if "state" in sample.labels]
    metrics.show(Summary())
    assert {(sample.name, sample.labels["state"]): sample.value for sample in samples} == {
        ("berth_gpus", "idle"): 3,
        ("berth_gpus", "held"): 4,
        ("berth_gpus", "busy"): 2,
        ("berth_gpus", "failed"): 1,
        ("berth_virtual_cluster_gpus", "guaranteed"): 8,
        ("berth_virtual_cluster_gpus", "used"): 7,
        ("berth_virtual_cluster_gpus", "borrowed"): 6,
        ("berth_virtual_cluster_gpus", "unseated"): 5,
    }
