"""One self-contained page that puts the policies side by side."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from berth.simulate import plots
from berth.simulate.job import TraceJob
from berth.simulate.policies import PRIVATE, Policy
from berth.simulate.replay import Outcome
from berth.simulate.summary import Summary
from berth.simulate.wording import COLUMNS, duration, headline, row, tenant_table


class _Plot(NamedTuple):
    title: str
    caption: str
    svg: bytes

    @property
    def source(self) -> str:
        return "data:image/svg+xml;base64," + b64encode(self.svg).decode()


def render(
    trace: str,
    jobs: Sequence[TraceJob],
    outcomes: Mapping[Policy, Sequence[Outcome]],
    summaries: Mapping[Policy, Summary],
    notes: Sequence[str],
) -> str:
    templates = Environment(loader=PackageLoader("berth.simulate", ""), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("report.html").render(
        trace=trace,
        summary=summaries[PRIVATE],
        notes=notes,
        most_tenants=plots.MOST_TENANTS,
        overview=[["policy", *COLUMNS], *(row(str(policy), each.overall) for policy, each in summaries.items())],
        plots=_plots(jobs, {policy: outcomes[policy] for policy in summaries}, summaries),
        policies=[(headline(policy, each), tenant_table(each)) for policy, each in summaries.items()],
    )


def _plots(
    jobs: Sequence[TraceJob], outcomes: Mapping[Policy, Sequence[Outcome]], summaries: Mapping[Policy, Summary]
) -> Iterator[_Plot]:
    shared = {policy: summary for policy, summary in summaries.items() if policy != PRIVATE}
    yield _Plot("Jobs started within a given wait", "Higher is better.", plots.waits(jobs, outcomes))
    yield _Plot(
        "GPUs allocated",
        "The dotted line is the whole cluster.",
        plots.allocation(jobs, outcomes, list(summaries.values())),
    )
    yield _Plot(
        "Mean wait",
        "From submit to the start of the run that finished, less the work that checkpoints had saved.",
        plots.by_tenant(summaries, lambda f: f.wait.mean if f.wait else None, duration),
    )
    yield _Plot(
        "Mean excess wait",
        "Below zero, the tenant gains by sharing the cluster.",
        plots.by_tenant(shared, lambda f: f.excess_wait.mean if f.excess_wait else None, duration),
    )
    yield _Plot(
        "Worst excess wait",
        "The most that sharing cost any one job.",
        plots.by_tenant(shared, lambda f: f.excess_wait.worst if f.excess_wait else None, duration),
    )
    yield _Plot(
        "GPU-hours lost to evictions",
        "An evicted job starts again from its last checkpoint, or else from the beginning.",
        plots.by_tenant(summaries, lambda f: f.lost_gpu_hours, "{:,.1f}".format),
    )
