"""Keeps calls to the driver off the event loop, since one to a failing GPU can hang for good."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing, suppress
from itertools import takewhile
from typing import TypeVar

_T = TypeVar("_T")


async def in_a_thread(
    readings: Generator[_T, None, None], patience: Callable[[], float]
) -> AsyncGenerator[_T | None, None]:
    """Each reading, and None whenever `patience` seconds pass without one. Once closed, it stops at the next."""
    loop = asyncio.get_running_loop()
    messages: asyncio.Queue[_T | Exception] = asyncio.Queue()
    stop = threading.Event()

    def send(item: _T | Exception) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(messages.put_nowait, item)

    def work() -> None:
        try:
            with closing(readings):
                for reading in takewhile(lambda _: not stop.is_set(), readings):
                    send(reading)
            send(StopIteration())
        except Exception as error:
            send(error)

    # Not an executor's thread, which Python would wait for before it exits.
    threading.Thread(target=work, name="nvml", daemon=True).start()
    try:
        while True:
            try:
                async with asyncio.timeout(patience()):
                    item = await messages.get()
            except TimeoutError:
                yield None
                continue
            if isinstance(item, StopIteration):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        stop.set()
