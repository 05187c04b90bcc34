"""A researcher's jobs, a line each."""

from collections.abc import Iterator

from rich.table import Table

from berth.model.quantity import format_size
from berth.translate.status.workload_report import Report, State
from berth.views.tables import age, table

_MOST_SUSPENSIONS = 3


def draw_jobs(reports: list[Report], now: float, *, namespaces: bool) -> Table:
    def row(job: Report) -> list[str]:
        running = sum(pod.phase in ("Running", "Succeeded") for pod in job.pods)
        return [
            *[job.namespace] * namespaces,
            job.name,
            job.kind,
            job.state,
            f"{running}/{job.size}",
            devices_of(job) or "-",
            str(job.place or "-"),
            job.priority or "-",
            job.scheduler,
            age(now - job.created),
        ]

    headings = ["NAME", "KIND", "STATE", "PODS", "DEVICES", "QUEUE", "PRIORITY", "SCHEDULER", "AGE"]
    return table(["NAMESPACE"] * namespaces + headings, map(row, reports))


def suspension_notes(reports: list[Report]) -> Iterator[str]:
    """Nothing will come of these jobs until someone acts, so a few of them say how."""
    suspended = [job for job in reports if job.state is State.SUSPENDED and job.reason]
    yield from (f"{job.name}: {job.reason}" for job in suspended[:_MOST_SUSPENSIONS])
    if more := suspended[_MOST_SUSPENSIONS:]:
        yield f"and {len(more)} more suspended; see `berth explain NAME`"


def devices_of(job: Report) -> str:
    if job.gpu_memory:
        return f"{job.devices} x {format_size(job.gpu_memory)}"
    return f"{job.devices} {job.device}{'s' * (job.devices > 1)}" if job.devices else ""
