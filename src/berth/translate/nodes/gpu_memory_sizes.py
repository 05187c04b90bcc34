"""The memory of cards whose nodes give only a name."""

from berth.model.node_info import Device
from berth.model.quantity import MIB

# As nvidia-smi reports them, and the lower figure where drivers differ. The first match counts.
_MIB_BY_TYPE = {
    "GB200": 189471,
    "B200": 183359,
    "H200": 143771,
    "H100-NVL": 95830,
    "H100": 81559,
    "H800": 81559,
    "A100-80GB": 81251,
    "A100": 40537,
    "L40S": 46068,
    "A40": 46068,
    "A30": 24576,
    "L4": 23034,
    "A10G": 22731,
    "A10": 22731,
    "V100-32GB": 32510,
    "V100": 16160,
    "P100": 16280,
    "T4": 15109,
    "K80": 11439,
}

REPORTED_MIB = frozenset({*_MIB_BY_TYPE.values(), 15360, 23028, 24564, 32607, 49140, 97871, 97887, 146831, 275040})
"""Sizes that cards are known to report, besides whole GiB."""


def card_size(model: str) -> int:
    """Bytes, or 0 for a model that is not known."""
    gpu = Device(model)
    return next((mib * MIB for name, mib in _MIB_BY_TYPE.items() if gpu.is_type(name)), 0)
