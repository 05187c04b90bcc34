"""The options of the commands that run until they are stopped."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from berth.model.errors import located

if TYPE_CHECKING:
    from berth.serving.telemetry import Address


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


HttpOption = Annotated[
    str | None, typer.Option(metavar="[HOST]:PORT", help="Serve /healthz, /readyz and /metrics here.")
]
LogFormatOption = Annotated[LogFormat, typer.Option(help="Text for people, or a JSON object on each line.")]


def start_serving(http: str | None, log_format: LogFormat) -> "Address | None":
    from berth.serving.telemetry import parse_address, start_logging

    start_logging(as_json=log_format is LogFormat.JSON)
    with located("--http"):
        return None if http is None else parse_address(http)
