"""Findings, each above its fix."""

from collections.abc import Callable, Iterable, Iterator

from rich.text import Text

from berth.model.finding import Finding, Severity

_COLOURS = {Severity.OK: "green", Severity.WARNING: "yellow", Severity.ERROR: "bold red"}
_WIDTH = len(Severity.WARNING) + 2


def draw_findings(findings: Iterable[Finding], complete: Callable[[str], str]) -> Iterator[Text]:
    """`complete` adds the user's flags to the commands that a fix suggests."""
    for finding in findings:
        yield Text.assemble((finding.severity.ljust(_WIDTH), _COLOURS[finding.severity]), finding.text)
        if finding.fix:
            yield Text.assemble(" " * _WIDTH, ("Fix: ", "bold"), complete(finding.fix))
