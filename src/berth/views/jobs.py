"""A researcher's jobs, a line each."""

from rich.table import Table

from berth.model.quantity import format_size
from berth.translate.status.workload_report import Report
from berth.views.tables import age, table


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


def devices_of(job: Report) -> str:
    if job.gpu_memory:
        return f"{job.devices} x {format_size(job.gpu_memory)}"
    return f"{job.devices} {job.device}{'s' * (job.devices > 1)}" if job.devices else ""
