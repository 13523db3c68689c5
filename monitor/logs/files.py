"""Opens a log, whatever its format, and follows one that is still being written."""

import io
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from monitor.logs.entries import Entry, LogError, Reading
from monitor.logs.inflating import inflate
from monitor.logs.numbering import numbered
from monitor.logs.tensorboard import is_event_file, read_events
from monitor.logs.text import read_text


def read_entries(path: Path, reading: Reading, wait: Callable[[], bool] | None = None) -> Iterator[Entry]:
    """The entries of a file, of a folder's event files, or of `-`.

    With `wait`, the file is followed: at its end `wait` is called, and reading goes on for as long as that is True.
    """
    try:
        files = _event_files(path) if path.is_dir() else [path]
        entries = (entry for file in files for entry in _read(file, reading, wait if file == files[-1] else None))
        yield from numbered(entries, reading)
    except (OSError, zlib.error) as error:
        raise LogError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _event_files(folder: Path) -> list[Path]:
    # Their names start with the time, and each restart writes a new one.
    files = sorted(file for file in folder.rglob("*tfevents*") if file.is_file())
    if not files:
        raise LogError("is a folder with no TensorBoard event files; name the log file itself")
    if len(runs := sorted({str(file.parent) for file in files})) > 1:
        raise LogError(f"has event files in {len(runs)} folders; name one, such as {runs[0]}")
    return files


def _read(path: Path, reading: Reading, wait: Callable[[], bool] | None) -> Iterator[Entry]:
    stream: Any
    if wait and (str(path) == "-" or path.is_fifo()):
        raise LogError("is a pipe, and only a file can be followed; write the log to one with tee")
    if str(path) == "-":
        stream = sys.stdin.buffer
    else:
        stream = io.BufferedReader(Tail(path, wait) if wait else io.FileIO(path), 1 << 16)
    with stream:
        try:
            if stream.peek(2).startswith(b"\x1f\x8b"):
                if wait:
                    raise LogError("is compressed, so it cannot be followed")
                stream = inflate(stream)
            head = stream.peek(16)
            if is_event_file(head):
                yield from read_events(stream, reading)
            elif head.startswith((b"\xff\xfe", b"\xfe\xff")):
                raise LogError("is UTF-16 text; save it as UTF-8")
            else:
                suffix = Path(path.name.lower().removesuffix(".gz")).suffix
                with io.TextIOWrapper(stream, "utf-8-sig", "replace") as text:
                    yield from read_text(text, suffix, reading)
        except EOFError:
            reading.notes["cut"] = "The compressed file is cut short, so its end is missing."


class Tail(io.RawIOBase):
    """A growing file. When it is written anew, as verl's is at each start, the new content follows the old."""

    def __init__(self, path: Path, wait: Callable[[], bool], *, only_new: bool = False) -> None:
        """With `only_new`, what the file holds now is passed over, and it need not exist yet."""
        self._path, self._wait = path, wait
        self._following = True
        self._position = 0
        self._recent = b""
        if not only_new:
            path.open("rb").close()
        elif path.exists():
            with path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - 256))
                self._recent, self._position = file.read(256), file.tell()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (data := self._more(len(buffer))) and self._following:
            self._following = self._wait()
        buffer[: len(data)] = data
        return len(data)

    def _more(self, size: int) -> bytes:
        try:
            with self._path.open("rb") as file:
                file.seek(self._position - len(self._recent))
                if file.read(len(self._recent)) != self._recent:
                    self._position, self._recent = 0, b""
                    return b"\n"
                data = file.read(size)
        except FileNotFoundError:  # between a rotation's two renames
            return b""
        self._position += len(data)
        self._recent = (self._recent + data)[-256:]
        return data
