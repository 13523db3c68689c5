"""Guards a Transformers `Trainer`, and with it TRL's trainers. See docs/transformers.md."""

import inspect
import operator
import os
from functools import partial
from typing import Any

from transformers import Trainer

from trainer_agent import Agent
from trainer_agent.integrations.transformers.session import Session
from trainer_agent.recovery.hooks import check_memory

__all__ = ["guard"]


def guard[T: Trainer](
    trainer: T,
    name: str | None = None,
    *,
    every: int | None = 50,
    folder: str | os.PathLike[str] | None = None,
    memory_gb: float | None = None,
    **options: Any,
) -> T:
    """Make `trainer.train()` a guarded run, and return the trainer. Further keywords go to `Agent`.

    A restore point is kept at the start and `every` so many steps, under `folder`; with `every=None`, none is.
    Recent ones also stay in host memory: up to `memory_gb` a rank, or none with 0.
    Once training has begun, `trainer.steadyrun.agent` is the run's agent.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"guard() takes a transformers.Trainer, or one of TRL's, not a {type(trainer).__name__}")
    if every is not None and operator.index(every) < 1:
        raise ValueError(f"every must be 1 or more, or None for no restore points, not {every}")
    check_memory(memory_gb)
    name = name or trainer.args.run_name or os.path.basename(os.path.abspath(trainer.args.output_dir or "."))
    inspect.signature(Agent).bind(name, **options)

    target: Any = trainer
    earlier = getattr(trainer, "steadyrun", None)
    unguarded = earlier.unguarded if earlier else trainer.train
    target.steadyrun = Session(trainer, unguarded, name, every, folder, memory_gb, options)
    target.train = partial(Session.train, target.steadyrun)
    return trainer
