"""Selects SQLite's journal mode from the file system that holds the database."""

from pathlib import Path

import psutil

from trainer_agent.errors import SteadyrunError

# An allowlist, so that an unknown type gets the mode that is safe everywhere.
LOCAL_TYPES = frozenset(
    {"apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
)
# Mount options of NFS, Lustre and SMB under which a POSIX lock is not visible to other hosts.
HOST_LOCAL_LOCK_OPTIONS = frozenset(
    {"nolock", "nolocks", "locallocks", "local_lock=all", "local_lock=posix", "localflock", "noflock", "nobrl"}
)
WAL_PRAGMAS = ("journal_mode=WAL", "synchronous=NORMAL")
# With a rollback journal, NORMAL can corrupt the database in a power failure.
ROLLBACK_JOURNAL_PRAGMAS = ("journal_mode=DELETE", "synchronous=FULL")


def select_journal_pragmas(path: Path, *, shared: bool) -> tuple[str, ...]:
    """WAL keeps its index in shared memory, so on a network file system a second host would corrupt the database.

    A rollback journal needs only file locks. Without those across hosts, a `shared` database raises SteadyrunError.
    """
    path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of several mounts at one mount point, the last is the visible one.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if mount is None:
        return ROLLBACK_JOURNAL_PRAGMAS
    if mount.fstype in LOCAL_TYPES:
        return WAL_PRAGMAS
    if shared and (options := HOST_LOCAL_LOCK_OPTIONS.intersection(mount.opts.split(","))):
        raise SteadyrunError(
            f"cannot open the database {path}: {mount.mountpoint} ({mount.fstype}) is mounted with {min(options)}, so "
            "SQLite cannot lock it against other hosts. Set STEADYRUN_DATABASE_URL to a file on a local disk "
            "(sqlite:////path/steadyrun.db) or to PostgreSQL. To keep existing runs, move the file and its -wal file."
        )
    return ROLLBACK_JOURNAL_PRAGMAS
