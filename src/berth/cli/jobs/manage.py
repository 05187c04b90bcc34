"""`berth list`, `explain`, `logs`, `wait` and `delete`."""

import re
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.cluster import NamespaceOption, in_namespace
from berth.cli.hints import Hints
from berth.cli.jobs.options import one_name
from berth.cli.output import Output, OutputOption, note, print_json, print_line, show
from berth.cli.settings import ContextOption, KubeconfigOption
from berth.model.errors import BadInput, located, quoted, suggestion

if TYPE_CHECKING:
    from berth.kube.api import Api
    from berth.translate.status.last_lines import LastLines
    from berth.translate.status.workload_report import Report, State, Worker

TIMED_OUT, UNSUCCESSFUL = 124, 125
_FIRST_LOOK_SECONDS = 5
"""Even `--timeout 0` looks once."""

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="As `berth list` shows it, or KIND/NAME.")]


def list_jobs(
    state: Annotated[
        list[str] | None,
        typer.Option("--state", "--filter-by-status", metavar="STATE", help="Only these, such as waiting or finished."),
    ] = None,
    containing: Annotated[
        str, typer.Option("--name", "--filter-by-job", metavar="TEXT", help="Only names that contain this.")
    ] = "",
    mine: Annotated[bool, typer.Option("--mine", help="Only those that you created.")] = False,
    everywhere: Annotated[bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")] = False,
    output: OutputOption = Output.TEXT,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """List the jobs that were submitted, and the rest of Berth's work."""
    from berth.client import jobs
    from berth.views.jobs import draw_jobs, suspension_notes

    states = _states(state or ["everything"])

    async def read(api: "Api", where: str) -> tuple[str, list["Report"], str | None]:
        return where, await jobs.list_jobs(api, "" if everywhere else where), await jobs.own_name(api) if mine else None

    where, found, user = in_namespace(kubeconfig, context, namespace, read)
    reports = [each for each in found if each.state in states and containing in each.name and user in (None, each.user)]
    if output is Output.JSON:
        print_json({"jobs": reports})
    elif reports:
        show([draw_jobs(reports, time.time(), namespaces=everywhere)])
        for line in suspension_notes(reports):
            print(Hints(kubeconfig, context, None if everywhere else namespace).complete(line), file=sys.stderr)
    else:
        print(f"No {'such ' * bool(found)}jobs{'' if everywhere else f' in namespace {where}'}.", file=sys.stderr)


def explain(
    name: NameArgument,
    output: OutputOption = Output.TEXT,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Say why a job waits, or where it runs."""
    from berth.client.explain import explain_job
    from berth.views.explain import draw_explanation

    result = in_namespace(kubeconfig, context, namespace, lambda api, where: explain_job(api, where, name))
    if output is Output.JSON:
        print_json(result)
    else:
        show(draw_explanation(result, time.time(), Hints(kubeconfig, context, namespace).complete))


def logs(
    name: NameArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for it to start, and keep printing.")] = False,
    rank: Annotated[
        list[int] | None, typer.Option("--rank", "-r", metavar="N", min=0, help="0 by default. Can be repeated.")
    ] = None,
    all_ranks: Annotated[bool, typer.Option("--all-ranks", help="Every rank, with its number on each line.")] = False,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only the last lines.")] = None,
    previous: Annotated[
        bool, typer.Option("--previous", "-p", help="The last lines of its pods that failed or were evicted.")
    ] = False,
    container: Annotated[str | None, typer.Option("--container", "-c", metavar="NAME", help="Not the first.")] = None,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Print what a job has printed."""
    import asyncio
    from functools import cache

    from berth.client.jobs import NoSuchJob, find_job
    from berth.client.logs import read_log, started

    ranks, note_once = [] if all_ranks else rank or [0], cache(note)

    def on_wait(report: "Report") -> None:
        hints = Hints(kubeconfig, context, namespace)
        note_once(hints.complete(f"waiting for {report.name} to start; `berth explain {report.name}` says why"))

    async def copy(api: "Api", where: str, worker: "Worker") -> None:
        prefix = b"" if len(ranks) == 1 else b"[%d] " % worker.rank
        async for line in read_log(api, where, worker, container, tail, following=follow):
            if not print_line(prefix + line):
                return

    async def copy_all(api: "Api", where: str) -> None:
        report = await find_job(api, where, name)
        has_pods = any(worker.node and (worker.rank in ranks or not ranks) for worker in report.pods)
        kept = [each for each in report.last_lines if not rank or all_ranks or each.rank in rank]
        if previous or (kept and report.ended and not has_pods):
            if not kept:
                raise NoSuchJob(f"no lines are kept of a pod of {report.name} that failed or was evicted")
            _print_last_lines(kept, tail)
            return
        workers = await started(api, report, ranks, on_wait if follow else None)
        for together in [workers] if follow else ([worker] for worker in workers):
            await asyncio.gather(*(copy(api, where, worker) for worker in together))

    in_namespace(kubeconfig, context, namespace, copy_all)


def wait(
    name: NameArgument,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 90m. A number is seconds.")] = None,
    output: OutputOption = Output.TEXT,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Wait for a job to end.

    Exits with 0 if it succeeded, 124 if the time ran out first, and 125 if it failed or was deleted.
    """
    import asyncio

    from berth.client.jobs import check_own_kind
    from berth.client.lifetime import find_job_or_its_end, until_ended
    from berth.kube.api import ApiError
    from berth.model.quantity import parse_duration
    from berth.translate.status.workload_report import State

    with located("--timeout"):
        limit = (
            None
            if timeout is None
            else int(timeout)
            if re.fullmatch("[0-9]{1,9}", timeout)
            else parse_duration(timeout)
        )

    async def watch(api: "Api", where: str) -> tuple["Report", int]:
        deadline = None if limit is None else asyncio.get_running_loop().time() + limit
        try:
            async with asyncio.timeout(None if limit is None else max(limit, _FIRST_LOOK_SECONDS)):
                last = await find_job_or_its_end(api, where, name)
        except TimeoutError:
            raise ApiError(0, "the cluster did not answer within --timeout") from None
        check_own_kind(last, "wait")
        try:
            async with asyncio.timeout_at(deadline):
                async for now in until_ended(api, last):
                    last = now
        except TimeoutError:
            if last.state is not State.DELETING and not last.ended:
                return last, TIMED_OUT
        return last, 0 if last.state is State.SUCCEEDED else UNSUCCESSFUL

    report, status = in_namespace(kubeconfig, context, namespace, watch)
    if output is Output.JSON:
        print_json(report)
    else:
        state = report.state.lower()
        outcome = "was deleted" if report.state is State.DELETING else state if report.ended else f"is still {state}"
        reason = Hints(kubeconfig, context, namespace).complete(report.reason)
        print(f"{report.namespace}/{report.name} {outcome}. {reason}".rstrip())
    raise typer.Exit(status)


def delete(
    names: Annotated[list[str] | None, typer.Argument(metavar="NAME...", help="As `berth list` shows them.")] = None,
    waiting: Annotated[bool, typer.Option("--wait/--no-wait", help="Return only once their pods have gone.")] = True,
    ignore_not_found: Annotated[bool, typer.Option("--ignore-not-found", help="A missing job is no error.")] = False,
    workload: Annotated[str | None, typer.Option(hidden=True)] = None,
    namespace: NamespaceOption = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
) -> None:
    """Stop jobs, and remove them with their pods and logs."""
    from berth.client.jobs import NoSuchJob, check_own_kind, find_job
    from berth.client.lifetime import delete_job, until_gone

    wanted = [one_name(each, workload) for each in names] if names else [one_name(None, workload)]

    async def remove(api: "Api", where: str) -> None:
        reports, going = [], []
        for name in dict.fromkeys(wanted):  # Look up every job first, so that a mistake in one name deletes nothing.
            try:
                reports.append(await find_job(api, where, name))
                check_own_kind(reports[-1], "delete")
            except NoSuchJob:
                if not ignore_not_found:
                    raise
        for report in reports:
            going += await delete_job(api, report)
            print(f"Deleted {where}/{report.name}.", flush=True)
        for path, uid in going if waiting else ():
            await until_gone(api, path, uid)

    in_namespace(kubeconfig, context, namespace, remove)


def _print_last_lines(kept: list["LastLines"], tail: int | None) -> None:
    from berth.views.jobs import last_lines_heading

    for each in kept:
        print(last_lines_heading(each), file=sys.stderr, flush=True)
        lines = each.text.removesuffix("\n").split("\n")
        for line in lines if tail is None else lines[max(0, len(lines) - tail) :]:
            print_line(line.encode())


def _states(words: list[str]) -> set["State"]:
    from berth.translate.status.workload_report import State

    known = {state.lower(): {state} for state in State}
    xpk = {"queued": [State.WAITING], "successful": [State.SUCCEEDED], "finished": [State.SUCCEEDED, State.FAILED]}
    known |= {word: set(states) for word, states in xpk.items()} | {"everything": set(State)}
    if unknown := [word for word in words if word.lower() not in known]:
        raise BadInput(f"--state: {quoted(unknown[0])} is not a state; {suggestion(unknown[0], known)}")
    return {state for word in words for state in known[word.lower()]}
