"""A researcher's jobs, a line each."""

from collections.abc import Iterator

from rich.table import Table

from berth.model.quantity import format_size
from berth.translate.history.notes import plain
from berth.translate.nodes.vendors import TPU
from berth.translate.objects.core import seconds
from berth.translate.status.last_lines import LastLines
from berth.translate.status.workload_report import Report, State
from berth.views.tables import age, from_now, table

_MOST_SUSPENSIONS = 3


def draw_jobs(reports: list[Report], now: float, *, namespaces: bool) -> Table:
    def row(job: Report) -> list[str]:
        running = sum(pod.phase in ("Running", "Succeeded") for pod in job.pods)
        return [
            *[job.namespace] * namespaces,
            job.name,
            job.kind,
            job.state,
            progress_of(job) or f"{running}/{job.size}",
            devices_of(job) or "-",
            str(job.place or "-"),
            _timing(job, now),
            *(
                plain(each or "-")
                for each in (",".join(job.device_types), job.user, job.virtual_cluster, _standing(job))
            ),
            job.priority or "-",
            job.scheduler,
            age(now - job.created),
        ]

    headings = ["NAME", "KIND", "STATE", "PODS", "DEVICES", "QUEUE", "TIME", "TYPE", "USER", "TEAM", "STANDING"]
    headings += ["PRIORITY", "SCHEDULER", "AGE"]
    return table(["NAMESPACE"] * namespaces + headings, map(row, reports))


def progress_of(job: Report) -> str:
    """Empty unless it is a sweep."""
    if not (sweep := job.sweep):
        return ""
    counts = {"done": sweep.done, "failed": sweep.failed, "running": sweep.running, "waiting": sweep.waiting}
    return ", ".join(f"{count} {word}" for word, count in counts.items() if count or word == "done")


def _standing(job: Report) -> str | None:
    return None if job.ended else job.standing


def _timing(job: Report, now: float) -> str:
    if job.after:
        return f"after {','.join(job.after)}"
    if job.start and job.start.expected:
        latest = f" (latest {age(seconds(job.start.latest) - now)})" if job.start.latest else ""
        return f"starts {from_now(job.start.expected, now)}{latest}"
    return f"{age(seconds(job.ends) - now)} left" if job.ends else "-"


def timing_sentences(job: Report, now: float) -> Iterator[str]:
    if job.start and (expected := job.start.expected):
        yield f"It is expected to start {from_now(expected, now)}, at {expected}."
    if job.start and (latest := job.start.latest):
        yield f"It starts by {latest} at the latest, unless a node fails or a job with a better right arrives."
    if job.ends:
        yield f"It has {age(seconds(job.ends) - now)} left of its max-runtime, until {job.ends}."
    if job.maintenance:
        yield f"A maintenance window will requeue it {from_now(job.maintenance, now)}, at {job.maintenance}."


def suspension_notes(reports: list[Report]) -> Iterator[str]:
    """Nothing will come of these jobs until someone acts, so a few of them say how."""
    suspended = [job for job in reports if job.state is State.SUSPENDED and job.reason]
    yield from (f"{job.name}: {job.reason}" for job in suspended[:_MOST_SUSPENSIONS])
    if more := suspended[_MOST_SUSPENSIONS:]:
        yield f"and {len(more)} more suspended; see `berth explain NAME`"


def devices_of(job: Report) -> str:
    if job.gpu_memory:
        return f"{job.devices} x {format_size(job.gpu_memory)}"
    unit = TPU.unit if job.device == TPU.name else job.device
    return f"{job.devices} {unit}{'s' * (job.devices > 1)}" if job.devices else ""


def last_lines_heading(lines: LastLines) -> str:
    return plain(f"Rank {lines.rank} (pod {lines.pod}) ended at {lines.ended} with exit status {lines.exit_code}:")
