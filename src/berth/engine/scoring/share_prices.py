"""What the free part of a card is worth, given the shares that people ask for.

The prices of the shares are the duals of the cutting-stock problem: pack the mix into the fewest cards. A share
that fits into what others waste is cheap, and one that wastes much is dear.
"""

from collections.abc import Mapping
from math import gcd

import numpy as np

from berth.engine.arrays import Floats, Ints

_MOST_STEPS = 2000
_MOST_PATTERNS = 200


class CardPrices:
    """For one size of card. An idle card is worth 1."""

    def __init__(self, size: int, shares: Mapping[int, float]) -> None:
        """`shares` gives how often each size is asked for."""
        fitting = {share: times for share, times in shares.items() if share <= size}
        self._step = max(gcd(size, *fitting), -(-size // _MOST_STEPS))
        self._size, steps = size, size // self._step
        demand: dict[int, float] = {}
        for share, times in fitting.items():
            width = max(1, share // self._step)
            demand[width] = demand.get(width, 0) + times
        widths = np.array(list(demand), np.int64)
        self._table: list[float] = _best_fills(steps, widths, _duals(steps, widths, list(demand.values()))).tolist()

    def worth(self, free: int) -> float:
        return 1.0 if free == self._size else self._table[free // self._step]


def _duals(steps: int, widths: Ints, demand: list[float]) -> Floats:
    """By column generation: raise the prices until no way of filling a card is worth more than the card."""
    prices: Floats = 1 / (steps // widths)
    if len(widths) < 2:
        return prices
    import highspy  # It takes longer to load than most plans take to make.

    count, everyone = len(widths), np.arange(len(widths), dtype=np.int32)
    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    solver.addVars(count, np.zeros(count), prices)
    solver.changeColsCost(count, everyone, -np.array(demand) / sum(demand))
    for _ in range(_MOST_PATTERNS):
        solver.run()
        prices = np.array(solver.getSolution().col_value)
        fills = _best_fills(steps, widths, prices)
        if fills[-1] <= 1 + 1e-6:
            break
        solver.addRow(-highspy.kHighsInf, 1, count, everyone, _pattern(fills, widths, prices))
    return prices / max(1.0, float(_best_fills(steps, widths, prices)[-1]))


def _best_fills(steps: int, widths: Ints, prices: Floats) -> Floats:
    """For each amount of room, the most that shares which fit into it are worth together."""
    fills = np.zeros(steps + 1)
    for width, price in zip(widths.tolist(), prices.tolist(), strict=True):
        if fills[width] >= price + 1e-9:
            continue  # Other shares fill its room with more.
        while width <= steps:  # Any number of one share is a sum of powers of two.
            np.maximum(fills[width:], fills[:-width] + price, out=fills[width:])
            width, price = 2 * width, 2 * price
    return fills


def _pattern(fills: Floats, widths: Ints, prices: Floats) -> Floats:
    """How many of each share make up the best fill of a whole card."""
    pattern, room = np.zeros(len(widths)), len(fills) - 1
    while fills[room] > 1e-9:
        gains = np.where(widths <= room, fills[np.maximum(room - widths, 0)] + prices, -1)
        best = int(gains.argmax())
        pattern[best] += 1
        room -= int(widths[best])
    return pattern
