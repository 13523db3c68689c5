"""Host memory: how much there is to spare, and blocks of it that can be given back at once."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MADV_WIPEONFORK = 18  # Linux's number, which Python does not name.

# By file system: a cgroup's limits, its usage, and the entries of memory.stat that it could give back.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", "(?:in)?active_file"),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_(?:in)?active_file"),
}


def allocate(size: int) -> mmap.mmap:
    """Outside the allocator's heap, so that dropping it really frees it."""
    block = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        block.madvise(MADV_WIPEONFORK)  # A forked data loader would otherwise hold on to it.
    return block


def available(proc: Path = Path("/proc")) -> int:
    """Bytes that this process could take now, under the tightest of the host and its cgroups. 0 if unknown."""
    try:
        room = _total(proc / "meminfo", "MemAvailable:") << 10
        for path, usage, reclaimable in _limits(proc):
            # With no limit, version 2 says "max" and version 1 a number near 2^63.
            if (limit := path.read_text().strip()) != "max" and int(limit) < 1 << 62:
                used = int(path.with_name(usage).read_text()) - _total(path.with_name("memory.stat"), reclaimable)
                room = min(room, int(limit) - used)
        return max(0, room)
    except (OSError, ValueError):
        return 0


@cache
def _limits(proc: Path) -> list[tuple[Path, str, str]]:
    found = []
    for kind, folder in _cgroups(proc):
        names, usage, reclaimable = _CGROUP_FILES[kind]
        found += [(folder / name, usage, reclaimable) for name in names if (folder / name).exists()]
    return found


def _cgroups(proc: Path) -> Iterator[tuple[str, Path]]:
    """This process's memory cgroups and their ancestors: a scheduler often limits the job and not the task."""
    own = {}
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (proc / "self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, mount, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in own:
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((kind, mount / each) for each in (inside, *inside.parents))


def _total(path: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"^{name} +(\d+)", path.read_text(), re.MULTILINE)))
