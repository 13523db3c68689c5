"""Batches that wait on disk until the collector has acknowledged them.

One process writes one folder, `spool/RUN/WRITER/`, and holds its lock. Each `*.batch` file is a row of frames, each a
CRC-32 followed by a `protocol.Batch` in MessagePack. A folder whose lock is free was left behind, and anyone may
deliver it.
"""

import os
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer_agent.delivery.batches import PackedBatch, join, read_frames
from trainer_agent.errors import warn
from trainer_agent.files import Claim, write_atomically

DISK_LIMIT = 2 << 30
# Holds the batches while the disk refuses them.
MEMORY_LIMIT = 64 << 20
# A file grows to about this size, and is sent in one request if it can be.
SEGMENT_BYTES = 512 << 10
UNLOCKED_SILENCE_SECONDS = 3600


@dataclass(slots=True)
class _Segment:
    # None if the disk refused it.
    path: Path | None
    size: int = 0
    # Of the segments on disk, only the oldest and the newest are in memory too.
    batches: list[PackedBatch] | None = None
    growing: bool = False


class Spool:
    """A queue of batches, for one appending and one consuming thread."""

    def __init__(self, folder: Path, url: str, limit: int = DISK_LIMIT) -> None:
        self.folder, self.url, self._limit = folder, url, limit
        self._claim: Claim | None = None
        self._segments: deque[_Segment] = deque()
        self._lock = threading.Lock()
        self._bytes = self._in_memory = self._files = 0
        self._disk_failed = False
        # Why the collector last refused a record, so that a row of like refusals costs one warning.
        self.refusal = ""

    @classmethod
    def create(cls, home: Path, run_id: str, url: str, limit: int = DISK_LIMIT) -> "Spool":
        # Writers are delivered in order of name, even if the clock has gone back.
        run, now = home / "spool" / run_id, time.time_ns()
        newest = max((int(path.name[:19]) for path in run.glob("[0-9]" * 19 + "-*")), default=0)
        return cls(run / f"{now if now > newest else newest + 10**9:019}-{secrets.token_hex(4)}", url, limit)

    @property
    def began(self) -> float:
        return int(self.folder.name[:19]) / 1e9

    @classmethod
    def left_behind(cls, home: Path, run_id: str = "*") -> Iterator["Spool"]:
        """Claim, oldest first, each spool whose writer is gone. It is released when the caller moves on."""
        for marker in sorted((home / "spool").glob(f"{run_id}/*/url")):
            try:
                spool = cls(marker.parent, marker.read_text(errors="replace"))
                spool._claim = Claim(marker.with_name("lock"))
            except OSError:
                continue
            # Where the file system has no locks, only a long silence shows that the writer is gone.
            if not spool._claim.held and time.time() - spool.folder.stat().st_mtime < UNLOCKED_SILENCE_SECONDS:
                continue
            try:
                for path in sorted(spool.folder.glob("*.batch")):
                    spool._segments.append(_Segment(path, path.stat().st_size))
                yield spool
            finally:
                spool.close()

    def siblings_wait(self) -> bool:
        """Whether an earlier writer of the same run still has batches on disk."""
        return any(path.parent.name < self.folder.name for path in self.folder.parent.glob("*/*.batch"))

    def __len__(self) -> int:
        return len(self._segments)

    @property
    def full(self) -> bool:
        return self._bytes >= self._limit or self._in_memory >= MEMORY_LIMIT

    def append(self, batch: PackedBatch) -> None:
        frame = batch.frame()
        with self._lock:
            try:
                segment = self._write(frame)
            except OSError as error:
                if not self._disk_failed:
                    warn(f"cannot write the spool ({error}); unsent data is held in memory")
                self._disk_failed = True
                segment = self._growing(on_disk=False) or self._push(None)
                self._in_memory += len(frame)
            assert segment.batches is not None
            join(segment.batches, batch)
            segment.size += len(frame)
            self._bytes += len(frame)

    def peek(self) -> tuple[PackedBatch, bool] | None:
        """The oldest batch, and whether it is the only one."""
        while self._segments:
            with self._lock:
                head = self._segments[0]
                head.growing = False
            if head.batches is None:
                head.batches = self._read(head)
            if head.batches:
                return head.batches[0], len(head.batches) == len(self._segments) == 1
            self.replace()
        return None

    def replace(self, *parts: PackedBatch) -> None:
        """Take away the batch that `peek` gave, and put `parts` in its place."""
        head = self._segments[0]
        assert head.batches is not None
        head.batches[:1] = parts
        if head.batches:
            return
        if head.path:
            with suppress(OSError):  # A file that stays is sent again, which is harmless.
                head.path.unlink()
        with self._lock:
            self._segments.popleft()
            self._bytes -= head.size
            self._in_memory -= 0 if head.path else head.size

    def close(self) -> None:
        if self._claim is None:
            return
        if not self._segments:
            shutil.rmtree(self.folder, ignore_errors=True)
            with suppress(OSError):
                self.folder.parent.rmdir()
        self._claim.release()

    def _open(self) -> None:
        if self._claim is None:
            self.folder.parents[2].mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            claim = Claim(self.folder / "lock")
            # Others find a spool by this file, so it appears only once the lock is held.
            write_atomically(self.folder / "url", self.url.encode(), sync=False)
            self._claim = claim

    def _write(self, frame: bytes) -> _Segment:
        self._open()
        segment = self._growing(on_disk=True)
        path = segment.path if segment and segment.path else self.folder / f"{self._files + 1:012}.batch"
        try:
            _append_to(path, frame)
        except OSError:
            if segment is None:
                path.unlink(missing_ok=True)
            raise
        self._files += segment is None
        return segment or self._push(path)

    def _growing(self, *, on_disk: bool) -> _Segment | None:
        last = self._segments[-1] if self._segments else None
        return last if last and last.growing and last.size < SEGMENT_BYTES and bool(last.path) == on_disk else None

    def _push(self, path: Path | None) -> _Segment:
        if len(self._segments) > 1 and self._segments[-1].path:
            self._segments[-1].batches = None
        self._segments.append(_Segment(path, batches=[], growing=True))
        return self._segments[-1]

    def _read(self, segment: _Segment) -> list[PackedBatch]:
        assert segment.path is not None
        try:
            data = segment.path.read_bytes()
        except FileNotFoundError:
            data = b""
        # A write that failed may have left a part of its frame at the end.
        batches, whole = read_frames(data[: segment.size])
        if not whole:
            warn(f"{segment.path} is damaged; the records in the damaged part are lost")
        return batches


def _append_to(path: Path, data: bytes) -> None:
    # Not `open`, whose further system calls each wait for a busy trainer to let go of the GIL.
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    try:
        while data:
            data = data[os.write(file, data) :]
    finally:
        os.close(file)
