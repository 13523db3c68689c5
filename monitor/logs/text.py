"""Sends each line of a text file to the reader that it is for."""

import io
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

from pydantic_core import from_json

from monitor.logs.console import Console
from monitor.logs.entries import Entry, LogError, Reading
from monitor.logs.objects import numbers_of, parse_json, read_json
from monitor.logs.tables import header_of, read_table

# Longer lines are passed over in pieces, so a flood of output costs no memory.
MAX_LINE = 1 << 22
# A whole run as one JSON value has to be held in memory, at several times its size.
MAX_DOCUMENT = 1 << 29
# Titles and comments may stand above a table's header.
_HEADER_WITHIN = 30


def read_text(text: IO[str], suffix: str, reading: Reading) -> Iterator[Entry]:
    console = Console(reading)
    put_back: list[tuple[int, str]] = []
    lines = _lines(text, put_back, reading)
    only_json = True
    for count, line in lines:
        try:
            start = line[0] if line[0] != " " else line.lstrip()[:1]
            if not console.framework_seen and (start == "{" or (start == "[" and only_json)):
                data = parse_json(line)
                if data is None and only_json and _opens_document(line, suffix):
                    data = (
                        _parse_document(line, lines, count)
                        if suffix == ".json"
                        else parse_json(_joined(_block(line, lines, put_back))) or {}
                    )
                if data is not None:
                    expected = only_json or reading.format == "JSON Lines"
                    for entry in read_json(data, reading) if expected else _among_output(data, console, reading):
                        if reading.format is None and (entry.step is not None or reading.is_training(entry.values)):
                            reading.format = "JSON Lines" if start == "{" else "JSON"
                        yield entry
                    continue
                if reading.format == "JSON Lines" and line.lstrip().startswith('{"'):
                    reading.skip(count)
                    continue
            if only_json and not line.isspace() and not line.startswith(("#", "//", "```")):
                only_json = suffix in (".jsonl", ".ndjson")
            yield from console.read(line)
        except LogError as error:
            raise LogError(f"line {count}: {error}") from None
        if count <= _HEADER_WITHIN and reading.format is None:
            header = header_of(line, reading, named_csv=suffix in (".csv", ".tsv"))
            if header:
                yield from read_table(header, (line for _, line in lines), count, reading)
    yield from console.finish()


def _among_output(data: dict[str, Any], console: Console, reading: Reading) -> Iterator[Entry]:
    """JSON between other lines may be a config or a model's answer, whose `step` can be anything."""
    try:
        yield from (entry for entry in read_json(data, reading) if console.is_metrics(entry.values))
    except LogError:
        if console.is_metrics(numbers_of(data)):
            raise


def _lines(text: IO[str], put_back: list[tuple[int, str]], reading: Reading) -> Iterator[tuple[int, str]]:
    for count, line in enumerate(iter(partial(text.readline, MAX_LINE), ""), 1):
        if len(line) < MAX_LINE or line[-1] == "\n":
            yield count, line
        elif count == 1 and line.startswith(('{"', "[{")):  # a whole run as one JSON value
            yield count, _joined(_pieces(line, text))
        else:
            for _ in _pieces(line, text):
                pass
            reading.skip(count)
        if put_back:
            yield put_back.pop()


def _pieces(piece: str, text: IO[str]) -> Iterator[str]:
    """Of the long line that starts with `piece`."""
    yield piece
    while piece and piece[-1] != "\n":
        yield (piece := text.readline(MAX_LINE))


def _joined(pieces: Iterable[str]) -> str:
    document, size = io.StringIO(), 0
    for piece in pieces:
        if (size := size + document.write(piece)) > MAX_DOCUMENT:
            raise LogError(f"has a JSON value of over {MAX_DOCUMENT >> 20} MiB; write it as JSON Lines, a step a line")
    return document.getvalue()


def _opens_document(line: str, suffix: str) -> bool:
    return line.strip() in ("{", "[") or (suffix == ".json" and line.rstrip().endswith((",", "[", "{")))


def _parse_document(first: str, lines: Iterator[tuple[int, str]], count: int) -> Any:
    document = _joined(chain(["\n" * (count - 1), first], (line for _, line in lines)))
    try:
        return from_json(document, cache_strings="keys")
    except ValueError as error:
        raise LogError(f"the JSON that starts here is damaged or cut short: {error}") from None


def _block(first: str, lines: Iterator[tuple[int, str]], put_back: list[tuple[int, str]]) -> Iterator[str]:
    """Indented JSON at the top of a file that is not named .json: a whole run, or just a printed config."""
    yield first
    for count, line in lines:
        if line[0] not in " \t\n]}":
            put_back.append((count, line))
            break
        yield line
        if line[0] in "]}":
            break
