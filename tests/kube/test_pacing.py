import asyncio

import pytest

from berth.kube.api import Api, ApiError, Term
from berth.kube.pacing import FEWEST, MOST, Pacer

NEVER = 1e6


class Server:
    """Answers when it is told to."""

    def __init__(self):
        self.open, self.seen = [], []

    def write(self, number):
        async def send():
            self.seen.append(number)
            self.open.append(answer := asyncio.get_running_loop().create_future())
            await answer
            return number

        return send

    async def answer_all(self, error=None):
        answers, self.open = self.open, []
        for answer in answers:
            answer.set_exception(error) if error else answer.set_result(None)
        await settle()


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def burst(pacer, server, count):
    tasks = [asyncio.create_task(pacer.send(server.write(number))) for number in range(count)]
    await settle()
    return tasks


def test_a_burst_goes_out_in_order_and_only_as_fast_as_it_is_answered():
    async def run():
        server, rounds = Server(), []
        tasks = await burst(Pacer(NEVER), server, 200)
        while server.open:
            rounds.append(len(server.open))
            await server.answer_all()
        assert rounds == [FEWEST, 16, 32, MOST, MOST, 16]
        assert await asyncio.gather(*tasks) == server.seen == list(range(200))

    asyncio.run(run())


def test_failures_do_not_raise_the_limit():
    async def run():
        server = Server()
        tasks = await burst(Pacer(NEVER), server, 3 * FEWEST)
        for _ in range(3):
            assert len(server.open) == FEWEST
            await server.answer_all(ApiError(429, "busy"))
        assert all(isinstance(task.exception(), ApiError) for task in tasks)

    asyncio.run(run())


def test_slow_writes_lower_the_limit_but_do_not_hold_up_the_rest(monkeypatch):
    async def run():
        server, timers, loop = Server(), [], asyncio.get_running_loop()
        later = loop.call_later
        monkeypatch.setattr(loop, "call_later", lambda _, *call: timers.append(call) or later(NEVER, *call))
        await burst(Pacer(), server, 200)
        await server.answer_all()
        await server.answer_all()
        assert len(server.open) == 32
        for callback, turn in timers[-32:]:
            callback(turn)
        await settle()
        assert len(server.open) == 32 + FEWEST

    asyncio.run(run())


@pytest.mark.parametrize("cancelled", [slice(FEWEST), slice(FEWEST, 2 * FEWEST), slice(2 * FEWEST)])
def test_a_cancelled_write_leaves_its_place_to_another(cancelled):
    async def run():
        server = Server()
        for task in (await burst(Pacer(NEVER), server, 4 * FEWEST))[cancelled]:
            task.cancel()
        await settle()
        assert sum(not answer.done() for answer in server.open) == FEWEST

    asyncio.run(run())


def test_a_write_that_waited_is_not_sent_once_the_term_has_ended():
    async def run():
        server, seconds_left = Server(), [NEVER]
        api = Api(None, None, Term(1, lambda: seconds_left[0]))
        api._pacer = Pacer(NEVER)
        await burst(api._pacer, server, FEWEST)
        late = asyncio.create_task(api.request("PATCH", "/x", {}))
        await settle()
        seconds_left[0] = 0
        await server.answer_all()
        with pytest.raises(ApiError, match="no longer the leader"):
            await late

    asyncio.run(run())
