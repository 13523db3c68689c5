"""How each framework lays out a checkpoint, and when one is complete."""

import re
from pathlib import Path

from pydantic import BaseModel

from trainer_agent.integrations import folders


class _State(BaseModel):
    global_step: int


class _Index(BaseModel):
    weight_map: dict[str, str]


class Layout:
    name: str
    prefix: str
    # The file whose time tells one save of a step from another.
    marker: str
    # Whether it samples, on Ray. A relaunch then also gives the sampler the restored weights.
    samples = True
    # The files that hold the learning-rate schedule.
    schedules: str | None = None

    def finished(self, folder: Path, step: int) -> bool:
        """Whether the framework is done with it. May raise OSError or ValueError while it is not."""
        return (folder / self.marker).is_file()

    def lacks(self, folder: Path) -> str | None:
        """What a finished checkpoint would also need for training to go on from it."""
        raise NotImplementedError

    def point_at(self, root: Path, step: int) -> None:
        """Make `step` the one to resume from, when no later folder is left."""


class Transformers(Layout):
    name, prefix, marker = "Transformers", "checkpoint-", "trainer_state.json"
    samples, schedules = False, "scheduler.pt"

    def finished(self, folder: Path, step: int) -> bool:
        return _State.model_validate_json((folder / self.marker).read_bytes()).global_step == step

    def lacks(self, folder: Path) -> str | None:
        if _has(folder, "global_step*/*_model_states.pt"):  # DeepSpeed
            return None if _has(folder, "global_step*/*_optim_states.pt") else "optimizer state"
        if not _has(folder, "*.safetensors", "*model*.bin", "pytorch_model_fsdp*/.metadata", "*/adapter_model.*"):
            return "weights"
        if not all(map(_has_shards, folder.glob("*model.*.index.json"))):
            return "a shard of its weights"
        return None if _has(folder, "optimizer*") and _has(folder, "scheduler.pt") else "optimizer state"


class Verl(Layout):
    name, prefix, marker = "verl", folders.VERL_PREFIX, "data.pt"
    schedules = "actor/extra_state_world_size_*.pt"

    def finished(self, folder: Path, step: int) -> bool:
        # An earlier run in the same folder may have left a higher number.
        tracker = folder.parent / folders.VERL_TRACKER
        written_since = tracker.stat().st_mtime_ns >= (folder / self.marker).stat().st_mtime_ns
        return written_since and int(tracker.read_text()) >= step

    def lacks(self, folder: Path) -> str | None:
        # verl's rotation takes these folders and leaves the rest.
        for role in [folder / "actor", *folder.glob("critic")]:
            if not _has(role, "*"):
                return f"its {role.name}"
            sizes = {int(found[1]) for path in role.iterdir() if (found := re.search(r"world_size_(\d+)_", path.name))}
            for size in sizes:
                for part in ("model", "optim", "extra_state"):
                    if len(list(role.glob(f"{part}_world_size_{size}_rank_*.pt"))) < size:
                        return f"a rank's {part} file"
        return None

    def point_at(self, root: Path, step: int) -> None:
        folders.point_verl_at(root, step)


class NemoRL(Layout):
    """It is written as tmp_step_N, and renamed when complete."""

    name, prefix, marker = "NeMo-RL", "step_", "training_info.json"

    def lacks(self, folder: Path) -> str | None:
        if not _has(folder, "policy/weights/*"):
            return "weights"
        # Megatron keeps the optimizer with the weights.
        if not _has(folder, "policy/optimizer/*", "policy/weights/iter_*"):
            return "optimizer state"
        return None if _has(folder, "train_dataloader*.pt") else "its data position"


LAYOUTS = {layout.name: layout for layout in (Transformers(), Verl(), NemoRL())}


def _has(folder: Path, *patterns: str) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def _has_shards(index: Path) -> bool:
    try:
        shards = set(_Index.model_validate_json(index.read_bytes()).weight_map.values())
    except (OSError, ValueError):
        return False
    return all((index.parent / shard).is_file() for shard in shards)
