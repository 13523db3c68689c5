"""Reading a gzipped log, unless it expands as no log does."""

import gzip
import io
from typing import IO, Any

from monitor.logs.entries import LogError

# A flood of one repeated warning comes to about 300; only a run of a few repeated bytes gets further.
MAX_EXPANSION = 500
FREE_BYTES = 1 << 20


def inflate(compressed: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Inflated(compressed), 1 << 16)


class _Counted(io.RawIOBase):
    """A pipe cannot tell how far it has been read."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.count = stream, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto1(buffer)
        self.count += size
        return size


class _Inflated(_Counted):
    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = _Counted(compressed)
        super().__init__(gzip.GzipFile(fileobj=self._compressed, mode="rb"))

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        if self.count > FREE_BYTES + MAX_EXPANSION * self._compressed.count:
            raise LogError(f"expands more than {MAX_EXPANSION} times; if it really is a log, unpack it with gunzip")
        return size
