"""Our own links to the trainer's checkpoints, out of reach of its rotation. Only these are ever deleted."""

import math
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from monitor.supervisor import schedules
from monitor.supervisor.layouts import LAYOUTS, Layout
from trainer_agent.files import write_atomically
from trainer_agent.integrations.folders import OWN_FOLDER, link_tree, numbered, set_aside, stamp
from trainer_agent.link import new_id
from trainer_agent.protocol import CheckpointRecord, Remedies, Verdict
from trainer_agent.recovery.ledger import Entry, Ledger

# Without the collector's verdicts, only this many more are kept, so that rotation still frees the disk.
UNJUDGED = 3
# Free space that the trainer is left, in checkpoints.
ROOM = 2

type Stamps = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Saved:
    """One finished save in the trainer's folder."""

    layout: Layout
    folder: Path
    step: int
    stamp: tuple[int, int]


class Notes(BaseModel):
    layout: str
    files: Stamps
    # How many of the run's remedies it holds.
    applied: int


def finished_saves(root: Path) -> list[Saved]:
    found = []
    for layout in LAYOUTS.values():
        for step, folder in numbered(root, layout.prefix).items():
            with suppress(OSError, ValueError):
                if layout.finished(folder, step):
                    found.append(Saved(layout, folder, step, stamp(folder / layout.marker)))
    return sorted(found, key=lambda each: each.step)


class Vault:
    def __init__(self, root: Path, run_id: str) -> None:
        self.root = root
        self.ledger = Ledger(root / OWN_FOLDER, run_id)
        self.ledger.clear_partial()

    def protect(self, saved: Saved, attempt_id: str, kind: Literal["start", "periodic"]) -> CheckpointRecord:
        name = f"kept-{saved.step:06}-{new_id()[:8]}"
        copy = self.ledger.folder / name / saved.folder.name
        self.ledger.reserve(name)
        try:
            files = _stamps(saved.folder)
            link_tree(saved.folder, copy)
            if files.keys() - _stamps(saved.folder).keys() or saved.layout.lacks(copy):
                raise OSError("the trainer removed it first")
            size = self._note(copy, saved.layout, len(self.ledger.contents.remedies))
            fields = {"id": name, "attempt_id": attempt_id, "step": saved.step, "kind": kind, "size": size}
            # The weights are not opened. The steps that follow have to vouch for them.
            record = CheckpointRecord.model_validate(fields | {"time": time.time(), "path": str(copy), "finite": True})
            self.ledger.commit(record)
        except (OSError, ValueError):
            self.ledger.delete(name)
            raise
        return record

    def top_up(self, saved: Saved, record: CheckpointRecord) -> None:
        """Add what slower ranks wrote after the marker."""
        with suppress(OSError):
            notes = self.notes(record)
            if stamp(self._copy(record) / saved.layout.marker) == saved.stamp:
                with suppress(FileNotFoundError):
                    link_tree(saved.folder, self._copy(record))
                self._note(self._copy(record), saved.layout, notes.applied)

    def notes(self, record: CheckpointRecord) -> Notes:
        return Notes.model_validate_json((self.ledger.folder / record.id / "notes.json").read_bytes())

    def entry_of(self, saved: Saved) -> Entry | None:
        for entry in reversed(self.ledger.entries()):
            with suppress(OSError, ValueError):
                if (
                    entry.record.step == saved.step
                    and stamp(self._copy(entry.record) / saved.layout.marker) == saved.stamp
                ):
                    return entry
        return None

    def intact(self, record: CheckpointRecord) -> bool:
        with suppress(OSError, ValueError):
            if self.notes(record).files == _stamps(self._copy(record)):
                return True
        return False

    def can_scale(self, record: CheckpointRecord) -> bool:
        pattern = LAYOUTS[self.notes(record).layout].schedules
        files = list(self._copy(record).glob(pattern)) if pattern else []
        return bool(files) and schedules.can_scale(files[0])

    def missing(self, record: CheckpointRecord) -> list[Remedies]:
        """The run's remedies that came after this checkpoint."""
        return self.ledger.contents.remedies[self.notes(record).applied :]

    def restore(self, record: CheckpointRecord) -> Path | None:
        """Make it the newest in the trainer's folder. Returns where the ones in its way went, if there were any."""
        layout, copy = LAYOUTS[self.notes(record).layout], self._copy(record)
        target, staged = self.root / copy.name, copy.with_name("staged")
        shutil.rmtree(staged, ignore_errors=True)
        link_tree(copy, staged)
        factor = math.prod(each.scale_lr for each in self.missing(record))
        if factor != 1 and layout.schedules:
            for path in list(staged.glob(layout.schedules)):
                schedules.scale(path, factor)
        in_place = _stamps(target) == _stamps(staged)
        later = numbered(self.root, layout.prefix).items()
        aside = set_aside(self.root, [folder for step, folder in later if step >= record.step + in_place])
        if in_place:
            shutil.rmtree(staged)
        else:
            staged.rename(target)
        layout.point_at(self.root, record.step)
        return aside

    def release(self, verdicts: Mapping[str, Verdict]) -> list[str]:
        """Let go of those that the collector does not need, and of a backlog that it has not judged."""
        self.ledger.note_verdicts(verdicts)
        entries = self.ledger.entries()
        names = [each.record.id for each in entries if each.record.id in verdicts and not verdicts[each.record.id].keep]
        # The oldest of a backlog stays, as the likeliest to be healthy.
        names += [each.record.id for each in entries if each.health is None][1 : 1 - UNJUDGED]
        for name in names:
            self.ledger.delete(name)
        return names

    def make_room(self) -> list[str]:
        """The trainer's next save matters more than our copies. The last healthy one goes last."""
        entries, names = self.ledger.entries(), []
        needed = ROOM * max((each.record.size for each in entries), default=0)
        best = [each for each in entries if each.health == "healthy" and not each.abandoned][-1:]
        for entry in [each for each in entries if each not in best] + best:
            if shutil.disk_usage(self.root).free >= needed:
                break
            if any(path.stat().st_nlink == 1 for path in self._copy(entry.record).rglob("*") if path.is_file()):
                self.ledger.delete(entry.record.id)
                names.append(entry.record.id)
        return names

    def _copy(self, record: CheckpointRecord) -> Path:
        # Not the record's path as it stands, since the folder may have moved.
        return self.ledger.folder / record.id / Path(record.path).name

    @staticmethod
    def _note(copy: Path, layout: Layout, applied: int) -> int:
        notes = Notes(layout=layout.name, files=_stamps(copy), applied=applied)
        write_atomically(copy.with_name("notes.json"), notes.model_dump_json().encode())
        return sum(size for size, _ in notes.files.values())


def _stamps(folder: Path) -> Stamps:
    return {str(path.relative_to(folder)): stamp(path) for path in folder.rglob("*") if path.is_file()}
