"""Short ways to write traces, and to replay them."""

import json
import random

from berth.simulate.fleet import load_fleet
from berth.simulate.job import TraceJob
from berth.simulate.policies import PRIVATE, Policy, run
from berth.translate.objects.settings import Settings
from tests.build import cell, racks, team

BERTH, QUOTA = Policy("berth"), Policy("quota")
WITHOUT_BORROWING = [PRIVATE, Policy("berth", False), Policy("quota", False)]
ALL = [BERTH, QUOTA, *WITHOUT_BORROWING]
TWO_TEAMS = (*racks(2), team("a", cell(8)), team("b", cell(8)))


def fleet(*manifests, notes=None, **settings):
    files = [("cluster.json", json.dumps(manifests))]
    return load_fleet(files, Settings(offline=True, **settings), [] if notes is None else notes)


def trace(*rows):
    """Each row is tenant, submit, duration, GPUs and so on."""
    return [TraceJob(str(number), *row) for number, row in enumerate(rows)]


def starts(jobs, cluster, policy):
    return [outcome.run and outcome.run.start for outcome in run(jobs, cluster, policy)]


def busy_trace(seed):
    rng = random.Random(seed)
    sizes = (1, 1, 2, 3, 4, 8, 16)
    return trace(*((rng.choice("ab"), rng.randrange(9000), rng.randrange(2000), rng.choice(sizes)) for _ in range(80)))
