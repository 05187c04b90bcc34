"""A linear program in whole numbers, solved by HiGHS."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

_MAX_SEARCH_NODES = 200
"""The limit on branch and bound. A time limit would make the result depend on the machine."""

_GOOD_ENOUGH = 0.1
"""Stop at a solution whose cost is within this fraction of the least."""


class _Variable(NamedTuple):
    most: int
    cost: int


class _Constraint(NamedTuple):
    variables: tuple[int, ...]
    factors: tuple[int, ...]
    least: float
    most: float


class Solution(NamedTuple):
    values: tuple[int, ...] | None
    """Of each variable, at a low total cost."""
    gave_up: bool = False
    """There are no values, but only because the search reached its limit."""


class IntegerProgram:
    def __init__(self) -> None:
        self._variables: list[_Variable] = []
        self._constraints: list[_Constraint] = []

    def __len__(self) -> int:
        return len(self._variables)

    def variable(self, most: int, cost: int = 0) -> int:
        """Add a variable from 0 to `most`, and return its index."""
        self._variables.append(_Variable(most, cost))
        return len(self._variables) - 1

    def at_most(self, factors: Mapping[int, int], total: int) -> None:
        self._constraints.append(_Constraint(tuple(factors), tuple(factors.values()), -np.inf, total))

    def exactly(self, factors: Mapping[int, int], total: int) -> None:
        self._constraints.append(_Constraint(tuple(factors), tuple(factors.values()), total, total))

    def solve(self) -> Solution:
        return _solve(tuple(self._variables), tuple(self._constraints))


# While a guarantee stays unseated, the same program comes back whenever an unrelated job ends.
@lru_cache(maxsize=32)
def _solve(variables: tuple[_Variable, ...], constraints: tuple[_Constraint, ...]) -> Solution:
    import highspy  # It takes longer to load than most plans take to make.

    solver = highspy.Highs()  # type: ignore[no-untyped-call]
    solver.setOptionValue("output_flag", False)
    solver.setOptionValue("threads", 1)
    solver.setOptionValue("mip_max_nodes", _MAX_SEARCH_NODES)
    solver.setOptionValue("mip_rel_gap", _GOOD_ENOUGH)
    count, indices = len(variables), np.arange(len(variables), dtype=np.int32)
    solver.addVars(count, np.zeros(count), np.array([each.most for each in variables], float))
    solver.changeColsCost(count, indices, np.array([each.cost for each in variables], float))
    solver.changeColsIntegrality(count, indices, np.ones(count, np.uint8))
    *starts, entries = accumulate((len(each.variables) for each in constraints), initial=0)
    solver.addRows(
        len(constraints),
        np.array([each.least for each in constraints], float),
        np.array([each.most for each in constraints], float),
        entries,
        np.array(starts, np.int32),
        np.array([variable for each in constraints for variable in each.variables], np.int32),
        np.array([factor for each in constraints for factor in each.factors], float),
    )
    solver.run()
    if solver.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return Solution(None, solver.getModelStatus() != highspy.HighsModelStatus.kInfeasible)
    return Solution(tuple(map(round, solver.getSolution().col_value)))
