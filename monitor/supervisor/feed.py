"""One launch's metrics, parsed on a thread of their own so that the trainer's output never waits for a reader."""

import io
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monitor.logs.entries import Entry, LogError, Reading
from monitor.logs.files import Tail
from monitor.logs.text import read_text
from trainer_agent.errors import warn

# Output that may wait to be parsed. More is still passed on, but not read.
BACKLOG_BYTES = 64 << 20
POLL_SECONDS = 0.1


class Feed:
    """Reads what `hear` is given, or else what is added to `log`."""

    def __init__(self, reading: Reading, log: Path | None) -> None:
        self.reading, self._log = reading, log
        self._entries: deque[Entry] = deque()
        self._ended = threading.Event()
        self._heard = _Heard()
        raw = Tail(log, lambda: not self._ended.wait(POLL_SECONDS), only_new=True) if log else self._heard
        self._text = io.TextIOWrapper(io.BufferedReader(raw), "utf-8-sig", "replace")
        self._thread = threading.Thread(target=self._parse, name="steadyrun-reader", daemon=True)
        self._thread.start()

    def hear(self, lines: bytes) -> None:
        if not self._log:
            self._heard.add(lines)

    def take(self) -> Iterator[Entry]:
        for _ in range(len(self._entries)):
            yield self._entries.popleft()

    def finish(self) -> None:
        self._ended.set()
        self._heard.end()
        self._thread.join()

    def _parse(self) -> None:
        while True:
            try:
                for entry in read_text(self._text, self._log.suffix if self._log else "", self.reading):
                    self._entries.append(entry)
                return
            except LogError as error:
                warn(f"a line of the trainer's log was left out ({error})")
            except OSError as error:
                warn(f"cannot read {self._log} ({error}), so the run is no longer watched")
                return


class _Heard(io.RawIOBase):
    def __init__(self) -> None:
        self._data = bytearray()
        self._changed = threading.Condition()
        self._ended = self._overflowed = False

    def readable(self) -> bool:
        return True

    def add(self, lines: bytes) -> None:
        with self._changed:
            if len(self._data) < BACKLOG_BYTES:
                # A reader would hold a line that ends in a carriage return until it saw the next byte.
                self._data += lines + b"\n" if lines.endswith(b"\r") else lines
                self._changed.notify()
            elif not self._overflowed:
                self._overflowed = True
                warn("the trainer prints faster than it can be read, so some steps may be missed; see --log")

    def end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify()

    def readinto(self, buffer: Any) -> int:
        with self._changed:
            self._changed.wait_for(lambda: self._data or self._ended)
            size = min(len(buffer), len(self._data))
            buffer[:size] = self._data[:size]
            del self._data[:size]
            return size
