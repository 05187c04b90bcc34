"""The scheduler's Prometheus metrics. No label names a job, so their number does not grow with use."""

from prometheus_client import Counter, Gauge, Histogram

from berth.engine.cycle.decisions import Cause
from berth.translate.status.cluster_summary import Summary

LEADER = Gauge("berth_leader", "Whether this replica holds the Lease.")
CURRENT = Gauge("berth_view_current", "Whether every watch is working. Nothing is decided otherwise.")
BINDS = Counter("berth_binds", "Requests to bind a pod.", ["result"])
EVICTIONS = Counter("berth_evicted_gangs", "Gangs that were chosen for eviction.", ["cause"])
DEVICE_SECONDS = Counter("berth_device_seconds", "Time for which pods held devices.", ["virtual_cluster", "model"])
DECIDING = Histogram("berth_deciding_seconds", "Each spell of work in the engine.", buckets=(0.001, 0.01, 0.1, 1, 10))
FORECAST_TIME = Gauge(
    "berth_estimates_timestamp_seconds", "The state that the start estimates rest on is of this time."
)
WAIT = Histogram(
    "berth_gang_wait_seconds",
    "From the creation of a gang's first waiting pod to its placement.",
    buckets=(1, 5, 30, 120, 600, 1800, 3600, 4 * 3600, 24 * 3600),
)

_WAITING = Gauge("berth_waiting_gangs", "Gangs that have no place.")
_GPUS = Gauge("berth_gpus", "GPUs and TPU chips.", ["model", "state"])
_FREE_MEMORY = Gauge("berth_gpu_memory_free_bytes", "GPU memory that is not booked.", ["model"])
_TEAMS = Gauge("berth_virtual_cluster_gpus", "Devices of each virtual cluster.", ["virtual_cluster", "state"])

# Prometheus sees no increase in a series that first appears at 1, so each starts at 0.
for _result in ("bound", "outdated", "failed"):
    BINDS.labels(_result)
for _cause in Cause:
    EVICTIONS.labels(_cause.value)


def show(summary: Summary) -> None:
    for gauge in (_GPUS, _FREE_MEMORY, _TEAMS):
        gauge.clear()
    _WAITING.set(summary.waiting)
    for kind in summary.types:
        _FREE_MEMORY.labels(kind.model).set(kind.free_memory)
        busy = kind.gpus - kind.idle - kind.held
        for state, count in {"idle": kind.idle, "held": kind.held, "busy": busy, "failed": kind.failed}.items():
            _GPUS.labels(kind.model, state).set(count)
    for team in summary.virtual_clusters:
        for state in ("guaranteed", "used", "borrowed", "unseated"):
            _TEAMS.labels(team.name, state).set(getattr(team, state))


def forget_term() -> None:
    """Zero the gauges, or a sum over replicas would add a standby's stale figures to the leader's."""
    LEADER.set(0)
    CURRENT.set(0)
    FORECAST_TIME.set(0)
    show(Summary())
