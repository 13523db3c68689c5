"""What a command line says about its trainer, and how it changes for a relaunch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

_FOLDER_OPTIONS = ("--output_dir", "--output-dir", "trainer.default_local_dir", "checkpointing.checkpoint_dir")
_TRAINING_ARGUMENTS = ("--save_steps", "--save_strategy", "--logging_steps", "--per_device_train_batch_size")
# Ending one of these would leave the job running, and a relaunch would start a second.
_CLIENTS = ("sbatch", "qsub", "bsub", "ssh", "kubectl", "docker", "podman")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    def value(self, *options: str) -> str | None:
        """The last value given as `--option VALUE`, `--option=VALUE` or Hydra's `option=VALUE`."""
        found = None
        for word, following in pairwise([*self.words, ""]):
            name, equals, value = word.lstrip("+").partition("=")
            if name in options:
                found = value if equals else following
        return found

    @property
    def name(self) -> str:
        named = self.value("--run_name", "trainer.experiment_name")
        scripts = (Path(word).stem for word in self.words if re.fullmatch(r"\S+\.(py|sh)", word))
        return named or next(scripts, None) or self.value("-m") or Path(self.words[0]).name

    @property
    def checkpoints(self) -> Path | None:
        folder = (self.value(*_FOLDER_OPTIONS) or "").strip("'\"")
        return Path(folder) if folder and "${" not in folder else None

    @property
    def takes_training_arguments(self) -> bool:
        return bool(self.value("--output_dir") and self.value(*_TRAINING_ARGUMENTS))

    @property
    def runs_elsewhere(self) -> bool:
        """Whether its processes are a scheduler's, which ends them with it but does not freeze them with it."""
        return any(Path(word).name in ("srun", "mpirun", "mpiexec") for word in self.words)

    def beyond_control(self) -> str | None:
        """Why ending and starting this command would not end and start the job."""
        program = Path(self.words[0]).name
        if program in _CLIENTS or ("job", "submit") in pairwise(self.words):
            return f"{program} only hands the job over"
        if any("trainer_agent.integrations.verl" in word for word in self.words):
            return "the trainer has a guard of its own"
        counts = (self.value("--nnodes", "--num_machines", "--num_nodes"), os.environ.get("WORLD_SIZE"))
        tasks = os.environ.get("SLURM_STEP_NUM_TASKS")
        if not self.runs_elsewhere and any(count not in (None, "", "1", "1:1") for count in (*counts, tasks)):
            return "this is one of several processes that make up the job"
        return None

    def resuming(self, checkpoint: Path) -> "Command":
        """NeMo-RL needs nothing: it always takes its highest step."""
        if self.takes_training_arguments or self.value("--resume_from_checkpoint") is not None:
            return self._with(["--resume_from_checkpoint", str(checkpoint)])
        if self.value("trainer.resume_mode") not in (None, "auto"):
            return self._with(["trainer.resume_mode=auto"])
        return self

    def reseeded(self, seed: int) -> "Command":
        # Not --seed, which scripts also use to split their data.
        return self._with(["--data_seed", str(seed)]) if self.takes_training_arguments else self

    def _with(self, words: Sequence[str]) -> "Command":
        """With argparse and Hydra alike, the last value wins."""
        return Command((*self.words, *words))
