"""A table's cells as names, numbers and times. Whatever could be read in two ways is refused."""

import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cached_property
from typing import TypeVar

from berth.model.errors import BadInput, located, quoted
from berth.model.quantity import parse_duration, parse_quantity, parse_size
from berth.simulate.table import Table

T = TypeVar("T")
_Number = TypeVar("_Number", int, float)

DAY = 86400
MAX_NAME = 253
MAX_SECONDS = 10**10
"""Over three centuries: room for Unix time, but not for milliseconds taken as seconds."""

_SERIAL_OF_1970 = 25569
_SERIALS = 40179, 49310
"""A spreadsheet's numbers for the first days of 2010 and of 2035."""

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\ufffe\uffff]")
_PLAIN = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_EITHER = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,'\u2019 \xa0\u202f])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)([.,])[0-9]+)?")
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")
_DATE = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{4}|[0-9]{1,2})(?:(?:T|,? +)(.+))?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = re.compile(
    rf"^(?:([0-9]{{1,2}})[ -])?({'|'.join(_MONTHS)})[a-z]*(?: ([0-9]{{1,2}}),?)?[ -]([0-9]{{4}})", re.I
)
_TIME = re.compile(r"([0-9]{1,2})(:[0-9:.,]+) *([AP]M)? *(Z|UTC|[+-][0-9:]+)?", re.IGNORECASE)


