"""Sentences that a user acts on: suggested commands, evictions, holds and missing guarantees."""

from pathlib import Path

import pytest
from msgspec import structs

from berth.cache.status.detail import detail_of
from berth.cache.status.summary import summarise
from berth.cli.hints import Hints
from berth.client.explain import eviction_note
from berth.client.job_fit import guarantee_advice
from berth.client.job_request import Devices, Order
from berth.model.reasons import CellsLent, Holding
from berth.translate.status.cluster_summary import Overview
from berth.translate.status.last_lines import LastLines
from berth.translate.status.workload_report import Explanation, State
from berth.translate.status.workload_state import reports_of
from berth.views.explain import draw_explanation
from tests.build import cell, team
from tests.client.test_reports import job, pod
from tests.world import World, fleet

GIVEN = "--context 'my cluster' --kubeconfig /k"


def explanation(**changes):
    train = job("train")
    (report,) = reports_of([train], [pod(train, 0), pod(train, 1)], {})
    return Explanation(**structs.asdict(report) | changes, notes=[])


@pytest.mark.parametrize(
    ("message", "completed"),
    [
        ("see `berth explain a`, or add -f", f"see `berth explain a -n ns {GIVEN}`, or add -f"),
        ("`berth list` and `berth doctor`", f"`berth list -n ns {GIVEN}` and `berth doctor {GIVEN}`"),
        ("use `kubectl delete jobset/a`", f"use `kubectl delete jobset/a -n ns {GIVEN}`"),
        ("run: kubectl patch job a -n b -p '{}'", f"run: kubectl patch job a -n b -p '{{}}' {GIVEN}"),
        ("see `kubectl config get-contexts`", "see `kubectl config get-contexts --kubeconfig /k`"),
        ("it needs `berth webhook`, as kubectl does", "it needs `berth webhook`, as kubectl does"),
    ],
)
def test_a_suggested_command_keeps_the_flags_that_were_given(message, completed):
    assert Hints(Path("/k"), "my cluster", "ns").complete(message) == completed
    assert Hints().complete(message) == message


def test_explain_suggests_logs_in_the_jobs_namespace():
    lines = LastLines(**dict.fromkeys(LastLines.__struct_fields__, ""))
    parts = draw_explanation(explanation(last_lines=[lines]), 0, Hints(None, "c", "ns").complete)
    assert any("`berth logs train --previous -n ns --context c`" in str(part) for part in parts)


@pytest.mark.parametrize(
    ("kind", "state", "note"),
    [
        ("Job", State.RUNNING, "An earlier attempt was evicted: it was borrowing."),
        ("Job", State.SUCCEEDED, "An earlier attempt was evicted: it was borrowing."),
        ("Job", State.WAITING, "It has been evicted. It was borrowing."),
        ("Pod", State.RUNNING, "It has been evicted. It was borrowing."),
    ],
)
def test_an_eviction_is_of_an_earlier_attempt_once_the_job_has_started_again(kind, state, note):
    assert eviction_note(explanation(kind=kind, state=state), "It was borrowing.") == note


def test_a_hold_gives_its_time_as_a_limit_on_the_work_in_its_way():
    assert str(Holding(CellsLent(), ("n",), 60)).endswith("until 1970-01-01T00:01:00Z at most, and may end sooner.")
    assert str(Holding(CellsLent(), ("n",), None)).endswith("as the work there ends.")


@pytest.mark.parametrize(
    ("namespace", "cause"),
    [
        ("owners", None),
        ("interns", "no devices are guaranteed to interns now"),
        ("short", "no devices are guaranteed to short now"),
        ("guests", "guests is in no virtual cluster"),
    ],
)
def test_submit_warns_of_guaranteed_capacity_just_when_the_job_then_waits_for_a_guarantee(namespace, cause):
    world = World(*fleet(2), team("owners", cell(8)), team("interns"), team("short", cell(64)))
    overview = Overview("leader", summarise(world.cluster), detail_of(world.cluster))
    notes = guarantee_advice(Order("t", "x", [], Devices(1, 1, None), {}), namespace, overview)
    assert [note.partition(", so this will wait")[0] for note in notes] == [cause] * bool(cause)

    world.submit("t", namespace=namespace, capacity="guaranteed")
    assert world.runs("t") == (cause is None)
    if namespace in ("interns", "short"):
        assert f"{namespace} has no guaranteed devices now. To borrow" in world.why("t")
