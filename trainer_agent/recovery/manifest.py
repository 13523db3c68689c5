"""Checksums of a checkpoint's files, so that a damaged one is found before a load has changed anything."""

import json
import os
import zlib
from pathlib import Path

from trainer_agent.files import write_atomically
from trainer_agent.ranks import RankError, Ranks
from trainer_agent.recovery.ledger import LOCK_NAME

# Steadyrun's own files, out of the way of whatever `save` writes.
OWN_FOLDER = ".steadyrun"
MANIFEST = f"{OWN_FOLDER}/manifest.json"


class UnreadableError(Exception):
    """The file system failed, on some rank or on all. The checkpoint may well be whole."""


def seal(folder: Path, ranks: Ranks) -> int:
    """Flush and checksum every file, the ranks sharing the work. Returns the total size."""
    names = ranks.lead(lambda: sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()))
    own = names[ranks.rank :: ranks.size]
    shares = ranks.together(lambda: {name: _checksum(folder / name, sync=True) for name in own})
    files = {name: entry for share in shares for name, entry in share.items()}
    ranks.lead(lambda: write_atomically(folder / MANIFEST, json.dumps(files).encode()))
    return sum(size for size, _ in files.values())


def verify(folder: Path, ranks: Ranks, *, unread: str | None = None) -> None:
    """Raises RankError on every rank if a file is missing or has changed, and UnreadableError if that cannot be told.

    Of files with the suffix `unread`, only the size is checked.
    """

    def first_suspect() -> tuple[str, str] | None:
        name = MANIFEST
        try:
            files = _listing(folder)
            for name in sorted(files)[ranks.rank :: ranks.size]:
                _check(folder, name, files, unread)
        except Exception as error:
            return name, f"{error}{f', on rank {ranks.rank}' if ranks.size > 1 else ''}"
        return None

    if suspects := list(filter(None, ranks.together(first_suspect))):
        # Damage is final, so one node with a bad mount must not be believed.
        if damage := ranks.lead(lambda: next((why for name, why in suspects if _damaged(folder, name, unread)), None)):
            raise RankError(damage)
        raise UnreadableError(f"checkpoint {folder.name} cannot be read ({suspects[0][1]})")


def _damaged(folder: Path, name: str, unread: str | None) -> bool:
    try:
        files = _listing(folder)
        if name != MANIFEST:
            _check(folder, name, files, unread)
    except FileNotFoundError:
        # Unless the whole file system is away. Saves may since have filled its mount point, but not with the lock.
        return os.path.exists(folder.parent / LOCK_NAME)
    except OSError:
        return False
    except (ValueError, TypeError):
        return True
    return False


def _listing(folder: Path) -> dict[str, list[int]]:
    return dict(json.loads((folder / MANIFEST).read_bytes()))


def _check(folder: Path, name: str, files: dict[str, list[int]], unread: str | None) -> None:
    path, (size, crc) = folder / name, files[name]
    if path.stat().st_size != size or (path.suffix != unread and _checksum(path) != [size, crc]):
        raise ValueError(f"{name} has changed since it was saved")


def _checksum(path: Path, *, sync: bool = False) -> list[int]:
    size = crc = 0
    with path.open("rb") as file:
        if sync:
            os.fsync(file.fileno())
        while block := file.read(4 << 20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return [size, crc]
