import asyncio
import subprocess
import sys
from contextlib import aclosing, contextmanager
from dataclasses import replace

import pytest

from berth.model.links import PIX, LinkGraph
from berth.nvml import health
from berth.nvml.discovery import NoNvml, discover
from berth.nvml.xid_catalog import XidRules
from berth.nvml.xids import Xids
from tests.fake_nvml.machines import consumer_pair, dgx1, hgx_h100, wait_until_unwatched


@pytest.fixture(autouse=True)
def quick_pulse(monkeypatch):
    monkeypatch.setattr(health, "POLL_SECONDS", 0.02)


@contextmanager
def following(**options):
    """Gives a function that waits for the next machine. Nothing is left running after it, as when a process ends."""
    machines = health.follow(**options)

    async def wait(seconds):
        return await asyncio.wait_for(anext(machines), seconds)

    with asyncio.Runner() as runner:
        yield lambda seconds=20: runner.run(wait(seconds))
    wait_until_unwatched()


def first(**options):
    with following(**options) as next_machine:
        return next_machine()


def faults(machine):
    return {card.index: card.fault for card in machine.cards if card.fault}


def test_the_machine_comes_at_once_and_not_again_while_nothing_changes(nvml, monkeypatch):
    monkeypatch.setattr(health, "FULL_READ_SECONDS", 0)
    nvml(hgx_h100(2))
    with following() as next_machine:
        assert next_machine() == discover()
        with pytest.raises(TimeoutError):
            next_machine(0.3)


def test_a_lost_card_changes_in_nothing_but_its_fault(nvml):
    fake = nvml(dgx1())
    with following() as next_machine:
        before = next_machine()
        fake.lose(3)
        after = next_machine()
        assert after.cards == (*before.cards[:3], replace(before.cards[3], fault="is lost"), *before.cards[4:])
        assert after.links == before.links
        fake.change(3, lost=False)
        assert next_machine() == before


def test_a_fatal_xid_takes_one_card_out_and_an_applications_does_not(nvml):
    fake = nvml(hgx_h100(4))
    with following() as next_machine:
        next_machine()
        fake.change(0, xids=[13, 31, 43, 45, 68, 109])
        fake.change(2, xids=[48, 63])
        assert faults(next_machine()) == {2: "reported Xid 48"}
        fake.xid(3, 119)
        assert faults(next_machine()) == {2: "reported Xid 48", 3: "reported Xid 119"}


@pytest.mark.parametrize(
    ("xid", "recovery", "rules", "fatal"),
    [
        *((xid, None, XidRules(), False) for xid in (8, 32, 63, 69, 92, 94, 121, 137)),
        *((xid, 0, XidRules(), True) for xid in (48, 62, 64, 74, 79, 95, 119, 140, 999)),
        *((xid, recovery, XidRules(), recovery is None) for xid in (145, 154) for recovery in (0, None)),
        (94, 0, XidRules(fatal=frozenset({94})), True),
        (119, 0, XidRules(ignored=frozenset({119})), False),
    ],
)
def test_xids_are_classed_by_the_catalogue_and_its_exceptions(nvml, xid, recovery, rules, fatal):
    fake = nvml(hgx_h100(1, recovery=recovery))
    with following(rules=rules) as next_machine:
        next_machine()
        fake.change(0, xids=[xid, 120])
        assert faults(next_machine()) == {0: f"reported Xid {xid if fatal else 120}"}


@pytest.mark.parametrize(("down", "said"), [({"recovery": 1}, "needs a reset"), ({"lost": True}, "is lost")])
def test_a_card_comes_back_after_a_reset_even_if_nobody_watched_that(nvml, tmp_path, down, said):
    fake = nvml(hgx_h100(2, recovery=0))
    with following(state=tmp_path / "state") as next_machine:
        next_machine()
        for index in (0, 1):
            fake.xid(index, 95)
            next_machine()
        fake.change(1, **down)
        assert faults(next_machine())[1] == f"reported Xid 95 and {said}"
    fake.change(1, recovery=0, lost=False)
    assert faults(first(state=tmp_path / "state")) == {0: "reported Xid 95"}

    fake.change_machine(driver="595.45.04")
    assert faults(first(state=tmp_path / "state")) == {}


