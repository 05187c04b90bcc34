import json
import re
import runpy
import sys
from base64 import b64decode
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from berth.cli import app
from tests.build import cell, node, racks, team
from tests.command import berth

EXAMPLES = Path(__file__).parents[2] / "examples"
HEADER = "id,tenant,submit,duration,gpus\n"


@pytest.fixture
def cluster_files(tmp_path):
    (tmp_path / "nodes.json").write_text(json.dumps(racks(2)))
    (tmp_path / "teams.json").write_text(json.dumps([team("a", cell(8)), team("b", cell(8))]))
    return "--cluster", tmp_path / "nodes.json", tmp_path / "teams.json"


@pytest.mark.parametrize(
    ("options", "start", "evictions"),
    [((), 1060, 1), (("--policy", "quota"), 1060, 1), (("--policy", "private"), 1500, 0), (("--no-borrow",), 1500, 0)],
)
def test_json_lists_the_jobs_in_input_order(cluster_files, options, start, evictions):
    trace = HEADER + "01,a,1001,100,8\nown,a,1000,500,8\nhuge,b,1000,1,64\nback,b,1050,10,8\n"
    done = berth("simulate", "-", *cluster_files, *options, "-o", "json", stdin=trace)
    assert (done.returncode, done.stderr) == (0, "")
    result = json.loads(done.stdout)
    first = {"id": "01", "tenant": "a", "submit": 1001, "start": start, "end": start + 100, "evictions": evictions}
    assert result["jobs"][0] == first
    assert [job["start"] for job in result["jobs"][1:]] == [1000, None, 1050]
    assert result["summary"]["tenants"]["b"]["never_ran"] == 1


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ((), [(160, 1160), (150, 160)]),
        (("--checkpoint-every", "1m"), [(160, 1040), (150, 160)]),
        (("--no-evict",), [(0, 1000), (1000, 1010)]),
    ],
)
def test_flags_change_what_an_eviction_costs(cluster_files, options, runs):
    trace = HEADER + "own,a,0,5000,8\nborrower,a,0,1000,8\nback,b,150,10,8\n"
    done = berth("simulate", "-", *cluster_files, *options, "-o", "json", stdin=trace)
    assert [(job["start"], job["end"]) for job in json.loads(done.stdout)["jobs"][1:]] == runs


@pytest.mark.parametrize(("options", "idle"), [((), 8), (("--hold-after", "2h"), 0)])
def test_room_is_held_after_the_time_given_and_the_idle_gpus_are_counted(tmp_path, options, idle):
    (tmp_path / "nodes.json").write_text(json.dumps(racks(2)))
    trace = HEADER + "first,,0,4500,8\ngang,,1,10,16\nsmall,,900,10,8\n"
    arguments = "simulate", "-", "--cluster", tmp_path / "nodes.json", *options
    summary = json.loads(berth(*arguments, "-o", "json", stdin=trace).stdout)["summary"]
    assert summary["idle_while_waiting_gpu_hours"] == idle
    assert f" {idle}.0 GPU-hours stood idle while a job that would fit waited." in berth(*arguments, stdin=trace).stdout


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (("--checkpoint-every", "30"), 2, "--checkpoint-every: '30' is not a duration"),
        (("--checkpoint-every", "0s"), 2, "--checkpoint-every: '0s' will not do"),
        (("--hold-after", "soon"), 2, "--hold-after: 'soon' is not a duration"),
        (("--fill", "--no-evict"), 2, "--fill neither holds nor evicts"),
        (("--policy", "quota", "--no-evict"), 0, "change nothing under quota"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_named(cluster_files, options, status, message):
    done = berth("simulate", "-", *cluster_files, *options, stdin=HEADER + "x,a,0,60,1\n")
    assert done.returncode == status
    assert message in done.stderr


def test_text_names_strangers_and_jobs_that_never_ran(cluster_files):
    done = berth("simulate", "-", *cluster_files, stdin=HEADER + "x,[red]c,0,60,1\ny,a,0,60,99\n")
    assert done.stderr == "berth: note: jobs whose tenant names no virtual cluster can only borrow: 1 of '[red]c'\n"
    assert done.stdout.startswith("berth: 1 of 2 jobs ran, in 1.0m. Those that can never run: 1 of 'a'.")
    assert "\n[red]c " in done.stdout


def test_a_misspelt_kind_is_not_skipped_in_silence(cluster_files, tmp_path):
    (tmp_path / "more.json").write_text(json.dumps(team("c", cell(8)) | {"kind": "VirtualClusters"}))
    done = berth("simulate", "-", *cluster_files, tmp_path / "more.json", stdin=HEADER + "x,a,0,60,1\n")
    assert done.stderr == "berth: note: skipped 1 'VirtualClusters'\n"


def test_bad_input_names_the_file_and_the_row(cluster_files):
    done = berth("simulate", "-", *cluster_files, stdin=HEADER + "x,a,0,60,many\n")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("berth: standard input: row 2: gpus: 'many' is not a number")


@pytest.mark.parametrize("nodes", ["sn,cpu_milli,memory_mib,gpu,model\nn,8000,1024,1,T4\n", json.dumps(node("n", 1))])
def test_openb_shares_fill_a_card_of_any_size(tmp_path, nodes):
    (tmp_path / "nodes").write_text(nodes)
    trace = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time,scheduled_time\n"
    trace += "a,1,1,1,330,0,9,0\nb,1,1,1,670,1,10,1\nc,1,1,1,10,2,9,2\n"
    done = berth("simulate", "-", "--cluster", tmp_path / "nodes", "-o", "json", stdin=trace)
    assert [job["start"] for job in json.loads(done.stdout)["jobs"]] == [0, 1, 9]


@pytest.mark.parametrize("gpus", [1, 99], ids=["runs", "never runs"])
def test_the_report_is_self_contained_and_names_stay_text(cluster_files, tmp_path, gpus):
    name = r"<script>$\x{$ 视觉"
    done = berth(
        "simulate", "-", *cluster_files, "--report", tmp_path / "r.html", stdin=HEADER + f"x,{name},0,1,{gpus}"
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert r"&lt;script&gt;$\x{$ 视觉" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    plots = [b64decode(each.removeprefix("data:image/svg+xml;base64,"), validate=True) for each in sources]
    assert {name, "berth", "quota", "private"} <= set(ElementTree.fromstring(plots[-1]).itertext())


def test_a_report_that_cannot_be_made_is_refused_before_anything_is_read(monkeypatch, tmp_path):
    def refusal(report):
        return str(CliRunner().invoke(app, ["simulate", "t.csv", "--cluster", "c", "--report", report]).exception)

    assert "cannot be written" in refusal(str(tmp_path / "missing" / "r.html"))
    assert "is one of the inputs" in refusal("t.csv")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install 'berth-scheduler[report]'" in refusal(str(tmp_path / "r.html"))


def test_the_example_is_what_its_script_writes_and_all_of_it_runs():
    script = runpy.run_path(str(EXAMPLES / "make_trace.py"))
    trace, cluster = EXAMPLES / "trace.csv", EXAMPLES / "trace-cluster.yaml"
    assert (trace.read_text(), cluster.read_text()) == (script["trace"](), script["cluster"]())
    done = berth("simulate", trace, "--cluster", cluster, "--no-borrow", "-o", "json")
    overall = json.loads(done.stdout)["summary"]["overall"]
    assert (done.stderr, overall["never_ran"], overall["excess_wait"]["worst"]) == ("", 0, 0)
