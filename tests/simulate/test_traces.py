import re

import pytest

from berth.model.errors import BadInput
from berth.model.quantity import GIB, MIB
from berth.simulate.job import TraceJob
from berth.simulate.openb import CARD, read_openb_nodes
from berth.simulate.traces import read_trace

HEADER = "id,tenant,submit,duration,gpus\n"
PLAIN = HEADER + "007,6214e9,1200,90.5,8\nb,vision,0,3600,1\n"
OPENB = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time\n"


def dated(later, earlier):
    return HEADER + f"007,6214e9,{later},90.5,8\nb,vision,{earlier},3600,1\n"


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace(",", " , ").replace("\n", "\r\n"),
        "\ufeffJobs, March\n# id, tenant, submit, duration, gpus\n\n" + PLAIN + ',,,,\n# the,"end\n' + HEADER,
        "# " + PLAIN,
        PLAIN.replace(HEADER, " Job ID,Team,Submit Time,Duration (s),Num GPUs\n").replace(",8", ",8.0"),
        PLAIN.replace("1200", '"1,200.0"').replace("3600", "1:00:00"),
        PLAIN.replace("submit", "submit_min").replace("1200", "20").replace("3600", "1h"),
        dated("2025-03-31 00:20:00", "2025-03-31"),
        dated("2025-03-31T02:20:00+02:00", "2025-03-31T00:00:00Z"),
        dated("3/31/2025 12:20 AM", "3/31/2025 12:00 AM"),
        dated("01.04.2025 0:10", "31.03.2025 23:50"),
        dated("1 Apr 2025 00:10", '"March 31, 2025 23:50"'),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(text):
    jobs = [job._replace(epoch=0) for job in read_trace(text)]
    assert jobs == [TraceJob("007", "6214e9", 1200, 90.5, 8), TraceJob("b", "vision", 0, 3600, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no header"),
        (HEADER, "a header but no job"),
        ("id,tenant,submit,gpus\na,t,0,1", "row 1: the header has no column for duration"),
        (HEADER.strip() + ",priorty\na,t,0,1,1,1", "did you mean 'priority'?"),
        (HEADER.strip() + ",GPUs\na,t,0,1,1,1", "two columns are called gpus"),
        (PLAIN + "\nb,t,0,1,1", "row 5: id: 'b' is in row 3 too"),
        (PLAIN + "c,t,-1,1,1", "row 4: submit: '-1' is below 0"),
        (PLAIN + "c,t,0,nan,1", "row 4: duration: 'nan' is not a number"),
        (PLAIN + "c,t,0,1e999,1", "row 4: duration: '1e999' is past the limit"),
        (PLAIN + "c,t,0,1,1e9", "row 4: gpus: '1e9' is past the limit of 1,000,000"),
        (PLAIN + "c,t,0,1,0.5", "row 4: gpus: '0.5' is not a whole number"),
        (PLAIN + "c,t,0", "row 4: duration: it is empty"),
        (PLAIN + "c,t,0,1,5,1", "row 4: it has 6 cells"),
        (PLAIN + 'c,"t,0,1,1\nd,t,0,1,1', "row 4: a quoted cell does not end"),
        (PLAIN + "c,\x1b[2J,0,1,1", r"row 4: tenant: '\x1b[2J' is not a name"),
        (PLAIN + "Total,,1200,3690.5,9", "row 4: this looks like a row of totals"),
        (HEADER + 'a,t,"1,200",1,1', "row 2: submit: '1,200' may be in thousands or have decimals"),
        (dated("01/02/2025", "01/03/2025"), "may have the day or the month first"),
        (dated("2025-02-30", "2025-03-01"), "row 2: submit: '2025-02-30' is not a date"),
        (dated("2025-03-01", "60"), "row 3: submit: '60' is not a date"),
        (dated("2025-03-01 10:00Z", "2025-03-01 10:00"), "has a time zone"),
        (dated("45747.0138889", "45747"), "row 2: submit: '45747.0138889' may be seconds, or a spreadsheet's number"),
        ("id,submit_days,duration,gpus\na,45747,0.25,1", "row 2: duration: '0.25' may be seconds, or a spreadsheet's"),
        (HEADER.strip() + ",gpu_memory\na,t,0,1,1,20", "row 2: gpu_memory: '20' is under 1 MiB"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_row(text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read_trace(text)


def test_optional_columns():
    text = "id;tenant;submit;duration;gpus;priority;GPU type;gpu_memory;cpu;memory (GiB);user\n"
    assert read_trace(text + "#1;;0;1;0;-5;H100|A100;1,5 GiB;500m;16;ann\nb;t;0;1;2;;;;1,5;512Mi;") == [
        TraceJob("#1", "", 0, 1, 1, -5, ("H100", "A100"), 1536 * MIB, 500, 16 * GIB, "ann"),
        TraceJob("b", "t", 0, 1, 2, cpu=1500, memory=512 * MIB),
    ]


def test_the_tenant_is_optional_and_a_time_limit_is_read():
    jobs = read_trace("id,submit,duration,gpus,max_runtime\na,0,1,1,2h\nb,0,1,1,\n")
    assert jobs == [TraceJob("a", "", 0, 1, 1, max_runtime=7200), TraceJob("b", "", 0, 1, 1)]


@pytest.mark.parametrize(("column", "apart"), [("submit (days)", 21_600), ("submit_s", 0.25)])
def test_a_unit_in_the_header_settles_a_spreadsheets_date(column, apart):
    first, second = read_trace(f"id,{column},duration,gpus\na,45747,60,1\nb,45747.25,60,1\n")
    assert second.submit - first.submit == apart


def test_a_column_that_looks_like_a_resource_is_read_or_noted():
    notes = []
    header = "id,submit,duration,nvidia.com/gpu,Requested CPUs,mem_request_gib,cores,VRAM,gpus_per_node,score,program\n"
    assert read_trace(header + "a,0,1,2,4,8,9,9,9,9,9", notes=notes) == [
        TraceJob("a", "", 0, 1, 2, cpu=4000, memory=8 * GIB)
    ]
    assert notes == ["these columns are not read, though they look like resources: 'cores', 'gpus_per_node', 'vram'"]


def test_openb_shares_are_parts_of_a_card():
    text = OPENB + "a,6000,1024,1,460,T4|T4,10,100,30\nb,500,0,2,1000,,10,100,\n"
    assert read_trace(text, card=1000 * MIB) == [
        TraceJob("a", "", 10, 70, 1, 0, ("T4",), 460 * MIB, 6000, GIB),
        TraceJob("b", "", 10, 90, 2, cpu=500),
    ]


def test_philly(data):
    jobs = read_trace((data / "philly/philly.csv").read_text())
    assert (len(jobs), min(job.submit for job in jobs)) == (82_247, 0)
    assert sum(job.tenant == "6214e9" for job in jobs) == 41_226
    assert jobs[0].submit - jobs[1].submit == 48 * 60 + 52


def test_helios(data):
    jobs = read_trace((data / "helios/helios_venus_2vc_sept.csv").read_text())
    assert (len(jobs), jobs[0]) == (1867, TraceJob("765563", "vcvGl", 5835, 24, 128, user="uH3om"))


def test_openb(data):
    hosts = read_openb_nodes((data / "openb/openb_node_list_gpu_node.csv").read_text())
    assert (len(hosts), sum(len(host.devices.gpus) for host in hosts)) == (1213, 6212)
    jobs = read_trace((data / "openb/openb_pod_list_default.csv").read_text())
    assert (len(jobs), sum(0 < job.gpu_memory < CARD for job in jobs)) == (8152, 3078)
    assert not any(job.duration for job in read_trace((data / "openb/openb_pod_list_multigpu20.csv").read_text()))


def test_an_accent_stored_as_a_separate_character_names_the_same_tenant():
    jobs = read_trace(HEADER + "a,caf\u00e9,0,1,1\nb,cafe\u0301,0,1,1\n")
    assert {job.tenant for job in jobs} == {"caf\u00e9"}
