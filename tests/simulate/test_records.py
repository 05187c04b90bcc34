"""Slurm's accounting and Berth's own history, as traces."""

import csv
import io
import json
import re
from pathlib import Path

import pytest

from berth.model.errors import BadInput
from berth.model.quantity import GIB, MIB
from berth.simulate.job import TraceJob
from berth.simulate.matching import with_local_names
from berth.simulate.traces import read_trace
from tests.build import cell, racks, team
from tests.command import berth
from tests.replays import fleet

ROOT = Path(__file__).parents[2]
SACCT = """JobID|Account|Submit|Elapsed|AllocTRES
7|vision|2025-03-01T10:00:00|1-01:00:00|billing=9,cpu=32,gres/gpu=8,gres/gpumem=80G,mem=1.5T,node=2
7.batch|vision|2025-03-01T10:00:00|1-01:00:00|cpu=32,gres/gpu=8,mem=256G,node=1
8_1|vision|2025-03-01T10:05:00|10:00|cpu=4,gres/gpu:a100=1,gres/gpu=1,mem=500,node=1
9|vision|2025-03-01T10:06:00|00:00:00|
"""
FULL = "JobIDRaw|User|Submit|Eligible|Start|End|TimelimitRaw|AllocTRES|ReqTRES|State\n"
HISTORY = "namespace,name,attempt,team,user,type,devices,submitted,started,ended,outcome,uid,gang,pods,maxRuntime\n"


def as_csv(text):
    out = io.StringIO()
    csv.writer(out).writerows(line.split("|") for line in text.splitlines())
    return out.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        SACCT,
        SACCT.replace("\n", "|\n"),
        as_csv(SACCT).replace("AllocTRES", "Alloc TRES"),
        SACCT.replace("2025-03-01T10:00:00", "45717.4166666667").replace("2025-03-01T10:05:00", "45717.4201388889"),
    ],
    ids=["-P", "-p", "saved again", "a spreadsheet's dates"],
)
def test_sacct_gives_each_job_that_ran_once(text):
    notes = []
    assert undated(read_trace(text, notes=notes), 1740823200) == [
        TraceJob("7", "vision", 0, 90_000, 8, cpu=32_000, memory=1536 * GIB, pods=2, recorded=True),
        TraceJob("8_1", "vision", 300, 600, 1, 0, ("a100",), cpu=4000, memory=500 * MIB, pods=1, recorded=True),
    ]
    assert notes == ["jobs that never started are left out: 1"]


def test_sacct_with_requeues_dependencies_limits_and_running_jobs():
    notes = []
    rows = [
        "1|ann|1000|1000|1000|1500|60|gres/gpu:a100=2,gres/gpu=2|gres/gpu=2|PREEMPTED",
        "1|ann|1500|1620|2000|3000|60|gres/gpu:a100=2,gres/gpu=2|gres/gpu=2|COMPLETED",
        "2|bob|1000|3000|3000|Unknown|UNLIMITED|gres/gpu:h100=1,gres/shard=1|gres/gpu:h100=1|RUNNING",
        "3|bob|1100|Unknown|None|1200|Partition_Limit||gres/gpu=1|CANCELLED by 1234",
        "4|bob|1200|1200|1200|5000|5|gres/gpu=1|gres/gpu=1|CANCELLED by 1234",
    ]
    jobs = read_trace(FULL + "\n".join(rows), notes=notes)
    assert [(j.id, j.user, j.submit, j.duration, j.gpus, j.gpu_types, j.max_runtime) for j in jobs] == [
        ("1", "ann", 0, 1000, 2, (), 3600),
        ("2", "bob", 2000, 2000, 1, ("h100",), 0),
        ("4", "bob", 200, 3800, 1, (), 300),
    ]
    assert all(words in "\n".join(notes) for words in ("never started", "still running", "gres/shard", "cut short"))


def test_sacct_without_gpus_names_the_setting():
    notes = []
    read_trace("JobID|Submit|ElapsedRaw|AllocTRES\n1|0|5|cpu=4,node=1", notes=notes)
    assert "AccountingStorageTRES" in notes[0]


