"""Copying the trainer's output to ours, byte for byte, and its lines to a listener."""

import os
import select
import termios
import threading
import tty
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from monitor.logs.text import MAX_LINE

STDOUT, STDERR = 1, 2
# A daemon that the trainer left behind may go on writing. What the trainer itself wrote fits in this many reads.
LAST_READS = 64


@dataclass
class _Stream:
    target: int
    unfinished: bytes = b""


class Output:
    """The trainer sees a terminal where we have one, and a single stream where both of ours are the same."""

    def __init__(self, hear: Callable[[bytes], None]) -> None:
        self._hear = hear
        self._streams: dict[int, _Stream] = {}
        self.child_ends = {STDOUT: self._open(STDOUT)}
        self.child_ends[STDERR] = self.child_ends[STDOUT] if os.path.sameopenfile(1, 2) else self._open(STDERR)
        self._ending = False
        self._thread = threading.Thread(target=self._copy, name="steadyrun-output", daemon=True)

    def start(self) -> None:
        for end in set(self.child_ends.values()):
            os.close(end)
        self._thread.start()

    def finish(self) -> None:
        self._ending = True
        self._thread.join()

    def _open(self, target: int) -> int:
        if os.isatty(target):
            source, end = os.openpty()
            tty.setraw(end)
            termios.tcsetwinsize(end, termios.tcgetwinsize(target))
        else:
            source, end = os.pipe()
        os.set_blocking(source, False)
        self._streams[source] = _Stream(target)
        return end

    def _copy(self) -> None:
        reads_left = LAST_READS
        while self._streams and reads_left:
            ending = self._ending
            if not select.select(list(self._streams), [], [], 0 if ending else 0.1)[0] and ending:
                break
            reads_left -= ending
            # Standard output is read first and heard last, so a progress bar is never behind the line that it numbers.
            chunks = [(source, stream, _read(source)) for source, stream in self._streams.items()]
            for source, stream, data in reversed(chunks):
                if data:
                    _write(stream.target, data)
                    self._split(stream, data)
                elif data is not None:
                    self._close(source)
        for source, stream in list(self._streams.items()):
            _hand_over(source, stream.target)
            self._close(source)

    def _split(self, stream: _Stream, data: bytes) -> None:
        if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            self._hear(stream.unfinished + data[:end])
            stream.unfinished = data[end:]
        else:
            stream.unfinished = stream.unfinished + data if len(stream.unfinished) < MAX_LINE else b""

    def _close(self, source: int) -> None:
        os.close(source)
        self._hear(self._streams.pop(source).unfinished + b"\n")


def _hand_over(source: int, target: int) -> None:
    """What the trainer left running would die of a broken pipe once we are gone."""
    os.set_blocking(source, True)
    streams = [(os.POSIX_SPAWN_DUP2, source, 0), (os.POSIX_SPAWN_DUP2, target, STDOUT), (os.POSIX_SPAWN_CLOSE, STDERR)]
    with suppress(OSError):
        os.posix_spawnp("cat", ["cat"], os.environ, file_actions=streams, setsigmask=[])


def _read(source: int) -> bytes | None:
    """None if nothing waits, and empty at the end."""
    try:
        return os.read(source, 1 << 20)
    except BlockingIOError:
        return None
    except OSError:  # How a terminal ends.
        return b""


def _write(target: int, data: bytes) -> None:
    # With our own output gone or its disk full, the trainer still goes on.
    with suppress(OSError):
        while data:
            select.select([], [target], [])
            with suppress(BlockingIOError):
                data = data[os.write(target, data) :]
