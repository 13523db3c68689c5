"""The host copies that saves are written from, kept afterwards so that a rollback need not read the disk."""

import mmap
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainer_agent.recovery import memory
from trainer_agent.signals.norms import shard

# Of the memory that is available, for all the ranks of a host together.
DEFAULT_SHARE = 1 / 3
# Bytes of a host that are never counted as available.
RESERVE = 1e9
# Bytes a second that one rank could plausibly fill. Memory is looked at often enough to stay ahead of that.
FILL_RATE = 20e9
ALIGNMENT = 64


class Snapshot:
    """This rank's tensors, copied to the host."""

    def __init__(self, tensors: Mapping[str, Tensor], allocate: Callable[[int], mmap.mmap]) -> None:
        shards = {name: shard(tensor.detach()) for name, tensor in tensors.items()}
        plain = {name: each for name, each in shards.items() if _is_plain(each) and each.numel()}
        offsets = [0, *accumulate(-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in plain.values())]
        self.size = offsets[-1]
        self.block = allocate(self.size)
        # Other kinds, such as quantised weights, are of unknown size and have their own ways of being copied.
        self.keepable = all(map(_is_plain, shards.values()))
        self.tensors: dict[str, Tensor] = {}
        places = dict(zip(plain, offsets, strict=False))
        for name, tensor in tensors.items():
            if name not in plain:
                self.tensors[name] = tensor.detach().to("cpu", copy=True)
                continue
            source = plain[name]
            copy = torch.frombuffer(self.block, dtype=source.dtype, count=source.numel(), offset=places[name])
            copy = copy.view(source.shape).copy_(source)
            if isinstance(tensor, DTensor):  # Not `from_local`, which would move the copy back to the mesh's device.
                copy = DTensor(copy, tensor._spec, requires_grad=False)
            self.tensors[name] = copy


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


class Shelf:
    """One rank's snapshots, by checkpoint folder. A thread gives them up, least wanted first, as memory runs short."""

    def __init__(self, memory_gb: float | None, ranks_on_host: int) -> None:
        self._memory_gb, self._ranks_on_host = memory_gb, ranks_on_host
        self._wanted: list[Path] = []
        self._held: dict[Path, Snapshot] = {}
        self._pinned: Path | None = None
        self._unused: mmap.mmap | None = None
        self._watched = False
        self._lock = threading.RLock()

    def keep(self, folders: Sequence[Path]) -> None:
        with self._lock:
            self._wanted = list(folders)
            before = dict(self._held)
            self._trim()
            if folders:  # A save follows. Pages that are mapped already fill several times faster.
                self._unused = next((each.block for folder, each in before.items() if folder not in self._held), None)

    def allocate(self, size: int) -> mmap.mmap:
        with self._lock:
            unused, self._unused = self._unused, None
        return unused if unused and len(unused) >= size > len(unused) * 0.99 else memory.allocate(size)

    def add(self, folder: Path, snapshot: Snapshot) -> None:
        with self._lock:
            if snapshot.keepable:
                self._held[folder] = snapshot
                self._trim()
            if self._held and not self._watched:
                self._watched = True
                threading.Thread(target=_watch, args=[weakref.ref(self)], name="steadyrun-memory", daemon=True).start()

    def pin(self, folder: Path | None) -> Snapshot | None:
        """Exempt one snapshot, or none, from being given up."""
        with self._lock:
            self._pinned = folder
            return self.pinned(folder) if folder else None

    def pinned(self, folder: Path) -> Snapshot | None:
        return self._held.get(folder) if folder == self._pinned else None

    def relieve(self) -> float | None:
        """Give up what no longer fits. Returns the seconds until it should be done again, if anything is left."""
        with self._lock:
            free = self._trim()
            self._watched = bool(self._held)
            return min(max(free / FILL_RATE, 0.02), 1) if self._held else None

    def _trim(self) -> float:
        """Returns this rank's share of the memory that was free."""
        free = (memory.available() - RESERVE) / self._ranks_on_host
        sizes = [snapshot.size for snapshot in self._held.values()]
        spare = free + sum(sizes)
        # Either way, the next save's copy has room.
        room = spare * DEFAULT_SHARE
        if self._memory_gb is not None:
            room = min(self._memory_gb * 1e9, spare - max(sizes, default=0))
        kept = {}
        for folder in dict.fromkeys([self._pinned, *self._wanted]):
            if folder in self._held and (self._held[folder].size < room or folder == self._pinned):
                kept[folder] = self._held[folder]
                room -= kept[folder].size
        self._held, self._unused = kept, None
        return free


def _watch(reference: weakref.ref[Shelf]) -> None:
    while (shelf := reference()) and (pause := shelf.relieve()):
        del shelf  # A trainer that is done with its state must not be kept from freeing it.
        time.sleep(pause)