def test_a_card_that_only_failed_to_answer_has_not_been_reset(nvml):
    fake = nvml(hgx_h100(1))
    with following() as next_machine:
        next_machine()
        fake.xid(0, 119)
        next_machine()
        fake.change(0, errors={"MemoryInfo": 10})
        next_machine()
        fake.change(0, errors={})
        assert faults(next_machine()) == {0: "reported Xid 119"}


def test_the_drivers_recovery_action_takes_a_card_out_without_any_xid(nvml):
    fake = nvml(hgx_h100(3, recovery=0))
    fake.change(1, recovery=2)
    fake.change(2, recovery=5)
    assert faults(first()) == {1: "needs the node to reboot"}


def test_mig_mode_is_noticed_both_ways(nvml):
    fake = nvml(hgx_h100(2))
    with following() as next_machine:
        before = next_machine()
        fake.change(1, mig=[1, 1])
        assert faults(next_machine()) == {1: "is in MIG mode"}
        fake.change(1, mig=[0, 0])
        assert next_machine() == before


def test_a_card_that_appears_late_is_listened_to(nvml):
    fake = nvml(hgx_h100(2))
    fake.lose(1)
    with following() as next_machine:
        assert next_machine().cards[1].uuid == ""
        fake.change(1, lost=False)
        assert next_machine() == discover()
        fake.xid(1, 74)
        assert faults(next_machine()) == {1: "reported Xid 74"}


def test_a_fabric_that_comes_up_late_is_noticed(nvml, monkeypatch):
    monkeypatch.setattr(health, "FULL_READ_SECONDS", 0.05)
    fake = nvml(hgx_h100(2))
    fake.change(1, partition="none yet")
    with following() as next_machine:
        assert next_machine().links.names()[0][1] == "NODE"
        fake.change(1, partition=None)
        assert next_machine().links.names()[0][1] == "NV18"


@pytest.mark.parametrize("broken", ["EventSetCreate", "DeviceRegisterEvents", "EventSetWait"])
def test_a_loss_is_noticed_without_events(nvml, broken):
    fake = nvml(consumer_pair(), errors={broken: 3})
    with following() as next_machine:
        assert faults(next_machine()) == {}
        fake.lose(0)
        assert faults(next_machine()) == {0: "is lost"}


def test_a_broken_wait_rests_instead_of_spinning(nvml, monkeypatch):
    nvml(consumer_pair(), errors={"EventSetWait": 999})
    rests = []
    monkeypatch.setattr("time.sleep", rests.append)
    with health.open_nvml() as library:
        xids = Xids(library, XidRules())
        assert xids.listen() == {0, 1}
        assert list(xids.fatal(1000)) == []
    assert sum(rests) > 900


def test_an_xid_outlasts_a_restart_until_the_file_is_gone(nvml, tmp_path):
    state = tmp_path / "run" / "health.json"
    fake = nvml(hgx_h100(2))
    with following(state=state) as next_machine:
        next_machine()
        fake.xid(1, 79)
        next_machine()
    assert faults(first(state=state)) == {1: "reported Xid 79"}
    fake.change_machine(gpus=fake.gpus[::-1])
    assert faults(first(state=state)) == {0: "reported Xid 79"}
    state.unlink()
    assert faults(first(state=state)) == {}


def test_a_stopped_follower_writes_nothing_more(nvml, monkeypatch, tmp_path):
    monkeypatch.setattr(health, "POLL_SECONDS", 1)
    fake = nvml(hgx_h100(2))

    async def begin_and_stop():
        async with aclosing(health.follow(state=tmp_path / "state")) as machines:
            await anext(machines)

    asyncio.run(begin_and_stop())
    saved = (tmp_path / "state").read_bytes()
    fake.lose(1)
    wait_until_unwatched()
    assert (tmp_path / "state").read_bytes() == saved


