"""The report's plots, as SVG. Each policy has one colour throughout."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from berth.simulate.job import TraceJob
from berth.simulate.policies import Policy
from berth.simulate.replay import Outcome
from berth.simulate.summary import HOUR, Figures, Summary
from berth.simulate.wording import duration, tenant_title

MOST_TENANTS = 20

_COLOURS = {"berth": "#0072b2", "quota": "#e69f00", "private": "#8a8f98"}
_STEPS = 200
_LONGEST_LABEL = 24
_WAIT_TICKS = {"0": 0, "1m": 60, "10m": 600, "1h": HOUR, "6h": 6 * HOUR, "1d": 24 * HOUR, "7d": 168 * HOUR}


def svg(draw: Callable[[Axes], None], height: float = 3.4) -> bytes:
    # Text is left for the browser to set, which has fonts for more scripts than matplotlib has.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "berth"}), warnings.catch_warnings():
        matplotlib.rcParams["text.parse_math"] = False
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((5.8, height), layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside upper center", ncols=3, frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return picture.getvalue()


def by_tenant(
    summaries: Mapping[Policy, Summary], value: Callable[[Figures], float | None], label: Callable[[float], str]
) -> bytes:
    """Bars for the tenants with the most jobs."""
    tenants = next(iter(summaries.values())).tenants
    names = sorted(sorted(tenants, key=lambda name: -tenants[name].jobs)[:MOST_TENANTS])
    thickness = 0.8 / len(summaries)

    def draw(axes: Axes) -> None:
        for position, (policy, summary) in enumerate(summaries.items()):
            values = [value(summary.tenants[name]) for name in names]
            places = np.arange(len(names)) - 0.4 + thickness * (position + 0.5)
            bars = axes.barh(
                places, [v or 0 for v in values], thickness, color=_COLOURS[policy.name], label=str(policy)
            )
            axes.bar_label(bars, ["none ran" if v is None else label(v) for v in values], padding=3, fontsize=8)
        axes.set_yticks(range(len(names)), [_shortened(tenant_title(name)) for name in names])
        axes.invert_yaxis()
        low, high = axes.dataLim.intervalx
        margin = 0.18 * ((high - low) or 1)
        axes.set_xlim(low - margin if low < 0 else 0, high + margin)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["left", "bottom"]].set_visible(False)

    return svg(draw, height=1 + 0.55 * len(names))


def waits(jobs: Sequence[TraceJob], outcomes: Mapping[Policy, Sequence[Outcome]]) -> bytes:
    def draw(axes: Axes) -> None:
        waited = {
            policy: np.sort([each.wait(job) or 0 for job, each in zip(jobs, its, strict=True) if each.run])
            for policy, its in outcomes.items()
        }
        longest = max([HOUR, *(each[-1] for each in waited.values() if len(each))])
        times = np.append(np.linspace(0, 59, 30), np.geomspace(60, 1.2 * longest, _STEPS))
        for policy, each in waited.items():
            started = 100 * np.searchsorted(each, times, side="right") / len(jobs)
            axes.plot(times, started, color=_COLOURS[policy.name], label=str(policy))
        axes.set_xscale("symlog", linthresh=60, linscale=0.4)
        axes.set_xticks(list(_WAIT_TICKS.values()), list(_WAIT_TICKS))
        axes.set(xlim=(0, times[-1]), ylim=(0, 102), xlabel="wait", ylabel="% of jobs")

    return svg(draw)


def allocation(
    jobs: Sequence[TraceJob], outcomes: Mapping[Policy, Sequence[Outcome]], summaries: Sequence[Summary]
) -> bytes:
    first, seconds = min(job.submit for job in jobs), max(1, *(summary.seconds for summary in summaries))
    edges = np.linspace(0, seconds, _STEPS + 1)

    def draw(axes: Axes) -> None:
        for policy, its in outcomes.items():
            runs = [run for each in its for run in (*each.lost, each.run) if run]
            changes = sorted(
                [(0.0, 0.0), *((r.start - first, r.gpus) for r in runs), *((r.end - first, -r.gpus) for r in runs)]
            )
            times, steps = np.array(changes).T
            gpu_seconds = np.append(0, np.cumsum(np.cumsum(steps)[:-1] * np.diff(times)))
            held = np.diff(np.interp(edges, times, gpu_seconds)) / np.diff(edges)
            axes.plot((edges[1:] + edges[:-1]) / 2, held, color=_COLOURS[policy.name], label=str(policy), linewidth=1.2)
        axes.axhline(summaries[0].overall.gpus, color="black", linewidth=0.8, linestyle=":")
        ticks = np.linspace(0, seconds, 5)
        axes.set_xticks(ticks, list(map(duration, ticks)))
        axes.set(xlim=(0, seconds), ylim=(0, None), xlabel="time since the first job", ylabel="GPUs")

    return svg(draw)


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 7]}…{name[-6:]}"