def test_slurms_names_are_matched_to_the_clusters():
    notes, cluster = [], fleet(*racks(1), team("ml-vision", cell(8)))
    text = SACCT.replace("vision", "ML_Vision").replace("gres/gpu=8,", "gres/gpu:h100=8,")
    jobs = with_local_names(read_trace(text), cluster, notes)
    assert [(job.tenant, job.gpu_types) for job in jobs] == [("ml-vision", ("h100",)), ("ml-vision", ())]
    assert notes == ["the cluster has no GPU of these types, so their jobs take any: 'a100'"]


def test_history_gives_each_gang_its_last_attempt():
    def at(minute):
        return f"2027-01-05T08:{minute:02}:00Z"

    rows = [
        f"v,train,1,vision,'@ann,H100,16,{at(0)},{at(1)},{at(5)},evicted,u1,g,2,3600",
        f"v,sweep,1,,bob,H100,0.25,{at(2)},{at(2)},{at(3)},failed,u2,0,1,",
        f"v,sweep,1,,bob,,0,{at(2)},{at(4)},,running,u2,1,1,",
        f"v,slice,1,,bob,TPU v4,8,{at(2)},{at(4)},{at(5)},succeeded,u3,g,2,",
        f"v,train,2,vision,'@ann,H100,16,{at(0)},{at(10)},{at(30)},succeeded,u1,g,2,3600",
    ]
    assert undated(read_trace(HISTORY + "\n".join(rows), card=80 * GIB), 1799136000) == [
        TraceJob("v/sweep", "", 120, 60, 1, 0, ("H100",), 20 * GIB, user="bob", pods=1, recorded=True),
        TraceJob("v/sweep#2", "", 120, 1560, 0, user="bob", pods=1, recorded=True),
        TraceJob("v/train", "vision", 0, 1200, 16, 0, ("H100",), user="@ann", max_runtime=3600, pods=2, recorded=True),
    ]


@pytest.mark.parametrize(
    ("cause", "durations"),
    [
        *((cause, [600]) for cause in ("reclaim", "department", "maintenance", "node-lost")),
        *((cause, [3600, 600]) for cause in ("overtime", "idle", "over-share")),
    ],
)
def test_a_run_that_was_ended_for_its_own_fault_is_replayed_beside_the_next_of_its_name(cause, durations):
    header = "name,devices,submitted,started,ended,outcome,cause\n"
    rows = f"train,8,0,0,3600,evicted,{cause}\ntrain,8,9000,9000,9600,succeeded,"
    assert [job.duration for job in read_trace(header + rows)] == durations


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("JobID|Account|AllocTRES\n1|a|cpu=1", "no column for Submit, Elapsed; add that to sacct's --format"),
        ("JobID|Account|Submit|Elapsed\n1|a|0|10:00", "no column for gpus; give sacct --format="),
        ("JobID    Account\n-------- -------\n1        a\n", "run it again with -P"),
        (SACCT.replace("gres/gpu=1,", "gres/g+,"), "row 4: alloctres: 'gres/g+' is not a resource"),
        (SACCT.replace("|10:00|", "|0.0069|"), "row 4: elapsed: '0.0069' is not a time"),
        (FULL + "3|bob|1100|Unknown|None|None|5||cpu=1|PENDING", "only jobs that never started"),
        (FULL + "3|bob|1|1|9|5|5|cpu=1|cpu=1|FAILED", "row 2: it ends before it starts"),
    ],
)
def test_an_export_that_cannot_be_replayed_says_how_to_make_one(text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read_trace(text)


def test_the_guide_shows_the_real_replay():
    command = "simulate", ROOT / "examples/sacct.txt", "--cluster", ROOT / "examples/trace-cluster.yaml"
    done = berth(*command)
    assert done.returncode == 0
    assert done.stderr + done.stdout.splitlines()[0] in (ROOT / "docs/guides/from-slurm.md").read_text()
    assert all(job["start"] is not None for job in json.loads(berth(*command, "-o", "json").stdout)["jobs"])


def undated(jobs, epoch):
    assert {job.epoch for job in jobs} == {epoch}
    return [job._replace(epoch=0) for job in jobs]