class Column:
    """Readers of one cell raise BadInput, and `read` adds the row and the column."""

    def __init__(self, table: Table, name: str) -> None:
        if table.header.count(name) > 1:
            raise BadInput(f"two columns are called {name}; remove or rename one")
        self.name, self._table, self._index = name, table, table.header.index(name)

    def read(self, parse: Callable[[str], T], default: T | None = None) -> list[T]:
        """`default` is for empty cells, which are refused without one."""
        values: list[T] = []
        known: dict[str, T] = {} if default is None else {"": default}
        for number, cells in self._table.rows:
            text = cells[self._index]
            if text not in known:
                with located(f"row {number}: {self.name}"):
                    if not text:
                        raise BadInput("it is empty; fill it in, or remove the row")
                    known[text] = parse(text)
            values.append(known[text])
        return values

    def unique_names(self) -> list[str]:
        names = self.read(name)
        first: dict[str, int] = {}
        for row, each in zip(self._table.rows, names, strict=True):
            if first.setdefault(each, row.number) != row.number:
                raise BadInput(f"row {row.number}: {self.name}: {quoted(each)} is in row {first[each]} too; rename one")
        return names

    def counts(self, most: int, default: int | None = None, least: int = 0) -> list[int]:
        def count(text: str) -> int:
            value = self._number(text, most, least)
            if not value.is_integer():
                raise BadInput(f"{quoted(text)} is not a whole number")
            return int(value)

        return self.read(count, default)

    def numbers(self, most: int) -> list[float]:
        return self.read(lambda text: self._number(text, most))

    def amounts(self, resource: str, unit: int | None, most: int) -> list[int]:
        """Millicores or bytes. `unit` is the header's, and is for cells that have none of their own."""

        def amount(text: str) -> int:
            if text[-1].isalpha() and text[0].isdigit():
                number, suffix = re.split(r"\s*(?=[^\W\d]+$)", text, maxsplit=1)
                text = f"{self._number(number, most):f}{suffix}"
            elif (value := self._number(text, most)) == 0 or unit:
                return _at_most(round(value * (unit or 0)), most, text)
            else:
                text = f"{value:.0f}"
            return _at_most(parse_quantity("cpu", text) if resource == "cpu" else parse_size(text), most, text)

        return self.read(amount, 0)

    def seconds(self, unit: float = 1, default: float | None = None) -> list[float]:
        def length(text: str) -> float:
            if clock := _CLOCK.fullmatch(text):
                days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
                return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
            if text[0].isdigit() and text[-1] in "smhd":
                return float(parse_duration(text.replace(" ", "")))
            value = self._number(text, MAX_SECONDS / unit)
            return value * unit if unit >= 1 else value / round(1 / unit)  # 1e-6 is not exact, but 1e6 is.

        return self.read(length, default)

    def moments(self, unit: float | None = None) -> list[float]:
        """Dates are read as by `dates`. Numbers stay as they are, and are seconds unless the header has a unit."""
        if self.has_dates:
            return self.dates()
        if not unit and self._are_serials(self.seconds()):
            raise self._days_or_seconds("a spreadsheet's number for a date")
        return self.seconds(unit or 1)

    def timestamps(self, default: float | None = None) -> list[float]:
        """For a column that is sure to hold dates, which may be in Unix time. Two such columns can be compared."""
        if self.has_dates:
            return self.dates(default)
        values = self.seconds(default=default)
        return [round((value - _SERIAL_OF_1970) * DAY, 3) for value in values] if self._are_serials(values) else values

    def _are_serials(self, values: list[float]) -> bool:
        given = (value for value, text in zip(values, self._cells, strict=True) if text)
        return self._has_numbers and all(_SERIALS[0] <= value < _SERIALS[1] for value in given)

    def refuse_days(self) -> None:
        """A spreadsheet that wrote the dates as numbers of days may have done so to lengths of time too."""
        if self._has_numbers and max(values := self.seconds()) < 366 and any(value % 1 for value in values):
            raise self._days_or_seconds("a spreadsheet's part of a day")

    def _days_or_seconds(self, days: str) -> BadInput:
        row = next(row for row in self._table.rows if row.cells[self._index])
        return BadInput(
            f"row {row.number}: {self.name}: {quoted(row.cells[self._index])} may be seconds, or {days}; "
            f"format the column as dates or times, or call it {self.name}_days or {self.name}_s"
        )

    def dates(self, default: float | None = None) -> list[float]:
        zones = set()

        def moment(text: str) -> float:
            date = self._date(text)
            zones.add(bool(date.tzinfo))
            if len(zones) > 1:
                raise BadInput(f"only one of {quoted(text)} and the first date has a time zone; give all or none")
            return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()

        return self.read(moment, default)

    @cached_property
    def has_dates(self) -> bool:
        first = next(filter(None, self._cells), "")
        return bool(_DATE.fullmatch(first) or _MONTH_NAME.search(first))

    @cached_property
    def _has_numbers(self) -> bool:
        """Whether no cell has a unit, or is written as a clock is."""
        return not any(":" in text or text[-1:].isalpha() for text in self._cells)

    @cached_property
    def _cells(self) -> list[str]:
        return [row.cells[self._index] for row in self._table.rows]

    def _number(self, text: str, most: float, least: float = 0) -> float:
        text = text.replace("\N{MINUS SIGN}", "-")
        if either := _EITHER.fullmatch(text):
            digits = text if either[1] == self._decimal_mark(text, either[1]) else text.replace(either[1], "")
        elif grouped := _GROUPED.fullmatch(text):
            digits = text.replace(grouped[1], "")
        elif _PLAIN.fullmatch(text):
            digits = text
        else:
            raise BadInput(f"{quoted(text)} is not a number; write it like 8 or 1.5")
        value = float(digits.replace(",", "."))
        if value < least:
            raise BadInput(f"{quoted(text)} is below {least:,.0f}; correct it, or remove the row")
        return _at_most(value, most, text)

    def _decimal_mark(self, text: str, mark: str) -> str:
        """For a number like 1,234: what the column's other numbers show, or what goes with the delimiter."""
        if len(self._marks_seen) == 1:
            return next(iter(self._marks_seen))
        if mark != ("," if self._table.delimiter == ";" else "."):
            raise BadInput(
                f"{quoted(text)} may be in thousands or have decimals; write {text.replace(mark, '')} or {text}0"
            )
        return mark

    @cached_property
    def _marks_seen(self) -> set[str]:
        marks = set()
        for text in set(self._cells):
            if _EITHER.fullmatch(text):
                continue
            if grouped := _GROUPED.fullmatch(text):
                marks.add(grouped[2] or {".": ",", ",": "."}.get(grouped[1], ""))
            elif _PLAIN.fullmatch(text):
                marks.update(text)
        return marks & {".", ","}

    def _date(self, text: str) -> datetime:
        problem = BadInput(f"{quoted(text)} is not a date; write every row like 2025-03-31 14:05:00")
        date = _DATE.fullmatch(_MONTH_NAME.sub(_in_figures, text))
        time = date and _TIME.fullmatch(date[5] or "0:00")
        if not date or not time or 4 not in (len(date[1]), len(date[4])):
            raise problem
        year, month, day = date[1], date[3], date[4]
        if len(year) < 4:
            year, day = day, year
            if date[2] != "." and self._month_comes_first(text):
                day, month = month, day
        hour = int(time[1]) % 12 + 12 * (time[3].upper() == "PM") if time[3] else int(time[1])
        zone = (time[4] or "").upper().replace("UTC", "Z")
        try:
            return datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}T{hour:02}{time[2]}{zone}")
        except ValueError:
            raise problem from None

    def _month_comes_first(self, text: str) -> bool:
        if len(self._places_of_days) != 1:
            raise BadInput(f"{quoted(text)} may have the day or the month first; write dates like 2025-03-31")
        return 3 in self._places_of_days

    @cached_property
    def _places_of_days(self) -> set[int]:
        dates = filter(None, map(_DATE.fullmatch, self._cells))
        return {place for date in dates if len(date[1]) < 4 for place in (1, 3) if int(date[place]) > 12}


def name(text: str) -> str:
    if len(text) > MAX_NAME or _UNPRINTABLE.search(text):
        raise BadInput(f"{quoted(text)} is not a name; give at most {MAX_NAME} printable characters")
    # macOS can store an accent as a separate character, which would make two tenants of one.
    return unicodedata.normalize("NFC", text)


def _in_figures(date: re.Match[str]) -> str:
    """From `9 Oct 2017` or `October 9, 2017`."""
    return f"{date[4]}-{_MONTHS.index(date[2].lower()) + 1}-{date[1] or date[3]}"


def _at_most(value: _Number, most: float, text: str) -> _Number:
    if value > most:
        raise BadInput(f"{quoted(text)} is past the limit of {most:,.0f}; check its unit")
    return value
