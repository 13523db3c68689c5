"""Sends a log to the collector. The file is its own spool: the same file always gives the same numbered records."""

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from monitor.logs.analysis import check_usable, reading_for
from monitor.logs.entries import printable
from monitor.logs.log import Attempt, Log, Part
from monitor.rules import RuleSet
from trainer_agent.delivery.client import Client
from trainer_agent.errors import CollectorError
from trainer_agent.protocol import MAX_NAME_LENGTH, Heartbeat, Origin, SetupRecord, StateRecord

POLL_SECONDS = 0.5
BATCH_VALUES = 20_000


class _Ledger(BaseModel):
    """What earlier imports of a file did, so that this one numbers its records as they did."""

    run_id: str
    # The first import sorted this many entries by step. Later ones follow in the file's order.
    sorted_count: int
    # Entries sent or about to be, and their hash.
    count: int = 0
    digest: str = ""
    # The counts at which an import ended, and with it the run.
    ends: list[int] = []


@dataclass
class Imported:
    run_id: str
    log: Log


def import_log(
    path: Path,
    client: Client,
    rules: RuleSet,
    name: str,
    *,
    run: str | None = None,
    follow_until: threading.Event | None = None,
    tell: Callable[[str], None] = print,
) -> Imported:
    """Send the log. With `follow_until`, go on sending what is added to it until that event is set."""
    log = Log(reading_for(rules, run))
    upload = _Upload(path, log, client, name)
    client.request("GET", "/healthz")  # before a long read, not after it
    log.read(path, _Follower(upload, follow_until, tell).wait if follow_until else None)
    check_usable(log)
    upload.send(end=True)
    return Imported(upload.ledger.run_id, log)


class _Follower:
    """What happens each time that the reader has caught up with the file."""

    def __init__(self, upload: "_Upload", until: threading.Event, tell: Callable[[str], None]) -> None:
        self._upload, self._until, self._tell = upload, until, tell
        self._count, self._moved = 0, time.monotonic()
        self._state = "starting"

    def wait(self) -> bool:
        log = self._upload.log
        if len(log.placed) > self._count:
            self._count, self._moved = len(log.placed), time.monotonic()
        if log.has_signals:
            try:
                self._upload.send(heartbeat=Heartbeat(idle_seconds=time.monotonic() - self._moved))
            except CollectorError as error:
                if error.status is not None and error.status < 500:
                    raise
                self._become("away", f"{error}; trying again.")
            else:
                self._become("following", f"Following as run {self._upload.ledger.run_id}. Ctrl-C ends it.")
        else:
            self._become("waiting", "Waiting for the log's first step with a known signal.")
        time.sleep(POLL_SECONDS)
        return not self._until.is_set()

    def _become(self, state: str, message: str) -> None:
        if state != self._state:
            self._state = state
            self._tell(message)


