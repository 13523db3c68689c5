"""What has been decoded for charts, kept so that a redraw reads only the records that are new."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, NamedTuple

MEMO_BYTES = 32 << 20
# What Python takes for an entry beside its arrays.
_OVERHEAD = 1000


class Memo:
    """Forgets what was used least recently once it holds `limit` bytes. Entries are never changed, only replaced."""

    def __init__(self, limit: int = MEMO_BYTES) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._room, self._lock = limit, threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, entry: Any, size: int) -> None:
        with self._lock:
            self._room += self._entries.pop(key, (None, 0))[1] - size - _OVERHEAD
            self._entries[key] = entry, size + _OVERHEAD
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]


class RunMemo(NamedTuple):
    """One run's part of a memo. Its time of creation tells it from a deleted run that had the same ids."""

    memo: Memo
    created_at: float

    def get(self, *key: Hashable) -> Any:
        return self.memo.get((self.created_at, key))

    def put(self, entry: Any, size: int, *key: Hashable) -> None:
        self.memo.put((self.created_at, key), entry, size)
