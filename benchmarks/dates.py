"""How good start estimates are, and what a booking costs, in replays.

Without --folder the week is generated, as in benchmarks.weeks. --philly needs BERTH_TEST_DATA.
"""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from statistics import fmean

from benchmarks.harness import print_table
from benchmarks.philly import philly_fleet, philly_jobs
from benchmarks.weeks import DAY, LOADS, generated_fleet, generated_week, read_folder
from berth.model.tenant import Guarantee, Tenant
from berth.simulate.estimates import accuracy_of
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.policies import Policy, run
from berth.simulate.replay import Outcome
from berth.simulate.summary import HOUR

PARTS = "booking", "unknown", "stated"
BOOKED = 256
DATES = 3 * DAY, 4 * DAY, 5 * DAY, 6 * DAY
BEFORE = 12 * HOUR
ERRORS = "Replay", "Jobs that waited", "Median error", "Baseline's", "p90", "Baseline's", "Exact", "Past their latest"


def errors(title: str, jobs: Sequence[TraceJob], fleet: Fleet) -> list[str]:
    found = accuracy_of(jobs, run(jobs, fleet, Policy("berth", estimates=True)))
    if not found:
        return [title, "0", *"-" * (len(ERRORS) - 2)]
    own, plain = found.error, found.baseline_error
    minutes = (f"{each / 60:,.1f} min" for each in (own.median, plain.median, own.p90, plain.p90))
    return [title, f"{found.jobs:,}", *minutes, f"{found.exact:,}", f"{found.past_latest} of {found.with_latest}"]


def booking(jobs: Sequence[TraceJob], fleet: Fleet, date: int) -> tuple[float, float, float]:
    """How late its gang starts, and the part of the cluster that idles before it, with it and without.

    The largest team's guarantee ends at the date, and the booking has its devices for a day.
    """
    jobs = [job for job in jobs if job.submit <= date]
    largest = max(fleet.tenants.values(), key=lambda tenant: sum(cell.gpus for cell in tenant.cells))
    ending = replace(largest, cells=tuple(replace(cell, end=date) for cell in largest.cells))
    without = replace(fleet, tenants={**fleet.tenants, largest.name: ending})
    cell = Guarantee("booking", BOOKED, level="block", start=date, end=date + DAY)
    booked = replace(without, tenants={**without.tenants, "booking": Tenant("booking", (cell,))})
    *outcomes, big = run([*jobs, TraceJob("big", "booking", date, DAY, BOOKED)], booked, Policy("berth"))
    return big.first_start - date, _idle(outcomes, fleet, date), _idle(run(jobs, without, Policy("berth")), fleet, date)


def bookings(title: str, jobs: Sequence[TraceJob], fleet: Fleet) -> list[str]:
    late, idle, plain = zip(*(booking(jobs, fleet, date) for date in DATES), strict=True)
    differences = ", ".join(f"{100 * (one - other):+.1f}" for one, other in zip(idle, plain, strict=True))
    return [title, f"{max(late):,.0f} s", f"{fmean(idle):.1%}", f"{fmean(plain):.1%}", differences]


def _idle(outcomes: Sequence[Outcome], fleet: Fleet, date: int) -> float:
    runs = (each for outcome in outcomes for each in (*outcome.lost, outcome.run) if each)
    busy = sum(each.gpus * max(0, min(each.end, date) - max(each.start, date - BEFORE)) for each in runs)
    return 1 - busy / (fleet.gpus * BEFORE)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, help="replay this folder's cluster and its last week")
    parser.add_argument("--philly", action="store_true", help="replay Philly at a quarter of its size instead")
    parser.add_argument("--jobs", type=int, help="replay only the earliest so many")
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    options = parser.parse_args(arguments)
    if options.philly:
        data = Path(os.environ["BERTH_TEST_DATA"])
        row = errors("Philly", philly_jobs(data, options.jobs), philly_fleet(data, Fraction(1, 4)))
        print_table("Start estimates", ERRORS, [row])
        return
    if options.folder:
        fleets, weeks = read_folder(options.folder)
        week = weeks[max(weeks)][0]
    else:
        fleets = {"shaped": generated_fleet(shaped=True), "unshaped": generated_fleet(shaped=False)}
        week = generated_week(LOADS[-1], seed=0)
    jobs = week[: options.jobs]
    if "booking" in options.parts:
        columns = "Guarantees", "Latest by", "Idle in the 12 h before", "Without it", "Difference at each date"
        rows = [bookings(name, jobs, fleet) for name, fleet in fleets.items()]
        print_table(f"A booking of {BOOKED} GPUs in one block, at each of {len(DATES)} dates", columns, rows)
    kinds = {"unknown": jobs, "stated": [job._replace(max_runtime=max(1, round(job.duration))) for job in jobs]}
    for kind in filter(options.parts.__contains__, kinds):
        print_table(f"Lengths {kind}", ERRORS, [errors(name, kinds[kind], fleet) for name, fleet in fleets.items()])


if __name__ == "__main__":
    main()
