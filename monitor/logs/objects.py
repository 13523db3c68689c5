"""JSON in its many shapes: a row, verl's file logger, trainer_state.json, NeMo-RL's metrics, lists of rows, columns."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from monitor.logs.entries import Entry, Reading, as_step, number, step_key

_WRAPPERS = ("data", "metrics", "logs")


def parse_json(text: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError:
        return None


def read_json(data: Any, reading: Reading) -> Iterator[Entry]:
    rows: Any = [data]
    if isinstance(data, list):
        rows = data
    elif not isinstance(data, dict):
        return
    elif "step" not in data or isinstance(data["step"], list):
        rows = _rows_of_document(data, reading) or rows
    for row in rows:
        if isinstance(row, dict) and (entry := entry_of(row)).values:
            yield entry


def numbers_of(row: dict[str, Any]) -> dict[str, float]:
    values: dict[str, float] = {}
    # verl's file logger writes NaN and infinity as null.
    _flatten(row, "", values, null=math.nan if row.keys() == {"step", "data"} else None)
    return values


def entry_of(row: dict[str, Any]) -> Entry:
    values = numbers_of(row)
    key = "step" if "step" in values else step_key(tuple(values | row))
    if key is None or row.get(key, 0) is None:
        return Entry(None, values, values.get("_timestamp"))
    logged = values.pop(key, None)
    step = row[key] if type(row.get(key)) is int or logged is None else logged
    return Entry(as_step(step), values, values.get("_timestamp"))


def _flatten(row: dict[str, Any], prefix: str, values: dict[str, float], null: float | None) -> None:
    for key, value in row.items():
        kind = type(value)
        if kind is float:
            values[prefix + key] = value
        elif kind is int or kind is bool:
            values[prefix + key] = float(value) if value.bit_length() < 1024 else float(str(value))
        elif kind is dict:
            _flatten(value, "" if not prefix and key in _WRAPPERS else f"{prefix}{key}/", values, null)
        elif (found := number(value) if kind is str else null if value is None else None) is not None:
            values[prefix + key] = found


def _rows_of_document(data: dict[str, Any], reading: Reading) -> list[Any] | None:
    """The rows of an object that holds a whole run, or None if it is itself a row."""
    if isinstance(data.get("log_history"), list):
        # ms-swift ends its JSON Lines with a copy of the history.
        if reading.format == "JSON Lines":
            return [{}]
        reading.format = "trainer_state.json"
        return data["log_history"]
    if reading.format == "JSON Lines":
        return None
    if data and all(isinstance(series, dict) and all(map(str.isdecimal, series)) for series in data.values()):
        reading.format = "NeMo-RL metrics"
        by_step: dict[int, dict[str, Any]] = defaultdict(dict)
        for key, series in data.items():
            for step, value in series.items():
                by_step[as_step(step)][key] = value
        return [row | {"step": step} for step, row in sorted(by_step.items())]
    lists = {key: value for key, value in data.items() if isinstance(value, list)}
    if any(reading.signal(key) or step_key((key,)) for key in data.keys() - lists.keys()):
        return None
    if steps := lists.get(step_key(tuple(lists)) or ""):
        reading.format = "JSON"
        columns = {key: column for key, column in lists.items() if len(column) == len(steps)}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    tables = [rows for rows in lists.values() if rows and isinstance(rows[0], dict)]
    return max(tables, key=len, default=None)
