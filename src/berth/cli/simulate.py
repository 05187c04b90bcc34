"""`berth simulate`."""

import os
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.output import Output, OutputOption, console, note, print_json
from berth.cli.settings import (
    DEFAULT_HOLD_AFTER,
    HoldAfterOption,
    LevelsOption,
    NodeSelectorOption,
    NoEvictOption,
    read_settings,
)
from berth.model.errors import BadInput, located

if TYPE_CHECKING:
    from berth.model.node_info import NodeInfo
    from berth.simulate.job import TraceJob


class PolicyName(StrEnum):
    BERTH = "berth"
    QUOTA = "quota"
    PRIVATE = "private"


def simulate(
    trace: Annotated[
        str,
        typer.Argument(
            metavar="TRACE",
            help="A CSV with id,submit,duration,gpus, or from `sacct -P` or `berth history`; - is standard input.",
        ),
    ],
    cluster: Annotated[
        list[str], typer.Option(metavar="FILE...", help="Nodes and VirtualClusters, or openb's node list.")
    ],
    # An option takes one value, so the files after the first arrive as arguments.
    more_files: Annotated[list[str] | None, typer.Argument(metavar="[FILE]...", hidden=True)] = None,
    policy: Annotated[
        PolicyName,
        typer.Option(case_sensitive=False, help="Berth's engine, plain GPU counts, or each tenant alone on its cells."),
    ] = PolicyName.BERTH,
    no_borrow: Annotated[bool, typer.Option("--no-borrow", help="Keep each tenant to its guarantees.")] = False,
    checkpoint_every: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How often jobs save their work. By default an evicted job loses it all."
        ),
    ] = None,
    estimates: Annotated[
        bool, typer.Option("--estimates", help="Give each job an expected start on arrival, and measure the error.")
    ] = False,
    hold_after: HoldAfterOption = DEFAULT_HOLD_AFTER,
    no_evict: NoEvictOption = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an HTML page that compares all three policies.")
    ] = None,
    fill: Annotated[
        bool, typer.Option("--fill", help="Measure packing instead: fill the cluster, beside FGD and best fit.")
    ] = False,
    output: OutputOption = Output.TEXT,
    levels: LevelsOption = None,
    node_selector: NodeSelectorOption = "",
) -> None:
    """Replay a trace of jobs on a cluster, and show how each tenant fares."""
    from berth.cli.files import display_name, read_text
    from berth.model.quantity import parse_duration
    from berth.simulate.fleet import load_fleet
    from berth.simulate.matching import with_local_names
    from berth.simulate.policies import PRIVATE, Policy, run_all
    from berth.simulate.summary import job_results, summarise
    from berth.simulate.traces import read_trace
    from berth.simulate.wording import doubts, headline, tenant_table
    from berth.views.simulation import draw_table, progress

    files = [*cluster, *(more_files or ())]
    if fill and (report or no_borrow or policy is not PolicyName.BERTH):
        raise BadInput("--fill has no tenants and no queue; leave out --policy, --no-borrow and --report")
    if fill and (checkpoint_every is not None or no_evict or hold_after != DEFAULT_HOLD_AFTER):
        raise BadInput("--fill neither holds nor evicts; leave out --checkpoint-every, --hold-after and --no-evict")
    if estimates and (fill or policy is not PolicyName.BERTH):
        raise BadInput("only Berth's own replay has estimates; leave out --fill and --policy, or --estimates")
    with located("--checkpoint-every"):
        interval = None if checkpoint_every is None else parse_duration(checkpoint_every)
    if report:
        _check_report(report, inputs=[trace, *files])
    notes: list[str] = []
    settings = read_settings(levels, node_selector, offline=True, evicts=not no_evict, hold_after=hold_after)
    fleet = load_fleet([(display_name(name), read_text(name)) for name in files], settings, notes)
    text = read_text(trace)
    with located(display_name(trace)):
        jobs = with_local_names(read_trace(text, fleet.card, notes), fleet, notes)
    if fill:
        for each in notes:
            note(each)
        _show_fill(list(fleet.nodes.values()), jobs, output)
        return
    fleet = fleet.since(jobs[0].epoch)
    policies = {
        name: PRIVATE if name is PolicyName.PRIVATE else Policy(name.value, not no_borrow) for name in PolicyName
    }
    chosen = policies[policy] = policies[policy]._replace(estimates=estimates)
    notes += doubts(jobs, fleet, chosen)
    for each in notes:
        note(each)

    wanted = list(policies.values()) if report else [chosen, PRIVATE]
    with progress(len(jobs), console(stderr=True)) as advance:
        outcomes = run_all(jobs, fleet, [chosen, *wanted], advance, interval)
    summaries = {one: summarise(jobs, fleet, one, outcomes[one], outcomes[PRIVATE]) for one in wanted}

    if output is Output.JSON:
        print_json({"jobs": job_results(jobs, outcomes[chosen], estimates), "summary": summaries[chosen]})
    else:
        screen = console()
        for line in draw_table(headline(chosen, summaries[chosen]), tenant_table(summaries[chosen])):
            screen.print(line, soft_wrap=True)
    if report:
        from berth.simulate.report import render

        _write(report, render(display_name(Path(trace).name), jobs, outcomes, summaries, notes))


def _show_fill(hosts: "list[NodeInfo]", jobs: "list[TraceJob]", output: Output) -> None:
    from berth.simulate.fill import FIRST_SEED, fill
    from berth.simulate.fill_baselines import POLICIES

    results = {name: fill(hosts, jobs, policy, FIRST_SEED) for name, policy in POLICIES.items()}
    if output is Output.JSON:
        print_json({"allocated": {name: each._asdict() for name, each in results.items()}})
        return
    print("GPUs allocated   at 100% load   at 130% load")
    for name, each in results.items():
        print(f"{name:14} {each.at_100:13.2f}% {each.at_130:13.2f}%")


def _check_report(path: Path, inputs: list[str]) -> None:
    """Check that the report can be written before the replay, which can take minutes."""
    if not find_spec("matplotlib"):
        raise BadInput("--report needs matplotlib; run: pip install 'berth-scheduler[report]'")
    if path.resolve() in {Path(name).resolve() for name in inputs}:
        raise BadInput(f"--report: {path} is one of the inputs; name another file")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise BadInput(f"--report: {path} cannot be written; name a file in a folder that exists and is yours")


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"--report: {path} cannot be written ({error.strerror}); check the path") from None
