"""What every command's output has in common."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from berth.cache.status.summary import summarise
from berth.cli.status import status
from tests.build import cell, job, node, pod, team
from tests.command import berth
from tests.world import World, fleet

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_no_color_takes_the_colours_out_of_a_terminal(monkeypatch):
    def colours(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        drawn = berth("plan", EXAMPLES / "cluster.yaml", EXAMPLES / "jobs.yaml").stdout
        assert "pods placed" in drawn
        return re.findall(r"\x1b\[3[0-7]m", drawn)

    monkeypatch.delenv("NO_COLOR", raising=False)
    assert colours(FORCE_COLOR="1", TERM="xterm")
    assert not colours(NO_COLOR="1")


def test_status_keeps_each_row_on_one_line_however_narrow_the_screen(monkeypatch, capsys):
    summary = summarise(World(*fleet(2), team("vision", cell(8))).cluster)

    async def read_overview(*_, **__):
        return SimpleNamespace(leader="leader", summary=summary)

    monkeypatch.setattr("berth.client.overview.read_overview", read_overview)
    monkeypatch.setattr("berth.cli.status.in_namespace", lambda *given: asyncio.run(given[-1](None, "vision")))
    monkeypatch.setenv("COLUMNS", "60")
    with pytest.raises(typer.Exit):
        status()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["(unpromised)", summary.types[0].model, "8"] in rows


HOSTILE = "x\x1b]0;title\x1b[2J\x9b\u202e"
SHOWN = r"x\x1b]0;title\x1b[2J\x9b\u202e"


@pytest.mark.parametrize("colours", ["", "1"])
def test_plan_escapes_control_characters_but_keeps_its_own_colours(colours, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", colours) if colours else monkeypatch.delenv("FORCE_COLOR", raising=False)
    waits = pod("waits", 1, spec={"nodeSelector": {"pool": HOSTILE}})
    manifests = json.dumps([node("n", at=f"{HOSTILE}/a"), node("m", at="b/b"), pod("runs", 1), waits])

    drawn = berth("plan", "-", stdin=manifests).stdout
    text, styles = re.subn(r"\x1b\[[0-9;]*m", "", drawn)
    assert bool(styles) == bool(colours)
    assert f"nodeSelector pool={SHOWN}" in text
    assert text.replace("\n", "").isprintable()

    as_json = berth("plan", "-", "-o", "json", stdin=manifests).stdout
    assert as_json.strip().isprintable()
    assert HOSTILE in json.loads(as_json)["pods"][1]["reason"]


def test_errors_escape_control_characters(tmp_path):
    assert SHOWN in berth("plan", tmp_path / HOSTILE).stderr


def test_a_name_cannot_add_a_row_to_a_table(stub_api):
    stub_api.objects = [job(f"{HOSTILE}\nforged", 2)]
    _, row = berth("list").stdout.splitlines()
    assert rf"{SHOWN}\nforged" in row
