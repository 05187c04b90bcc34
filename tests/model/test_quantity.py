import pytest
from hypothesis import given
from hypothesis import strategies as st

from berth.model.errors import BadInput
from berth.model.quantity import format_quantity, parse_quantity, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("3gb", 3 * 10**9),
        ("80G", 80 * 10**9),
        ("1.5 GiB", 3 * 2**29),
        ("20gi", 20 * 2**30),
        ("1048576", 2**20),
        ("5M", 5 * 10**6),
        ("5mb", 5 * 10**6),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "20", "500m", "5000000000000m", "-1Gi", "1Gii", "nan", "1e99", "9" * 5000, "٣Gi"])
def test_bad_sizes(text):
    with pytest.raises(BadInput):
        parse_size(text)


@pytest.mark.parametrize("text", ["1K", "1GB", "-1", "one", "1e999999"])
def test_bad_quantities(text):
    with pytest.raises(BadInput):
        parse_quantity("memory", text)


@given(
    st.sampled_from(["cpu", "memory", "nvidia.com/gpu"]),
    st.integers(0, 2**40),
    st.sampled_from([1, 1000, 2**20]),
)
def test_a_formatted_quantity_reads_back(resource, number, scale):
    assert parse_quantity(resource, format_quantity(resource, number * scale)) == number * scale