class _Upload:
    ledger: _Ledger

    def __init__(self, path: Path, log: Log, client: Client, name: str) -> None:
        self.log, self._path, self._client, self._name = log, path, client, name
        self._started = time.time()
        self._ledger_path: Path | None = None
        self._hash, self._hashed = hashlib.sha256(), 0
        self._sorted: list[tuple[Attempt, Part]] = []
        # Entries turned into records so far, the attempt that they have reached, and its next record's number.
        self._done, self._attempt, self._number = 0, log.attempts[0], 0
        self._ended_at: int | None = None
        self._unsent: dict[str, Any] | None = None

    def send(self, *, end: bool = False, heartbeat: Heartbeat | None = None) -> None:
        """Send what is new. After a CollectorError, the next call goes on from the same batch."""
        self._note_in_ledger(end)
        sent = False
        while batch := self._unsent or self._next_batch():
            self._unsent = batch
            caught_up = self._done == self.ledger.count
            self._client.send(batch | {"live": heartbeat is not None, "caught_up": caught_up})
            self._unsent, sent = None, True
        if heartbeat and not sent:
            self._client.send(self._batch([]) | {"heartbeat": heartbeat.model_dump()})

    def _note_in_ledger(self, end: bool) -> None:
        first = self._ledger_path is None
        path = self._ledger_path = self._ledger_path or self._open_ledger()
        ledger, count = self.ledger, len(self.log.placed)
        ending = end and count not in ledger.ends
        if first or ending or count > ledger.count:
            ledger.count, ledger.digest = count, self._digest(count)
            ledger.ends += [count] * ending
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".new").write_text(ledger.model_dump_json())
            path.with_suffix(".new").replace(path)

    def _open_ledger(self) -> Path:
        placed, reading = self.log.placed, self.log.reading
        identity = (str(self._path.resolve()), reading.run, sorted(reading.mapped.items()), _bytes_of(placed[0][1]))
        key = hashlib.sha256(ascii(identity).encode()).hexdigest()[:16]
        path = self._client.home / "imports" / f"{key}.json"
        self.ledger = _Ledger(run_id=f"log-{key}", sorted_count=len(placed))
        try:
            earlier = _Ledger.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            pass
        else:
            if earlier.count <= len(placed) and earlier.digest == self._digest(earlier.count):
                self.ledger = earlier
            else:  # another run, with the same first line, has taken the file's place
                self.ledger.run_id += f"-{self._digest(len(placed))[:8]}"
        self._sorted = sorted(placed[: self.ledger.sorted_count], key=lambda item: (item[0].number, item[1].step))
        return path

    def _digest(self, count: int) -> str:
        for _, part in self.log.placed[self._hashed : count]:
            self._hash.update(_bytes_of(part))
        self._hashed = count
        return self._hash.hexdigest()

    def _next_batch(self) -> dict[str, Any] | None:
        records, size = [], 0
        for record in self._records():
            records.append(record)
            size += len(record.get("values", "."))
            if size >= BATCH_VALUES and record["type"] == "step":
                break
        return self._batch(records) if records else None

    def _records(self) -> Iterator[dict[str, Any]]:
        """The next records of one attempt. It may be left after any step record."""
        fresh = True
        while True:
            if self._done in self.ledger.ends and self._ended_at != self._done:
                self._ended_at, fresh = self._done, False
                yield StateRecord(state="finished", detail="The log ends here.").model_dump()
            if self._done == self.ledger.count:
                return
            attempt, part = (self._sorted if self._done < len(self._sorted) else self.log.placed)[self._done]
            if attempt.number > self._attempt.number:
                if not fresh:
                    return
                self._attempt, self._number = attempt, 0
            if fresh and self._number == 0:
                yield self._setup()
            elif self._ended_at == self._done:
                yield StateRecord(state="running", detail="The log has grown.").model_dump()
            self._done, fresh = self._done + 1, False
            # A straggler of an attempt that has since been replaced has no place to go.
            if attempt is self._attempt:
                yield self._step(part)

    def _setup(self) -> dict[str, Any]:
        reading = self.log.reading
        environment = {"log": _name(str(self._path.resolve()), 4000), "format": reading.format or ""}
        overrides: dict[str, Any] = {"keys": dict(reading.mapped)} if reading.mapped else {}
        return SetupRecord(max_rollbacks=0, environment=environment, rule_overrides=overrides).model_dump()

    def _step(self, part: Part) -> dict[str, Any]:
        values = dict(zip(_series_names(part.keys), zip(part.numbers), strict=True))
        when = part.time if part.time is not None and 0 <= part.time <= 1e11 else time.time()
        return {"type": "step", "step": part.step, "time": when, "values": values}

    def _batch(self, records: list[dict[str, Any]]) -> dict[str, Any]:
        attempt, run_id = self._attempt, self.ledger.run_id
        origin = Origin(
            run_id=run_id,
            run_name=_name(self._name),
            attempt_id=f"{run_id}-{attempt.number}",
            started_at=self._started + attempt.number / 1000,
            branch_step=attempt.branch_step,
            parent_id=f"{run_id}-{attempt.parent.number}" if attempt.parent else None,
        )
        first, self._number = self._number, self._number + len(records)
        return {"origin": origin.model_dump(), "first": first, "records": records}


def _bytes_of(part: Part) -> bytes:
    return part.step.to_bytes(8) + bytes(part.numbers)


@lru_cache(maxsize=256)
def _series_names(keys: tuple[str, ...]) -> list[str]:
    return [_name(key) for key in keys]


def _name(text: str, limit: int = MAX_NAME_LENGTH) -> str:
    return printable(text)[:limit] or "unnamed"
