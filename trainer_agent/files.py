"""File operations that stay right when the process is killed or forks."""

import errno
import fcntl
import os
import weakref
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, mode: int = 0o666, sync: bool = True) -> None:
    """Readers see the old contents or the new. With `sync` that holds after a power cut too."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


class Spare:
    """Disk space that is set aside, so that a small file can still be replaced when the disk is full."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size, self._whole = path, size, False

    def write(self, path: Path, data: bytes) -> None:
        try:
            write_atomically(path, data)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            self._whole = False
            self._path.unlink(missing_ok=True)
            write_atomically(path, data)
        finally:
            with suppress(OSError):
                if not self._whole:
                    # Zeros would take no room where the file system compresses.
                    self._path.write_bytes(os.urandom(self._size))
                    self._whole = True


class Claim:
    """An exclusive lock that ends with its process. Raises BlockingIOError when another holds it."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self.held = True
        _claims.add(self)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some cluster file systems have no locks. The collector still fences a second writer.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                self.release()
                raise
            self.held = False

    def release(self) -> None:
        self._file.close()


def _release_in_child() -> None:
    # A data-loader worker that outlives a killed trainer must not keep its locks.
    for claim in list(_claims):
        claim.release()


_claims: weakref.WeakSet[Claim] = weakref.WeakSet()
os.register_at_fork(after_in_child=_release_in_child)
