"""Handling the checkpoint folders that another framework writes. Nothing here deletes one."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from trainer_agent.files import write_atomically

# Inside the framework's folder. No framework's rotation matches the name, and HF leaves it out of Hub uploads.
OWN_FOLDER = "_steadyrun"
VERL_PREFIX = "global_step_"
VERL_TRACKER = "latest_checkpointed_iteration.txt"


def numbered(root: Path, prefix: str) -> dict[int, Path]:
    """The folders that are named `prefix` and a step, in order."""
    named = ((path.name.removeprefix(prefix), path) for path in root.glob(f"{prefix}*"))
    return dict(sorted((int(step), path) for step, path in named if step.isdecimal() and path.is_dir()))


def link_tree(source: Path, target: Path) -> None:
    """Give `target` the files of `source`: hard links, or copies where the file system has none."""
    for path in source.rglob("*"):
        if not path.is_file():
            continue
        twin = target / path.relative_to(source)
        if twin.exists() and stamp(twin) == stamp(path):
            continue
        twin.parent.mkdir(parents=True, exist_ok=True)
        twin.unlink(missing_ok=True)
        try:
            os.link(path.resolve(), twin)
        except OSError:
            if shutil.disk_usage(twin.parent).free < 2 * path.stat().st_size:
                raise OSError(f"there is no room for a copy of {path}") from None
            shutil.copy2(path, twin)


def stamp(path: Path) -> tuple[int, int]:
    """Changes when a file is written again, which a hard link does not protect from."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def set_aside(root: Path, folders: Iterable[Path]) -> Path | None:
    """Move checkpoints to where the framework will neither resume from them nor write over them."""
    if not (folders := list(folders)):
        return None
    parent = root / OWN_FOLDER / "abandoned"
    parent.mkdir(parents=True, exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    shutil.copymode(parent, place)
    for folder in folders:
        folder.rename(place / folder.name)
    return place


def point_verl_at(root: Path, step: int | None) -> None:
    """Set the checkpoint from which verl resumes."""
    if step is None:
        (root / VERL_TRACKER).unlink(missing_ok=True)
    else:
        write_atomically(root / VERL_TRACKER, str(step).encode())
