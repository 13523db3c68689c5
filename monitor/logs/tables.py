"""CSV: a column for each key, W&B's chart exports, or a row for each value."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from monitor.logs.entries import Entry, LogError, Reading, as_step, number, step_key

_BLANKS = {"", "-", "--", "n/a", "na", "#n/a", "null", "none", "undefined"}
_WORDS = {"true": 1.0, "false": 0.0}
_NAME_COLUMNS = ("tag", "key", "metric", "name")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_POINTED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
# No column is named like this, but console lines are full of it.
_PROSE = re.compile(r"[{}\x1b]|: |='")


class Header(NamedTuple):
    names: list[str]
    delimiter: str


def header_of(line: str, reading: Reading, *, named_csv: bool) -> Header | None:
    """The line as a table's header, if it names a step column or a signal."""
    if not named_csv and _PROSE.search(line):
        return None
    for delimiter in sorted(",;\t|", key=line.count, reverse=True):
        try:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        except csv.Error:
            return None
        known = bool(step_key(tuple(names))) + sum(bool(reading.signal(name.rpartition(" - ")[2])) for name in names)
        if known >= (1 if named_csv else 2) and not any(number(name) is not None for name in names):
            return Header(names, delimiter)
    return None


def read_table(header: Header, lines: Iterator[str], header_line: int, reading: Reading) -> Iterator[Entry]:
    keys = _keys(header.names, reading)
    step_name = step_key(tuple(keys))
    step_at = keys.index(step_name) if step_name else None
    plain = [key.lower() for key in keys]
    name_at = next((plain.index(name) for name in _NAME_COLUMNS if name in plain and "value" in plain), None)
    signals = {key for key in keys if reading.signal(key) or key == step_name}
    ended, exhausted = True, False

    def tracked() -> Iterator[str]:
        nonlocal ended, exhausted
        for line in lines:
            ended = line.endswith("\n")
            yield line
        exhausted = True

    rows = csv.reader(tracked(), delimiter=header.delimiter, skipinitialspace=True)
    try:
        for cells in rows:
            if len(cells) > len(keys) and any(cells[len(keys) :]):
                raise LogError(f"it has {len(cells)} cells, but the header has {len(keys)}")
            # Only a quote that is still open makes the reader look past the last line.
            if exhausted and (swallowed := cells[-1].rstrip().count("\n")):
                opened = header_line + rows.line_num - swallowed
                reading.notes["cut"] = f"A quote on line {opened} is never closed, so the rest is left out."
            if exhausted or (len(cells) < len(keys) and not ended):
                cells = cells[:-1]  # the file ends inside this row, perhaps inside a number
            try:
                values = {key: float(cell) for key, cell in zip(keys, cells, strict=False) if cell and key}
            except ValueError:
                if [cell.strip() for cell in cells] == header.names:
                    continue
                if step_at is not None and not any(map(str.isdigit, "".join(cells[step_at : step_at + 1]))):
                    cells = []  # a row of totals or units, or a comment
                    reading.skip(header_line + rows.line_num)
                values = _careful(keys, cells, signals, header.delimiter)
            if step_name and step_name not in values:
                if values:
                    reading.skip(header_line + rows.line_num)
                continue
            # Where commas are decimal, points group thousands.
            if header.delimiter == ";" and step_at is not None and _POINTED.fullmatch(text := cells[step_at].strip()):
                raise LogError(f"the step {text!r} is ambiguous; write steps without points")
            step = as_step(values.pop(step_name)) if step_name else None
            if name_at is not None:
                value = values.get(keys[plain.index("value")])
                values = {cells[name_at].strip(): value} if value is not None and name_at < len(cells) else {}
            if values:
                yield Entry(step, values, values.get("_timestamp"))
    except (LogError, csv.Error) as error:
        raise LogError(f"line {header_line + rows.line_num}: {error}") from None


def _keys(names: list[str], reading: Reading) -> list[str]:
    """The key of each column, or "" for one to leave out. W&B names its columns `RUN - KEY`."""
    reading.format = "CSV"
    keys = names
    if any(" - " in name for name in names) and not any(reading.signal(name) for name in names if " - " not in name):
        reading.format = "W&B CSV export"
        columns = [name.rpartition(" - ") for name in names]
        runs = list(dict.fromkeys(run for run, _, _ in columns if run))
        chosen = runs[0] if len(runs) == 1 and reading.run is None else reading.run
        if chosen not in runs:
            raise LogError(f"choose one of the export's runs with --run: {', '.join(map(repr, runs))}")
        keys = [key if run in ("", chosen) and not key.endswith(("__MIN", "__MAX")) else "" for run, _, key in columns]
        # A run's own column may repeat the chart's x axis.
        named = set(names)
        keys = ["" if key != name and key in named else key for key, name in zip(keys, names, strict=True)]
    if repeated := next((key for key, count in Counter(keys).items() if key and count > 1), None):
        raise LogError(f"two columns are named {repeated!r}; rename or remove one")
    return keys


def _careful(keys: list[str], cells: list[str], signals: set[str], delimiter: str) -> dict[str, float]:
    """A row with cells that are not plain numbers. Text is fine, except where a signal should be."""
    values = {}
    for key, raw in zip(keys, cells, strict=False):
        cell = raw.strip()
        if not key or cell.lower() in _BLANKS:
            continue
        if _DECIMAL_COMMA.fullmatch(cell) and (delimiter == ";" or not _THOUSANDS.fullmatch(cell)):
            cell = cell.replace(",", ".")
        value = _WORDS.get(cell.lower(), number(cell.replace("\N{MINUS SIGN}", "-")))
        if value is not None:
            values[key] = value
        elif key in signals:
            raise LogError(
                f"{raw!r:.40} in column {key!r} is not a plain number; write it like 1234.5, or leave it empty"
            )
    return values
