"""A start estimate, as the last sentence of a waiting pod's condition. `berth list` reads it from there."""

import re

from berth.model.calendar import StartEstimate
from berth.model.quantity import format_time
from berth.translate.objects.core import seconds

_TIME = r"([0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}Z)"
_SENTENCE = re.compile(rf" ?Expected to start at {_TIME}(?:, and by {_TIME} at the latest)?\.\Z")


def sentence_for(estimate: StartEstimate) -> str:
    if estimate.expected is None:
        return ""
    latest = "" if estimate.latest is None else f", and by {format_time(estimate.latest)} at the latest"
    return f"Expected to start at {format_time(estimate.expected)}{latest}."


def split_estimate(message: str) -> tuple[str, StartEstimate]:
    """The message without that sentence, and what the sentence says."""
    if not (found := _SENTENCE.search(message)):
        return message, StartEstimate()
    return message[: found.start()], StartEstimate(*(seconds(each) or None for each in found.groups()))
