"""What every command's output has in common."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer

from berth.cache.summarise import summarise
from berth.cli.status import status
from tests.build import cell, team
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
