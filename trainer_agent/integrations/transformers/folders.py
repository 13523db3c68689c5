"""Which run a call of `train()` belongs to, and what becomes of the Trainer's own checkpoints. Only rank 0 uses it."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, has_length

from trainer_agent.errors import SteadyrunError, warn
from trainer_agent.files import write_atomically

# With a leading underscore, the Trainer neither rotates them nor pushes them to the Hub.
RESTORE_POINTS = "_steadyrun"
ABANDONED = "_abandoned"
NOTES = "trainer.json"
# A restore would silently override these, or lose its place in the data if they changed.
SETTINGS = (
    "learning_rate",
    "lr_scheduler_type",
    "optim",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "weight_decay",
    "seed",
    "data_seed",
    "gradient_accumulation_steps",
    "num_generations",
    "num_iterations",
    "steps_per_generation",
)


class Notes(BaseModel):
    settings: dict[str, str]
    # The Trainer's checkpoint that the run began from.
    origin: str | None = None
    # Steps at which the Trainer saved during this run, and whose folders have not been moved aside.
    saved: list[int] = []
    finished: bool = False


@dataclass
class RunFolder:
    path: Path
    output: Path
    notes: Notes
    # What to give the Trainer as `resume_from_checkpoint`.
    resume: str | None = None

    def note_save(self, step: int) -> None:
        if step not in self.notes.saved:
            self.notes.saved.append(step)
            self.write()

    def finish(self, finished: bool) -> None:
        self.notes.finished = finished
        self.write()

    def set_aside(self, restored_step: int) -> None:
        """Move this run's later checkpoints out of the way, since `resume_from_checkpoint=True` takes the highest."""
        for step in [step for step in self.notes.saved if step > restored_step]:
            source = self.checkpoint(step)
            names = (source.name + (f".{number}" if number > 1 else "") for number in itertools.count(1))
            target = next(path for name in names if not (path := self.output / ABANDONED / name).exists())
            try:
                if source.exists():
                    target.parent.mkdir(exist_ok=True)
                    source.rename(target)
                    warn(f"{source.name} was saved after the restored step {restored_step}, and is now {target}")
                self.notes.saved.remove(step)
            except OSError as error:
                warn(f"do not resume from {source}: it is from an abandoned attempt, and cannot be moved ({error})")
        self.write()

    def checkpoint(self, step: int) -> Path:
        return self.output / f"{PREFIX_CHECKPOINT_DIR}-{step}"

    def write(self) -> None:
        try:
            write_atomically(self.path / NOTES, self.notes.model_dump_json(indent=1).encode())
        except OSError as error:
            warn(f"cannot update {self.path / NOTES} ({error})")


def choose(trainer: Any, root: str | os.PathLike[str] | None, resume: Any, run_id: str | None) -> RunFolder:
    """Continue the latest run under `root` if this call is a relaunch of it; otherwise begin the next."""
    output = Path(trainer.args.output_dir).resolve()
    root = Path(root).expanduser().resolve() if root else output / RESTORE_POINTS
    last = get_last_checkpoint(output) if output.is_dir() else None
    last = last and os.path.realpath(last)
    wanted = last if resume is True else os.path.realpath(resume) if resume else None
    settings = _settings(trainer) | {"run_id": str(run_id)}
    numbers = [int(name) for path in root.glob(f"run-*/{NOTES}") if (name := path.parent.name[4:]).isdecimal()]
    number = max(numbers, default=0)

    if number:
        run = _read(root / f"run-{number}", output)
        reason = _why_not(run, settings, wanted, latest=bool(resume) and wanted == last)
        if reason is None:
            if wanted:
                warn(f"resuming from a healthy restore point in {run.path}, not from {wanted}")
            # The last launch may have been killed before it wrote a restore point.
            run.resume = run.notes.origin if os.path.isdir(run.notes.origin or "") else None
            run.finish(False)
            return run
        warn(f"this is a new run, since the one in {run.path} {reason}. Delete that folder if you are done with it.")
    if resume is True and not wanted:
        raise ValueError(f"No valid checkpoint found in output directory ({output})")
    run = RunFolder(root / f"run-{number + 1}", output, Notes(settings=settings, origin=wanted), wanted)
    run.path.mkdir(parents=True, exist_ok=True)
    run.write()
    return run


def _why_not(run: RunFolder, settings: dict[str, str], wanted: str | None, *, latest: bool) -> str | None:
    notes = run.notes
    own = any(wanted == str(run.checkpoint(step)) for step in notes.saved)
    if latest and (own or wanted in (None, notes.origin)):
        return None
    if wanted != notes.origin:
        return f"does not end at {wanted}" if wanted else f"began from {notes.origin}"
    if notes.finished:
        return "has finished"
    if changed := [name for name, value in settings.items() if notes.settings.get(name) != value]:
        return f"had another {changed[0]}"
    return None


def _read(path: Path, output: Path) -> RunFolder:
    try:
        return RunFolder(path, output, Notes.model_validate_json((path / NOTES).read_bytes()))
    except ValidationError as error:
        raise SteadyrunError(f"{path / NOTES} is damaged; move its folder away to begin a new run") from error


def _settings(trainer: Any) -> dict[str, str]:
    args, model, data = trainer.args, trainer.model, trainer.train_dataset
    settings = {name: getattr(args, name, None) for name in SETTINGS} | {
        "model": getattr(getattr(model, "config", None), "name_or_path", type(model).__name__),
        "number of trained weights": sum(each.numel() for each in model.parameters() if each.requires_grad),
        "batch size": args.train_batch_size * args.world_size,
        "number of examples": len(data) if has_length(data) else None,
    }
    return {name: str(value) for name, value in settings.items()}
