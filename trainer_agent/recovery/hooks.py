"""The trainer's side of a checkpoint, from its own functions or from `state=`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from trainer_agent.recovery.torch_state import TorchState


class Snapshots(Protocol):
    """Copies in host memory that stand in for the `.distcp` files of checkpoint folders."""

    def keep(self, folders: Sequence[Path]) -> None:
        """Hold these as far as they fit, the first ones first, and no others. One may be about to be saved."""

    def pin(self, folder: Path) -> bool:
        """Whether `load(folder)` will come from memory. If so, that holds until `unpin`."""

    def unpin(self) -> None: ...


@dataclass
class Hooks:
    save: Callable[[Path], object]
    load: Callable[[Path], object]
    finite: Callable[[], bool]
    snapshots: Snapshots | None = None
    # On one rank at a time, and perhaps after the trainer's workers have gone.
    close: Callable[[], object] = lambda: None


def check_memory(memory_gb: object) -> None:
    number = isinstance(memory_gb, int | float) and not isinstance(memory_gb, bool) and memory_gb >= 0
    if not (number or memory_gb is None):
        raise ValueError(f"memory_gb is the gigabytes for each rank's snapshots, or 0 for none, not {memory_gb!r:.80}")


def make_hooks(
    state: Mapping[str, Any] | None,
    save: Callable[[Path], object] | None,
    load: Callable[[Path], object] | None,
    finite: Callable[[], bool] | None,
    model: Any,
    distributed: bool,
    memory_gb: float | None = None,
    snapshots: Snapshots | None = None,
) -> "tuple[Hooks, TorchState | None]":
    check_memory(memory_gb)
    if (memory_gb and state is None) or (snapshots and state):
        raise ValueError("memory_gb= goes with state=, and snapshots= with save= and load=")
    if state and save is None and load is None:
        from trainer_agent.recovery.torch_state import TorchState

        objects = TorchState(state, distributed=distributed, memory_gb=memory_gb)
        return Hooks(objects.save, objects.load, finite or objects.finite, objects, lambda: objects.keep([])), objects
    if state is None and callable(save) and callable(load):
        return Hooks(save, load, finite or (lambda: _finite_model(model)), snapshots), None
    raise ValueError("checkpoints() takes either state=, or both save= and load=")


def _finite_model(model: Any) -> bool:
    if model is None:
        return True  # Nothing to look at; the steps that follow still have to be clean.
    from trainer_agent.recovery.torch_state import all_finite

    return all_finite([model])
