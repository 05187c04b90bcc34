"""Writes trace.csv and trace-cluster.yaml: a week of three teams' jobs on sixteen nodes."""

import random
from pathlib import Path
from typing import NamedTuple

HOUR = 3600
WEEK = 7 * 24 * HOUR
SUBBLOCKS, NODES_PER_SUBBLOCK = 4, 4


class Team(NamedTuple):
    name: str
    guarantee: str
    bursts: int
    jobs_per_burst: int
    gpus: tuple[int, ...]
    median_hours: float


TEAMS = (
    Team("language", "{gpuType: H100, gpus: 32, within: subblock, count: 2}", 20, 2, (8, 16, 16, 32), 5),
    Team("speech", "{gpuType: H100, gpus: 8, within: node, count: 4}", 24, 6, (1, 2, 4, 8), 3),
    Team("vision", "{gpuType: H100, gpus: 32, within: subblock}", 12, 30, (1, 1, 1, 2, 4), 2.5),
)


def trace() -> str:
    rng = random.Random(1)
    jobs = []
    for team in TEAMS:
        for _ in range(team.bursts):
            began = rng.uniform(0, WEEK)
            for _ in range(team.jobs_per_burst):
                duration = team.median_hours * HOUR * rng.lognormvariate(0, 0.7)
                jobs.append((round(began + rng.uniform(0, HOUR)), team.name, round(duration), rng.choice(team.gpus)))
    rows = (f"job-{n},{name},{submit},{length},{gpus}\n" for n, (submit, name, length, gpus) in enumerate(sorted(jobs)))
    return "id,tenant,submit,duration,gpus\n" + "".join(rows)


def cluster() -> str:
    text = """\
# Sixteen nodes of eight H100s in four sub-blocks, all promised to three teams. Written by make_trace.py.
apiVersion: v1
kind: NodeList
items:
  - metadata:
      name: h100-a0-0
      labels: &a0
        cloud.google.com/gce-topology-block: a
        cloud.google.com/gce-topology-subblock: a0
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
        nvidia.com/gpu.memory: "81559"
    status: &h100
      allocatable: {cpu: "192", memory: 1792Gi, nvidia.com/gpu: "8"}
"""
    for number in range(1, SUBBLOCKS * NODES_PER_SUBBLOCK):
        subblock, node = divmod(number, NODES_PER_SUBBLOCK)
        name = f"a{subblock}"
        labels = f"*{name}" if node else f"&{name} {{<<: *a0, cloud.google.com/gce-topology-subblock: {name}}}"
        text += f"  - {{metadata: {{name: h100-{name}-{node}, labels: {labels}}}, status: *h100}}\n"
    for team in TEAMS:
        text += f"""\
---
apiVersion: berth.dev/v1alpha1
kind: VirtualCluster
metadata: {{name: {team.name}}}
spec:
  namespaces: [{team.name}]
  guarantees:
    - {team.guarantee}
"""
    return text


if __name__ == "__main__":
    Path(__file__).with_name("trace.csv").write_text(trace())
    Path(__file__).with_name("trace-cluster.yaml").write_text(cluster())
