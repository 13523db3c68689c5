"""What every reader yields, and the reading of numbers and step counters that they share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from monitor.rules import signal_for
from trainer_agent.protocol import MAX_STEP, Signal

_SETTINGS = (None, Signal.LEARNING_RATE, Signal.POLICY_CLIP_FRACTION)


class LogError(ValueError):
    """The input cannot be used. The message says why, but does not name the file."""


class Entry(NamedTuple):
    """Numbers that were logged together, under their original keys."""

    step: int | None
    values: dict[str, float]
    time: float | None = None
    # For an entry without a step: where the progress bar stood when it was printed.
    progress: int | None = None


@dataclass
class Reading:
    """The user's options for one file, and what its readers have to say about it."""

    # Logged keys that the user has mapped to signals, and series that the user's rules watch.
    mapped: Mapping[str, str] = field(default_factory=dict)
    watched: frozenset[str] = frozenset()
    # Which run of a W&B export with several.
    run: str | None = None
    format: str | None = None
    notes: dict[str, str] = field(default_factory=dict)
    _skipped: int = 0
    _first_skipped: int = 0

    def signal(self, key: str) -> str | None:
        return self.mapped.get(key) or signal_for(key) or (key if key in self.watched else None)

    def is_training(self, keys: Iterable[str]) -> bool:
        """Whether the keys hold a signal that a printed config would not."""
        return any(self.signal(key) not in _SETTINGS for key in keys)

    def skip(self, line: int) -> None:
        self._skipped += 1
        self._first_skipped = self._first_skipped or line
        more = f" and {self._skipped - 1} more" if self._skipped > 1 else ""
        self.notes["skipped"] = f"Line {self._first_skipped}{more} could not be read and had to be left out."


# Best first. W&B's own counter, `Step` or `_step`, counts calls to log and so comes after the trainer's.
_STEP_KEYS = [
    *("global_step", "train_global_step", "training_global_step", "trainer_global_step", "global_step_max_steps"),
    *("global_steps", "step", "train_step", "training_step", "current_steps", "iteration", "iter", "steps"),
    *("rollout_step", "grpo_step", "ppo_step", "rl_step", "optimizer_step", "update_step", "update", "_step"),
]
_WRAPPED = re.compile(r"(?:np\.|numpy\.|torch\.)?(?:float\d*|int\d*|tensor|array)\(\[?([^,()\[\]]+)[,)\]]")


def _step_rank(key: str) -> int | None:
    if key == "step":
        return -1
    plain = re.sub(r"[^a-z0-9]+", "_", key.strip().lower())
    return _STEP_KEYS.index(plain) if plain in _STEP_KEYS else None


@lru_cache(maxsize=256)
def step_key(keys: tuple[str, ...]) -> str | None:
    return min(((rank, key) for key in keys if (rank := _step_rank(key)) is not None), default=(0, None))[1]


def as_step(value: Any) -> int:
    """A step from a number, or from text such as `12` or ms-swift's `12/400`."""
    step = number(value.partition("/")[0]) if isinstance(value, str) else value
    if not isinstance(step, int | float) or not 0 <= step <= MAX_STEP or step != int(step):
        raise LogError(f"a step must be a whole number from 0 to 2^53, not {value!r:.40}")
    return int(step)


def number(text: str) -> float | None:
    """The number in `0.5`, `nan`, `'0.5'`, `np.float64(0.5)` or `tensor(0.5, device=...)`; None for anything else."""
    if text.startswith("np.float64(") and text.endswith(")"):
        text = text[11:-1]
    elif "(" in text:
        wrapped = _WRAPPED.match(text.strip())
        text = wrapped[1] if wrapped else ""
    try:
        return float(text.strip("'\" "))
    except ValueError:
        return None


def printable(text: str) -> str:
    """A log's text without the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else "?" for character in text)
