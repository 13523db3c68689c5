"""The trainer's side of delivery: `put` only appends to a queue; a thread numbers and spools the records."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from trainer_agent.delivery.batches import PackedBatch
from trainer_agent.delivery.client import Client, pack
from trainer_agent.delivery.sender import Listener, Sender
from trainer_agent.delivery.spool import DISK_LIMIT, SEGMENT_BYTES, Spool
from trainer_agent.delivery.tables import LoggedStep, Scalars, Table
from trainer_agent.errors import logger, warn
from trainer_agent.protocol import NoticeRecord, Origin, Wire

# How long the writer lets records gather, so that a fast loop wakes it rarely.
GATHER_SECONDS = 0.02
# So many times it then looks for more by itself. Waking a thread costs the trainer more than all the rest of `log`.
LINGER_ROUNDS = 5
# A loop that does nothing but log would outrun the writer. At this many records it lets the writer catch up.
QUEUE_LIMIT = 5000

# A record as a model, as plain data, or as a function that the writer thread calls since it may wait for the GPU.
type Item = Wire | LoggedStep | dict[str, Any] | Callable[[], dict[str, Any]]


class Outbox:
    def __init__(self, client: Client, run_id: str, listener: Listener | None = None, limit: int = DISK_LIMIT) -> None:
        self._spool = Spool.create(client.home, run_id, client.url, limit)
        self.began = self._spool.began
        self._queue: SimpleQueue[Item | threading.Event] = SimpleQueue()
        self._hurry = threading.Event()
        self._closed = self._stuck = False
        self._origin: dict[str, Any] = {}
        self._setup: bytes | None = None
        self._number = self._taken = self._bytes = 0
        self._records: list[bytes] = []
        self._table: Table | None = None
        self._dropped: tuple[int, int] | None = None
        self._setup_missed = False
        self.sender = Sender(client, self._spool, run_id, listener, self._repeat_setup)
        threading.Thread(target=self._write_forever, name="steadyrun-spool", daemon=True).start()

    def put(self, item: Item) -> None:
        """Queue a record. An `Origin` starts the attempt to which the following records belong."""
        self._queue.put(item)
        if self._queue.qsize() > QUEUE_LIMIT and not self._stuck:
            # A disk that hangs must not hang the trainer too.
            self._stuck = not self.settle(1)

    def settle(self, patience: float = 30) -> bool:
        """Wait until everything queued is in the spool."""
        done, taken = threading.Event(), self._taken
        self._queue.put(done)
        self._hurry.set()
        while not done.wait(patience):
            if taken == self._taken:
                return False
            taken = self._taken
        return True

    def flush(self, patience: float = 5, *, retry: bool = True) -> bool:
        """Wait until the collector has everything. False once it fails, or makes no progress for `patience` seconds.

        Without `retry`, a collector that is known to be away is not waited for at all.
        """
        return self.settle() and self.sender.wait(patience, retry=retry)

    def close(self, patience: float = 5) -> bool:
        delivered = self.flush(patience)
        self._closed = True
        self._queue.put(threading.Event())
        self.sender.close()
        if not delivered:
            warn(f"unsent data waits in {self._spool.folder}; `steadyrun upload` delivers it")
        return delivered

    def _repeat_setup(self) -> None:
        """A collector that has lost records, perhaps with its whole database, must learn again what it may do."""
        self._setup_missed = True

    def _write_forever(self) -> None:
        idle_rounds = 0
        while not self._closed:
            items = [self._queue.get()] if idle_rounds >= LINGER_ROUNDS else []
            self._hurry.wait(GATHER_SECONDS)
            self._hurry.clear()
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            idle_rounds = 0 if items else idle_rounds + 1
            for item in items:
                try:
                    self._take(item)
                except Exception:  # One bad record must not end delivery.
                    logger.exception("steadyrun: a record was dropped")
                self._taken += 1
            self._write()
            self._stuck = False

    def _take(self, item: Item | threading.Event) -> None:
        if isinstance(item, tuple):
            self._add_row(*item)
        elif isinstance(item, threading.Event):
            self._write()
            item.set()
        elif isinstance(item, Origin):
            self._end_table()
            self._end_gap()
            self._write()
            self._origin, self._number = item.model_dump(), 0
        else:
            self._add(item.model_dump() if isinstance(item, Wire) else item() if callable(item) else item)

    def _add_row(self, step: int, time: float, logged: list[Scalars]) -> None:
        if not any(names for names, _ in logged) or self._drops(step):
            return
        if not (self._table and self._table.fits(logged)):
            self._end_table()
            self._end_gap()
            self._table = Table(logged)
        self._table.add(step, time, logged)
        if self._bytes + self._table.size >= SEGMENT_BYTES:
            self._write()

    def _add(self, record: dict[str, Any]) -> None:
        # Records of checkpoints and commands are few and never dropped.
        if record["type"] == "step" and self._drops(record["step"]):
            return
        self._end_table()
        self._end_gap()
        self._pack(record)
        if self._bytes >= SEGMENT_BYTES:
            self._write()

    def _pack(self, record: dict[str, Any]) -> None:
        packed = pack(record)
        if record["type"] == "setup":
            self._setup, self._setup_missed = packed, False
        elif self._setup_missed and self._setup:
            # Only once, in case the gap is where the collector refused this very record.
            self._records.append(self._setup)
            self._setup = None
        self._records.append(packed)
        self._bytes += len(packed)

    def _drops(self, step: int) -> bool:
        if not self._spool.full:
            return False
        if self._dropped is None:
            warn("the spool is full; steps are dropped until the collector takes some")
        self._dropped = ((self._dropped or (step,))[0], step)
        return True

    def _end_table(self) -> None:
        table, self._table = self._table, None
        if table:
            self._pack(table.record())

    def _end_gap(self) -> None:
        if self._dropped:
            first, last = self._dropped
            message = f"Steps {first} to {last} were dropped because the spool was full."
            self._pack(NoticeRecord(kind="gap", step=first, message=message).model_dump())
            self._dropped = None

    def _write(self) -> None:
        self._end_table()
        if self._records:
            batch = PackedBatch(self._origin, self._number, self._records)
            self._number, self._records, self._bytes = batch.end, [], 0
            self._spool.append(batch)
            self.sender.notify()
