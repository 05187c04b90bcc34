"""Measures of a node's cards, worked out once for each state that they are in."""

from collections.abc import Callable, Sequence

import numpy as np

from berth.engine.arrays import Floats, Ints
from berth.engine.devices.free_resources import FreeDevices


class StateTable:
    """Only the states that are asked about take up room. A request that is seen once asks about a few of thousands."""

    def __init__(self, width: int, edition: int) -> None:
        self.edition = edition
        self._values: Floats = np.empty((width, 16))
        self._used = 1
        self._position: Ints = np.zeros(0, np.int64)
        """Of each state in the values, or 0 if it has not been measured."""

    def look_up(
        self, numbers: Ints, states: Sequence[FreeDevices], of: Callable[[FreeDevices], float | tuple[float, ...]]
    ) -> Floats:
        """An array for each measure, with an entry for each of these numbered states."""
        if (size := len(self._position)) < len(states):
            self._position = np.concatenate([self._position, np.zeros(len(states) - size // 2, np.int64)])
        positions = self._position.take(numbers)
        if np.count_nonzero(positions) < len(positions):
            is_asked = np.zeros(len(self._position), bool)
            is_asked[numbers] = True
            for number in (is_asked & (self._position == 0)).nonzero()[0].tolist():
                if self._used == self._values.shape[1]:
                    self._values = np.hstack([self._values, self._values])
                self._values[:, self._used] = of(states[number])
                self._position[number] = self._used
                self._used += 1
            positions = self._position.take(numbers)
        return self._values.take(positions, axis=1)
