"""CEL selectors of devices."""

import re
from collections.abc import Collection, Hashable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from berth.model.claims import PublishedDevice
from berth.translate.dra import cel_library
from berth.translate.dra.selector_cost import steps_for
from berth.translate.dra.slices import Flag, Version

_LONGEST = 10 * 1024
"""Kubernetes' limit."""

_MOST_STEPS = 1_000_000
"""For one device."""
_MOST_STEPS_IN_ALL = 50_000_000
"""For all devices together. That is a few seconds, during which no other pod is scheduled."""
_TOO_COSTLY = "it is too costly to evaluate"


class CelSelector:
    """A device for which it fails is not selected. Get one from `selector_of`."""

    def __init__(self, expression: str) -> None:
        self.expression = expression
        self.fault = ""
        """Why it is of no use for any device. One that proves too costly is not run again."""
        self.driver = _only_driver(expression)
        """If set, it selects no other driver's devices, which need not be looked at."""
        self._results: WeakKeyDictionary[PublishedDevice, bool | str] = WeakKeyDictionary()
        # Kubernetes has an empty map for a domain that a device lacks.
        self._domains = {*re.findall(r"""["']([\w.-]+)["']""", expression)}
        self._domains.update(re.findall(r"(?:attributes|capacity)\s*\.\??\s*(\w+)", expression))
        if len(expression.encode(errors="replace")) > _LONGEST:
            self.fault = f"it is longer than {_LONGEST} bytes"
        elif steps_for(expression, attributes=0) > _MOST_STEPS:
            self.fault = _TOO_COSTLY
        else:
            try:
                self._program = cel_library.environment().compile(expression)
            except (RuntimeError, TypeError) as error:
                self.fault = _short(str(error))

    def __call__(self, device: PublishedDevice) -> bool:
        return self.result(device) is True

    def check_cost(self, devices: Collection[PublishedDevice]) -> None:
        """Sets `fault` if it would take too long on all of these."""
        attributes = max((len(each.attributes) for each in devices), default=0)
        if not self.fault and steps_for(self.expression, attributes) * len(devices) > _MOST_STEPS_IN_ALL:
            self.fault = f"{_TOO_COSTLY} for so many devices"

    def result(self, device: PublishedDevice) -> bool | str:
        """Whether it selects the device, or the error."""
        if self.fault:
            return self.fault
        if self.driver and device.id.driver != self.driver:
            return False
        if (result := self._results.get(device)) is None:
            result = self._results[device] = self._evaluate(device)
        return result

    def _evaluate(self, device: PublishedDevice) -> bool | str:
        try:
            value = self._program.eval(data={"device": self._variable(device)})
            kind = value.type().name()
            if kind == "BOOL":
                return bool(value.value())
            error = str(value.value()) if kind == "ERROR" else f"it gives {kind.lower()}, not true or false"
        except (RuntimeError, ValueError) as raised:
            error = str(raised)
        if "iteration budget" in error.lower():
            self.fault = error = _TOO_COSTLY
        return _short(error)

    def _variable(self, device: PublishedDevice) -> dict[str, Any]:
        def by_domain(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
            domains: dict[str, dict[str, Any]] = {domain: {} for domain in self._domains}
            for key, value in values.items():
                domain, _, name = key.partition("/")
                domains.setdefault(domain, {})[name] = value
            return domains

        variable: dict[str, Any] = {"driver": device.id.driver, "allowMultipleAllocations": device.shared}
        variable["attributes"] = by_domain({key: _plain(each) for key, each in device.attributes.items()})
        amounts = {key: cel_library.from_thousandths(each.value) for key, each in device.capacity.items()}
        return variable | {"capacity": by_domain(amounts)}


_in_use: WeakValueDictionary[str, CelSelector] = WeakValueDictionary()


def selector_of(expression: str) -> CelSelector:
    """The same object for the same text, so that like pods have equal requirements and share its results."""
    if (selector := _in_use.get(expression)) is None:
        selector = _in_use[expression] = CelSelector(expression)
    return selector


def _only_driver(expression: str) -> str | None:
    """Classes usually begin with `device.driver == "NAME" &&`, which decides unless a looser operator follows."""
    if not (found := re.fullmatch(r"""\s*device\.driver\s*==\s*(["'])([\w.-]+)\1\s*(&&.*)?""", expression, re.DOTALL)):
        return None
    rest = found[3] or ""
    if re.search(r"\\|//|'{3}|\"{3}", rest):  # Where its strings end is not plain to see.
        return None
    rest, depth = re.sub(r"""'[^']*'|"[^"]*"|\.\?""", "", rest), 0
    for character in rest:
        depth += (character in "([{") - (character in ")]}")
        if character in "|?" and not depth:
            return None
    return found[2]


def _plain(value: Hashable) -> Any:
    if isinstance(value, Version):
        return cel_library.semver(value.text)
    return value.value if isinstance(value, Flag) else value


def _short(error: str) -> str:
    """The library's first line, without its prefixes."""
    line = error.strip().partition("\n")[0]
    return re.sub(r"\b[A-Z_]{5,}: |<input>:| \[[A-Z_]+\]$", "", line)[:200] or "it fails"
