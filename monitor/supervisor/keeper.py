"""Watching the trainer's checkpoint folder, and keeping the collector's picture of it true."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from monitor.supervisor.layouts import Layout
from monitor.supervisor.vault import Saved, Vault, finished_saves
from trainer_agent.errors import warn
from trainer_agent.link import Link
from trainer_agent.protocol import CheckpointGoneRecord, CheckpointRecord, Order, Verdict


class Keeper:
    def __init__(self, vault: Vault, link: Link) -> None:
        self.vault, self._link = vault, link
        link.stamp = vault.ledger.stamp
        self.layout: Layout | None = None
        self.can_scale = False
        self._seen: set[Saved] = set()
        # Kept, but no later step has yet shown that every rank was done with it.
        self._open: dict[Saved, CheckpointRecord] = {}
        self._verdicts: dict[str, Verdict] = {}
        self._problems: set[str] = set()
        # The pause in which the last job was killed, if it still stands.
        self.inherited: Order | None = None

    def begin(self, present: list[Saved], base: CheckpointRecord | None) -> None:
        """A launch starts. What was `present` before it is not its work."""
        self._seen, self._open = set(present), {}
        self.layout = present[-1].layout if present else self.layout
        if base:
            self.can_scale = self.vault.can_scale(base)

    def continue_from(self, newest: Saved) -> CheckpointRecord | None:
        """For a job that is started again: its newest checkpoint, unless that is known to be bad."""
        ledger = self.vault.ledger
        verdicts = self._link.outbox.sender.earlier_verdicts(5)
        ledger.note_verdicts(verdicts or {})
        self.inherited = ledger.inherit_pause(guarded=verdicts is not None)
        entry = self.vault.entry_of(newest)
        if entry is None:
            return None
        if not entry.abandoned and entry.health != "tainted":
            return entry.record if self.vault.intact(entry.record) else None
        # A rollback that was cut short left its target as the last one not abandoned.
        usable = [each for each in ledger.entries() if not each.abandoned and self.vault.intact(each.record)]
        usable = [each for each in usable if each.health == "healthy" or (entry.abandoned and each.health != "tainted")]
        if not usable:
            warn(f"{newest.folder} is tainted, but there is no healthy checkpoint to go back to")
            return entry.record
        warn(f"{newest.folder} is not healthy; going back to step {usable[-1].record.step}")
        return usable[-1].record

    def new_saves(self) -> Iterator[Saved]:
        for saved in finished_saves(self.vault.root):
            if saved not in self._seen:
                self._seen.add(saved)
                yield saved

    def keep(self, saved: Saved, step: int, kind: Literal["start", "periodic"]) -> CheckpointRecord | None:
        assert self._link.attempt_id
        self.layout = saved.layout
        try:
            if lacking := saved.layout.lacks(saved.folder):
                # Another rank may still be writing it.
                if step <= saved.step:
                    self._seen.discard(saved)
                    return None
                raise ValueError(f"it lacks {lacking}")
            record = self.vault.protect(saved, self._link.attempt_id, kind)
        except (OSError, ValueError) as error:
            if str(error) not in self._problems:
                self._problems.add(str(error))
                self._link.checkpoint_notice(saved.step, f"{saved.folder} cannot serve for a rollback: {error}")
            return None
        self.can_scale = self.vault.can_scale(record)
        self._open[saved] = record
        self._link.outbox.put(record)
        if gone := self.vault.make_room():
            self._link.checkpoint_notice(saved.step, f"the disk is nearly full, so {', '.join(gone)} had to go")
        self._report_gone(gone + self.vault.release({}))
        return record

    def tidy(self, step: float) -> None:
        for saved in [each for each in self._open if each.step < step]:
            self.vault.top_up(saved, self._open.pop(saved))
        if self._link.verdicts != self._verdicts and not self._link.fenced:
            self._verdicts = self._link.verdicts
            self._report_gone(self.vault.release(self._verdicts))

    def find(self, name: str | None) -> CheckpointRecord | None:
        record = next((each.record for each in self.vault.ledger.entries() if each.record.id == name), None)
        if record and self.vault.intact(record):
            return record
        if record:
            self.vault.ledger.mark_damaged(record.id)
        if name:
            self._link.outbox.put(CheckpointGoneRecord(id=name, reason="damaged"))
        return None

    def restore(self, record: CheckpointRecord) -> Path:
        if aside := self.vault.restore(record):
            warn(f"the checkpoints that stood in the way are now in {aside}")
        return self.vault.root / Path(record.path).name

    def _report_gone(self, names: list[str]) -> None:
        for name in names:
            self._link.outbox.put(CheckpointGoneRecord(id=name, reason="deleted"))