def test_a_card_lost_during_a_restart_keeps_its_uuid(nvml, tmp_path):
    fake = nvml(hgx_h100(2))
    first(state=tmp_path / "state")
    fake.lose(0)
    card = first(state=tmp_path / "state").cards[0]
    assert (card.uuid, card.fault) == (fake.uuids[0], "is lost")


def test_a_lost_card_is_not_given_the_uuid_of_one_that_has_moved(nvml, tmp_path):
    fake = nvml(hgx_h100(2))
    first(state=tmp_path / "state")
    fake.gpus.reverse()
    fake.lose(0)
    assert [card.uuid for card in first(state=tmp_path / "state").cards] == ["", fake.uuids[1]]


def test_given_links_come_before_remembered_ones(nvml, tmp_path):
    fake = nvml(hgx_h100(2))
    first(state=tmp_path / "state")
    fake.lose(0)
    links = LinkGraph(((0, PIX), (PIX, 0)))
    assert first(links=links, state=tmp_path / "state").links == links


@pytest.mark.parametrize(("name", "warning"), [("junk", "cannot be read"), ("junk/state", "cannot be written")])
def test_a_bad_state_file_is_only_a_warning(nvml, tmp_path, caplog, name, warning):
    nvml(hgx_h100(2))
    (tmp_path / "junk").write_text('{"xids": [')
    assert first(state=tmp_path / name) == discover()
    assert warning in caplog.text


def test_the_caller_hears_that_there_is_no_driver(nvml):
    nvml([], installed=False)
    with pytest.raises(NoNvml):
        first()


def test_following_ends_where_there_is_no_card_so_that_it_can_begin_afresh(nvml):
    nvml([])
    with following() as next_machine:
        assert next_machine().cards == ()
        with pytest.raises(StopAsyncIteration):
            next_machine()


def test_a_card_that_comes_back_is_soon_read_again(nvml):
    fake = nvml(hgx_h100(2))
    with following() as next_machine:
        before = next_machine()
        fake.lose(1)
        next_machine()
        fake.change(1, lost=False, errors={"Name": 999})
        assert next_machine().cards[1].model == ""
        fake.change(1, errors={})
        assert next_machine() == before


def test_a_hung_driver_takes_every_card_out_until_it_answers(nvml, monkeypatch):
    fake = nvml(hgx_h100(2))
    fake.lose(1)
    with following() as next_machine:
        before = next_machine()
        monkeypatch.setattr(health, "HANG_SECONDS", 1.5)
        fake.change_machine(hanging=["MemoryInfo"])
        assert faults(next_machine()) == {0: health.DRIVER_HANGS, 1: "is lost"}
        fake.change_machine(hanging=[])
        assert next_machine() == before


def test_a_driver_that_hangs_across_a_restart_keeps_its_cards_out(nvml, monkeypatch, tmp_path):
    fake = nvml(hgx_h100(2))
    before = first(state=tmp_path / "state")
    monkeypatch.setattr(health, "HANG_SECONDS", 0.1)
    fake.change_machine(hanging=["InitWithFlags"])
    with following(state=tmp_path / "state") as next_machine:
        hung = next_machine()
        fake.change_machine(hanging=[])
    assert hung.cards == tuple(replace(card, fault=health.DRIVER_HANGS) for card in before.cards)


def test_a_hung_driver_holds_up_neither_the_loop_nor_the_exit(nvml):
    nvml(hgx_h100(1), hanging=["MemoryInfo"])
    script = """
import asyncio
from berth.nvml.health import follow

async def main():
    await asyncio.wait_for(anext(follow()), 0.5)

asyncio.run(main())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert result.stderr.endswith("TimeoutError\n")
