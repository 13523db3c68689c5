"""The checkpoint folder's own record: whose run it is, what Steadyrun wrote there, and the remedies so far."""

import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from trainer_agent.errors import SteadyrunError, warn
from trainer_agent.files import Claim, Spare
from trainer_agent.protocol import CheckpointRecord, Health, Id, Order, Remedies, Verdict, Wire

FILE_NAME = "steadyrun.json"
LOCK_NAME = ".steadyrun.lock"
# Room for the record of some 500 checkpoints. Without it, a restart on a full disk would undo a rollback.
SPARE_BYTES = 256 << 10


class Entry(Wire):
    record: CheckpointRecord
    # The collector's last word, for a restart while it is away. None until it has given one.
    health: Health | None = None
    # The run went back past it, so a restart must not pick it up again.
    abandoned: bool = False


class Pause(Wire):
    reason: str
    automatic: bool


class Contents(Wire):
    format: Literal[1] = 1
    run_id: Id
    committed: dict[Id, Entry] = {}
    # Folders that are being written or deleted. They are never restored, and are cleared at the next start.
    partial: list[Id] = []
    damaged: list[Id] = []
    remedies: list[Remedies] = []
    # The target and the command of the last rollback, which a restart completes if a kill cut it short.
    rollback: tuple[Id, Id] | None = None
    pause: Pause | None = None
    started_at: float = 0


class Ledger:
    """Held by rank 0 alone. Only a folder that is listed here is ever deleted."""

    def __init__(self, folder: Path, run_id: str) -> None:
        """Open the folder's run, or give an unused folder to `run_id`."""
        self.folder, self._path = folder, folder / FILE_NAME
        self._lock = threading.RLock()
        self._spare, self._behind = Spare(folder / ".steadyrun.spare", SPARE_BYTES), False
        folder.mkdir(parents=True, exist_ok=True)
        try:
            self._claim = Claim(folder / LOCK_NAME)
        except BlockingIOError:
            raise SteadyrunError(f"another trainer is using {folder}; stop it, or choose another folder") from None
        try:
            self.contents = Contents.model_validate_json(self._path.read_bytes())
        except FileNotFoundError:
            self.contents = Contents(run_id=run_id)
            self._write(required=True)
        except ValidationError as error:
            self.close()
            raise SteadyrunError(f"{self._path} is damaged or from a newer Steadyrun; nothing was changed") from error

    def close(self) -> None:
        with self._lock:
            if self._behind:
                self._write()
        self._claim.release()

    def entries(self) -> list[Entry]:
        with self._lock:
            return list(self.contents.committed.values())

    def reserve(self, name: str) -> None:
        with self._lock:
            self.contents.partial.append(name)
            self._write()
        (self.folder / name).mkdir()

    def commit(self, record: CheckpointRecord) -> None:
        with self._lock:
            self.contents.partial.remove(record.id)
            self.contents.committed[record.id] = Entry(record=record)
            self._write(required=True)

    def delete(self, name: str) -> None:
        with self._lock:
            if self.contents.committed.pop(name, None):
                self.contents.partial.append(name)
                self._write()
            if name not in self.contents.partial:
                return
        shutil.rmtree(self.folder / name, ignore_errors=True)
        with self._lock:
            if not (self.folder / name).exists():
                self.contents.partial.remove(name)
                self._write()

    def clear_partial(self) -> None:
        for name in list(self.contents.partial):
            self.delete(name)

    def mark_damaged(self, name: str) -> None:
        """The files stay, since a person may still save something from them."""
        with self._lock:
            if self.contents.committed.pop(name, None):
                self.contents.damaged.append(name)
                self._write()

    def note_verdicts(self, verdicts: Mapping[str, Verdict]) -> None:
        with self._lock:
            changed = False
            for name, entry in self.contents.committed.items():
                if name in verdicts and entry.health != verdicts[name].health:
                    entry.health, changed = verdicts[name].health, True
            if changed:
                self._write()

    def go_back(self, name: str, remedies: Remedies, command_id: str | None = None) -> list[Remedies]:
        """Record a restore before it begins, so that it survives a kill. Returns all the run's remedies."""
        with self._lock:
            for entry in reversed(self.contents.committed.values()):
                entry.abandoned = entry.record.id != name
                if not entry.abandoned:
                    break
            if remedies.names():
                self.contents.remedies.append(remedies)
            if command_id:
                self.contents.rollback = (name, command_id)
            self._write()
            return list(self.contents.remedies)

    def stamp(self, now: float) -> float:
        """When a new attempt begins: after the last one, even if that was on a machine whose clock is ahead."""
        with self._lock:
            self.contents.started_at = max(now, self.contents.started_at + 1e-3)
            self._write()
            return self.contents.started_at

    def command_for(self, name: str) -> str | None:
        """The last rollback's id, if it went to this checkpoint."""
        target, command_id = self.contents.rollback or (None, None)
        return command_id if target == name else None

    def note_pause(self, order: Order | None) -> None:
        """A pause, or its end."""
        pause = Pause(reason=order.reason, automatic=order.automatic) if order else None
        with self._lock:
            if pause != self.contents.pause:
                self.contents.pause = pause
                self._write()

    def inherit_pause(self, *, guarded: bool) -> Order | None:
        """For a trainer that starts again after it was killed while paused.

        A person's pause stands. One by a rule ends if the collector is there to pause the run again, since starting
        again is how its cause gets mended.
        """
        pause = self.contents.pause
        if pause is None or (pause.automatic and guarded):
            self.note_pause(None)
            return None
        return Order(id="inherited", attempt_id="inherited", action="pause", **dict(pause))

    def restart_candidates(self) -> list[CheckpointRecord]:
        """Where a restarted trainer may continue, best first."""
        entries = [each for each in reversed(self.entries()) if each.record.restorable and not each.abandoned]
        if all(each.health is None for each in entries):
            # No collector ever saw this run, so nothing speaks against the newest, and a requeued job must progress.
            return [each.record for each in entries]
        healthy = [each.record for each in entries if each.health == "healthy" and each.record.kind != "start"]
        return healthy + [each.record for each in entries if each.record.kind == "start" and each.health != "tainted"]

    def _write(self, *, required: bool = False) -> None:
        try:
            self._spare.write(self._path, self.contents.model_dump_json(indent=1).encode())
        except OSError as error:
            if required:
                raise
            # A full disk must stop neither a rollback nor the deletions that free it. The next write catches up.
            if not self._behind:
                warn(f"cannot update {self._path} ({error})")
            self._behind = True
        else:
            self._behind = False
