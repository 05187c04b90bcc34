"""Why a job waits, or where it runs, for people."""

from collections.abc import Callable, Iterator

from rich.table import Table
from rich.text import Text

from berth.translate.nodes.vendors import TPU
from berth.translate.status.workload_report import Explanation, State, Worker
from berth.views.history import draw_runs
from berth.views.jobs import devices_of, progress_of, timing_sentences
from berth.views.tables import age, table

_MOST_PODS = 32
_STYLES = {State.RUNNING: "bold green", State.SUCCEEDED: "bold green", State.FAILED: "bold red"}
_STANDINGS = {"guaranteed": "It is guaranteed by {}.", "borrowing": "It is borrowing, so an owner can evict it."}


def draw_explanation(job: Explanation, now: float, complete: Callable[[str], str]) -> Iterator[Text | Table]:
    """`complete` adds the user's flags to the commands that a sentence suggests."""
    size = progress_of(job) or f"{job.size} pod{'s' * (job.size != 1)}"
    facts = (size, devices_of(job), f"{age(now - job.created)} old")
    state = job.state.lower(), _STYLES.get(job.state, "bold yellow")
    yield Text.assemble(f"{job.kind} {job.namespace}/{job.name}: ", state, f" ({', '.join(filter(None, facts))})")
    if job.reason:
        yield Text(complete(job.reason))
    elif job.state is State.WAITING and not job.notes:
        yield Text("The scheduler has not looked at it yet." if job.pods else "Its pods have not been created yet.")
    if job.place:
        yield Text(f"It is number {job.place} of {max(job.place, job.queue_length)} in the queue.")
    yield from map(Text, timing_sentences(job, now))
    yield from (Text(complete(note), "yellow") for note in job.notes)
    if placed := [pod for pod in job.pods if pod.node]:
        yield from map(Text, _placement(job, placed))
        yield Text()
        yield _pods(placed[:_MOST_PODS], job)
        if len(placed) > _MOST_PODS:
            yield Text(f"and {len(placed) - _MOST_PODS} more, which -o json lists")
    if job.last_lines:
        yield Text(complete(f"For how the logs of its lost pods ended, run `berth logs {job.name} --previous`."))
    yield from (Text(f"Ignored: {note}", "yellow") for note in job.ignored)
    if any(run.ended for run in job.attempts):
        yield Text()
        yield draw_runs(job.attempts, now, namespaces=False)


def _placement(job: Explanation, placed: list[Worker]) -> Iterator[str]:
    nodes = len({pod.node for pod in placed})
    if nodes > 1 and job.within:
        yield f"Its {nodes} nodes are within {job.within}."
    elif nodes > 1 and any(pod.domains for pod in placed):
        yield f"Its {nodes} nodes share no network domain."
    if job.weakest_link:
        yield f"The weakest link between GPUs of one pod is {job.weakest_link}."
    if job.standing in _STANDINGS and not job.ended:
        yield _STANDINGS[job.standing].format(job.virtual_cluster)


def _pods(pods: list[Worker], job: Explanation) -> Table:
    def row(pod: Worker) -> list[str]:
        gpus, domains = ",".join(map(str, pod.gpus)), "/".join(pod.domains.values())
        return [
            str(pod.rank),
            pod.name,
            pod.phase,
            *(each or "-" for each in (pod.node, gpus, pod.weakest_link, domains)),
        ]

    number, devices = "INDEX" if job.sweep else "RANK", "CHIPS" if job.device == TPU.name else "GPUS"
    return table([number, "POD", "PHASE", "NODE", devices, "LINK", "DOMAIN"], map(row, pods))
