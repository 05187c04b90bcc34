"""How teams and devices are drawn. Each has a colour, and also a mark or a pattern for those who cannot tell it."""

import re
from collections.abc import Iterable
from itertools import chain, count
from typing import NamedTuple

from berth.translate.status.cluster_detail import DeviceState, Standing, Use

_COLOURS = 10
"""style.css has the classes c0 to c9."""

_FULL = 0.97
_LONGEST_NAME = 40
"""A map repeats it for each of thousands of devices."""


class Key(NamedTuple):
    colour: str
    mark: str


class Look(NamedTuple):
    colour: str
    classes: str
    """Those for its pattern."""
    mark: str
    title: str


class Legend:
    def __init__(self, names: Iterable[str] = ()) -> None:
        self._keys = {"": Key("other", "·")}
        self._taken: set[str] = set()
        for name in names:
            self.key(name)

    def key(self, name: str) -> Key:
        """A name that is new gets the next colour, and a mark from its last word, where names most often differ."""
        if name not in self._keys:
            word = ["?", *re.findall(r"[^\W\d_]+", name.partition("@")[0])][-1]
            own = re.findall(r"[0-9]{1,2}$", name) or ["", *word[1:].lower()]
            endings = chain(own, map(str, count(len(self._taken))))
            marks = (each if each[1:] else word[0].upper() + each for each in endings)  # A square holds two characters.
            mark = next(each for each in marks if each not in self._taken)
            self._keys[name] = Key(f"c{len(self._taken) % _COLOURS}", mark)
            self._taken.add(mark)
        return self._keys[name]

    def look(self, state: DeviceState, *, by_standing: bool = False, only: str = "") -> Look:
        """With `only`, the devices of other teams are grey."""
        if state.has_failed:
            return Look("failed", "", "!", "failed")
        if state.is_held:
            return Look("held", "", "~", "held for a job that waits")
        if not state.uses:
            return Look("idle", "", "", "idle")
        main, used = max(state.uses, key=lambda use: use.part), sum(use.part for use in state.uses)
        teams = {use.team for use in state.uses}
        colour, mark = self.key(only if only in teams - {""} else main.team)
        if by_standing:
            colour = main.standing.value
        if only and only not in teams:
            colour = "other"
        patterns = {
            "striped": main.standing is Standing.BORROWING,
            f"part{min(3, max(1, round(4 * used)))}": used < _FULL,
            "unused": all(use.is_unused for use in state.uses),
        }
        classes = " ".join(name for name, applies in patterns.items() if applies)
        title = f"{len(state.uses)} shares, {used:.0%} in all" if state.uses[1:] else _in_words(main)
        return Look(colour, classes, "+" if len(teams) > 1 else mark, title)


def _in_words(use: Use) -> str:
    part = f", {use.part:.0%}" if use.part < 1 else ""
    return f"{use.team[:_LONGEST_NAME] or 'no team'}, {use.standing}{part}{', not in use' if use.is_unused else ''}"
