import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.model.quantity import GIB, MIB
from berth.model.shares import allowance, limit, share_variables

H100 = 81008 * MIB


@given(st.integers(MIB, H100), st.lists(st.integers(H100, 2 * H100), min_size=1, max_size=8))
def test_a_framework_that_fills_its_fraction_stays_within_the_limit_with_its_context(share, totals):
    variables = share_variables(share, totals)
    taken = float(variables["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * max(totals)
    assert 0 < taken <= limit(share, len(totals)) - allowance(len(totals)) + 1
    assert variables["BERTH_GPU_FRACTION"] == variables["XLA_PYTHON_CLIENT_MEM_FRACTION"]


@pytest.mark.parametrize(
    ("share", "cards", "most"),
    [(10 * GIB, 1, 10 * GIB), (2 * GIB, 1, 2 * GIB), (GIB, 1, 1536 * MIB), (4 * GIB, 2, 4 * GIB)],
)
def test_the_limit_is_the_share_unless_that_is_too_small_for_a_context(share, cards, most):
    assert limit(share, cards) == most


@pytest.mark.parametrize(
    ("share", "totals", "fraction"),
    [(11 * GIB, [80 * GIB], "0.125"), (10 * GIB, [24 * GIB, 48 * GIB], "0.166666"), (MIB, [24 * GIB], "0.00002")],
)
def test_a_fraction_is_a_plain_decimal_of_the_largest_card_rounded_down(share, totals, fraction):
    assert share_variables(share, totals)["BERTH_GPU_FRACTION"] == fraction
