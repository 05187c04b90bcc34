import asyncio

import msgspec
from yarl import URL

from berth.cache.status.detail import detail_of
from berth.cache.status.summary import summarise
from berth.dashboard.pages import calendar
from berth.dashboard.visit import Visit
from berth.engine.forecast.starts import finish
from berth.model.quantity import format_time
from berth.translate.status.cluster_detail import Detail
from berth.translate.status.cluster_summary import Overview, Summary
from tests.build import cell, team
from tests.world import World, fleet


def drawn(summary, detail, now):
    return asyncio.run(calendar.show(Visit(URL("/calendar"), now, None, "", Overview("a", summary, detail), None, ())))


def test_it_has_the_problems_of_bookings_and_no_others():
    world = World(*fleet(1))
    tomorrow = format_time(world.now + 86400)
    world.apply(team("booked", cell(8, **{"from": tomorrow})))
    world.apply(
        team("begun", cell(8, gpuType="A100", until=tomorrow), cell(8, gpuType="L4")),
        team("later", cell(16, "block", **{"from": tomorrow})),
        team("undated", cell(8)),
    )
    finish(world.cluster.forecast())
    summary = summarise(world.cluster)
    assert tomorrow in summary.virtual_clusters[-1].problems[0]  # It names the booking that is in its way.

    values = drawn(summary, detail_of(world.cluster), world.now)
    assert [(name, problem.partition(" is short")[0]) for name, problem in values["shortfalls"]] == [
        ("begun", f"8 A100 until {tomorrow}"),
        ("later", f"at {tomorrow}, 16 H100 within block from {tomorrow}"),
    ]
    assert {each.title for each, _ in values["bookings"]} == {"8 A100", "8 H100", "16 H100 within block"}


def test_what_an_older_scheduler_wrote_is_drawn():
    stored = """{
        "bookings": [{"team": "a", "title": "8 H100", "count": 1, "start": 3600.0, "end": null}],
        "maintenance": [
            {"name": "w", "selector": [["pool", "a"]], "start": 60.0, "duration": 600, "every": 86400, "nodes": 4}
        ]
    }"""
    values = drawn(Summary(), msgspec.json.decode(stored, type=Detail), now=0)
    [(window, opens, spans)] = values["windows"]
    assert (window.selector, window.nodes, opens, len(spans)) == ((("pool", "a"),), 4, 60, 7)
    assert (len(values["bookings"]), values["shortfalls"]) == (1, [])
