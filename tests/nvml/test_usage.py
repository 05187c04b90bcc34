import asyncio
import os
from contextlib import aclosing

import pytest

from berth.model.node_info import Device
from berth.model.quantity import GIB, MIB
from berth.nvml import usage
from berth.nvml.discovery import discover
from berth.nvml.usage import CardUsage
from tests.fake_nvml.machines import gpu, hgx_h100

ONE, OTHER = os.getpid(), os.getppid()


def sample():
    async def first():
        async with aclosing(usage.follow_usage()) as samples:
            return list((await anext(samples)).values())

    return asyncio.run(first())


@pytest.fixture(autouse=True)
def quick_pulse(monkeypatch):
    monkeypatch.setattr(usage, "SAMPLE_SECONDS", 0.01)


def test_a_cards_memory_leaves_out_what_the_driver_reserves_and_it_is_still_of_its_type(nvml):
    nvml([gpu(0, "NVIDIA L4", 23034 * MIB, reserved=470 * MIB)])
    (card,) = discover().cards
    assert (card.memory, card.reserved) == (22564 * MIB, 470 * MIB)
    assert Device(card.model, card.memory).is_type("L4-24GB")


def test_a_driver_that_does_not_say_what_it_reserves_gives_its_total(nvml):
    nvml(hgx_h100(1), missing=["nvmlDeviceGetMemoryInfo_v2"])
    assert discover().cards[0].memory == 80 * GIB


def test_each_process_counts_once_whether_it_computes_or_draws(nvml):
    both, drawing = {"pid": ONE, "memory": GIB, "type": "C+G", "sm": 40}, {"pid": OTHER, "memory": MIB, "type": "G"}
    fake = nvml(hgx_h100(3, reserved=550 * MIB))
    fake.change(0, processes=[both, drawing])
    fake.lose(2)
    assert sample() == [CardUsage({ONE: GIB, OTHER: MIB}, {ONE: 40}, 40), CardUsage({}, {}, 0)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"unlisted": GIB}, CardUsage(None, {}, 0)),
        ({"processes": [{"pid": ONE, "memory": None}]}, CardUsage(None, {}, 0)),
        ({"errors": {"ComputeRunningProcesses": 3}}, CardUsage(None, {}, 0)),
        ({"errors": {"ProcessUtilization": 3, "UtilizationRates": 3}}, CardUsage({}, None, None)),
    ],
)
def test_what_the_driver_cannot_say_is_not_taken_for_zero(nvml, fields, expected):
    nvml(hgx_h100(1, **fields))
    assert sample() == [expected]


def test_nothing_is_known_while_the_driver_hangs(nvml, monkeypatch):
    monkeypatch.setattr(usage, "STALE_SECONDS", 0.05)
    fake = nvml(hgx_h100(1), hanging=["UtilizationRates"])
    assert sample() == []
    fake.change_machine(hanging=[])
