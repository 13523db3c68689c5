"""Writing, reading and deleting checkpoints. Every rank makes the same calls; rank 0 keeps the ledger."""

import shutil
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import msgpack

from trainer_agent.delivery.client import pack
from trainer_agent.errors import logger, warn
from trainer_agent.link import Link, new_id
from trainer_agent.protocol import CheckpointGoneRecord, CheckpointRecord, Verdict
from trainer_agent.ranks import RankError, Ranks
from trainer_agent.recovery import manifest, rng
from trainer_agent.recovery.hooks import Hooks
from trainer_agent.recovery.ledger import Entry, Ledger

Kind = Literal["start", "periodic", "postmortem"]
# Free space that a save needs, in checkpoints. A post-mortem must leave room for the next real one.
ROOM = {"start": 1.1, "periodic": 1.1, "postmortem": 2.2}
# The files that a snapshot in memory stands in for.
TENSOR_FILES = ".distcp"
# Snapshots on probation. Without verdicts, as in an outage, their number would only grow.
MAX_WAITING = 8


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class Keeper:
    """What only rank 0 has."""

    ledger: Ledger
    link: Link


class Checkpoints:
    def __init__(
        self, folder: Path, hooks: Hooks, own_state: Mapping[str, Stateful], ranks: Ranks, keeper: Keeper | None
    ) -> None:
        self._folder, self._hooks, self._own_state = folder, hooks, own_state
        self._ranks, self._keeper = ranks, keeper
        self._commit_ranks = Ranks(ranks.size > 1)
        self._committer = ThreadPoolExecutor(1, thread_name_prefix="steadyrun-commit")
        self._janitor = ThreadPoolExecutor(1, thread_name_prefix="steadyrun-retention")
        self._committing: Future[None] | None = None
        self._tidied: Mapping[str, Verdict] = {}
        self._failing = False

    @property
    def keeper(self) -> Keeper:
        assert self._keeper is not None, "only rank 0 keeps the ledger"
        return self._keeper

    def save(self, step: int, kind: Kind) -> None:
        """Returns once the trainer may change its state again. A failure costs a warning, never the run."""
        self.wait()
        name = None
        pending: list[object] = []
        try:
            name, wanted = self._ranks.lead(lambda: self._plan(step, kind))
            if name:
                folder = self._folder / name
                finite = all(self._ranks.together(lambda: self._write(folder, wanted, pending)))
                attempt_id = self._keeper and self._keeper.link.attempt_id
                fields = {"id": name, "attempt_id": attempt_id, "step": step, "kind": kind, "finite": finite}
                self._committing = self._committer.submit(self._commit, folder, pending[0], fields)
        except RankError as error:
            self._discard(name, step, error)
        # A load follows, which the trainer's own functions may not be able to do beside a save.
        if kind == "postmortem" and not self._hooks.snapshots:
            self.wait()

    def wait(self) -> None:
        """Until the last save is committed or given up."""
        if self._committing:
            self._committing.result()

    def intact(self, record: CheckpointRecord) -> bool:
        """Check what `load` will read. It comes from memory on every rank or on none."""
        folder = self._folder / record.id
        try:
            manifest.verify(folder, self._ranks, unread=TENSOR_FILES if self._pin(folder) else None)
        except manifest.UnreadableError:
            self._unpin()
            raise
        except RankError as error:
            self._unpin()
            if self._keeper:
                self._keeper.ledger.mark_damaged(record.id)
                self._keeper.link.checkpoint_notice(record.step, f"checkpoint {record.id} is damaged ({error})")
            return False
        return True

    def load(self, record: CheckpointRecord) -> None:
        """This rank's part of a restore."""
        folder = self._folder / record.id
        self._hooks.load(folder)
        self._unpin()
        own = self._own_file(folder, self._ranks.rank)
        state = msgpack.unpackb((own if own.exists() else self._own_file(folder, 0)).read_bytes())
        for name, item in self._own_state.items():
            item.load_state_dict(state[name])
        if own.exists():
            rng.restore(state["rng"])
        else:
            warn(f"rank {self._ranks.rank} is new to this run and keeps its own random state")

    def tidy(self) -> None:
        """Act, in the background, on the collector's latest verdicts."""
        if self._keeper and self._keeper.link.verdicts != self._tidied:
            self._tidied = self._keeper.link.verdicts
            self._janitor.submit(self._retain)

    def close(self) -> None:
        self._committer.shutdown()
        self._janitor.shutdown()
        self._hooks.close()
        if self._keeper:
            if self._keeper.link.attempt_id and self._keeper.link.outbox.flush(retry=False):
                self._retain()
            self._keeper.ledger.close()

    def _pin(self, folder: Path) -> bool:
        if not (snapshots := self._hooks.snapshots):
            return False
        try:
            pinned = all(self._ranks.together(lambda: snapshots.pin(folder)))
        except RankError as error:  # It says nothing against the files.
            warn(f"cannot restore {folder.name} from memory ({error})")
            pinned = False
        if not pinned:
            self._unpin()
        logger.info("steadyrun: %s comes from %s", folder.name, "memory" if pinned else "disk")
        return pinned

    def _unpin(self) -> None:
        if self._hooks.snapshots:
            self._hooks.snapshots.unpin()

    def _plan(self, step: int, kind: Kind) -> tuple[str | None, list[str]]:
        """The new checkpoint's name, and those to hold in memory."""
        name = self._reserve(step, kind)
        coming = [name] if name and kind != "postmortem" else []
        return name, likely_targets(self.keeper.ledger.entries(), self.keeper.link.verdicts, coming)

    def _reserve(self, step: int, kind: Kind) -> str | None:
        if self.keeper.link.fenced:
            return None
        needed = ROOM[kind] * max((entry.record.size for entry in self.keeper.ledger.entries()), default=0)
        if (free := shutil.disk_usage(self._folder).free) < needed:
            raise OSError(f"out of space: {self._folder} has {free >> 20} MiB free and needs {int(needed) >> 20}")
        name = f"{'postmortem' if kind == 'postmortem' else 'step'}-{step:06}-{new_id()[:8]}"
        self.keeper.ledger.reserve(name)
        return name

    def _write(self, folder: Path, wanted: list[str], pending: list[object]) -> bool:
        if not folder.is_dir():
            raise OSError(f"this rank cannot see {folder}; all ranks need the same file system")
        finite = bool(self._hooks.finite())
        if self._hooks.snapshots:
            self._hooks.snapshots.keep([self._folder / name for name in wanted])
        pending.append(self._hooks.save(folder))
        # After the trainer's save, which may itself draw random numbers.
        state = {name: item.state_dict() for name, item in self._own_state.items()} | {"rng": rng.capture()}
        (folder / manifest.OWN_FOLDER).mkdir(exist_ok=True)
        self._own_file(folder, self._ranks.rank).write_bytes(pack(state))
        return finite

    def _commit(self, folder: Path, pending: object, fields: dict[str, Any]) -> None:
        try:
            self._commit_ranks.together(lambda: _finish(pending))
            size = manifest.seal(folder, self._commit_ranks)
            if self._keeper:
                record = CheckpointRecord(**fields, time=time.time(), path=str(folder), size=size)
                # A restart may go on from it, so the steps that led to it must outlive a kill too.
                self._keeper.link.outbox.settle()
                self._keeper.ledger.commit(record)
                self._keeper.link.outbox.put(record)
            self._failing = False
        except Exception as error:
            self._discard(folder.name, fields["step"], error)

    def _discard(self, name: str | None, step: int, error: Exception) -> None:
        if self._keeper:
            if not self._failing:
                message = f"step {step} was not saved ({error}). Training goes on, and so do attempts to save."
                self._keeper.link.checkpoint_notice(step, message)
            if name:
                self._keeper.ledger.delete(name)
        self._failing = True

    def _retain(self) -> None:
        ledger, link = self.keeper.ledger, self.keeper.link
        verdicts = link.verdicts
        if link.fenced:
            return
        ledger.note_verdicts(verdicts)
        for name, verdict in verdicts.items():
            if not verdict.keep:
                ledger.delete(name)
                link.outbox.put(CheckpointGoneRecord(id=name, reason="deleted"))

    @staticmethod
    def _own_file(folder: Path, rank: int) -> Path:
        return folder / manifest.OWN_FOLDER / f"agent-{rank}.msgpack"


def likely_targets(entries: Iterable[Entry], verdicts: Mapping[str, Verdict], coming: list[str]) -> list[str]:
    """Where a rollback may go, likeliest first.

    The last healthy checkpoint; those on probation, in the order in which they will take its place; and the healthy
    one before it, for an onset that turns out to lie further back.
    """
    healthy: list[str] = []
    waiting: list[str] = []
    for entry in entries:
        name, verdict = entry.record.id, verdicts.get(entry.record.id)
        health = verdict.health if verdict else entry.health
        if entry.abandoned or not entry.record.restorable or health == "tainted" or (verdict and not verdict.keep):
            continue
        if health == "healthy":
            healthy, waiting = [*healthy, name], []
        else:
            waiting.append(name)
    return healthy[-1:] + (waiting + coming)[-MAX_WAITING:] + healthy[-2:-1]


def _finish(saving: object) -> None:
    if isinstance(saving, Future):
        saving.result()
