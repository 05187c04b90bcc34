"""The pace of forecasts, on a clock that only work and sleep move."""

import asyncio
from types import SimpleNamespace

import pytest

from berth.scheduler import forecaster


@pytest.mark.parametrize("seconds", [1, 20, 60])
def test_an_idle_scheduler_spends_at_most_a_fifth_of_its_time_on_forecasts(monkeypatch, seconds):
    clock = SimpleNamespace(now=0, began=[])

    async def sleep(delay):
        clock.now += delay

    def forecast(_notice):
        clock.began.append(clock.now)
        if len(clock.began) == 2:
            raise asyncio.CancelledError
        clock.now += seconds
        yield

    monkeypatch.setattr(forecaster, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(forecaster, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    cluster = SimpleNamespace(forecast=forecast, estimates=SimpleNamespace(lacks_any=lambda: True))
    with pytest.raises(asyncio.CancelledError):
        forecaster.Forecaster(cluster, 0, lambda: True, lambda: False).run().send(None)
    assert clock.began[1] - clock.began[0] == pytest.approx(5 * seconds, abs=0.5)
