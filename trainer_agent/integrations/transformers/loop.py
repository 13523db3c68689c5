"""Rollback inside `train()`. The Trainer still runs every step; this only decides where each of its epochs starts."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from transformers import Trainer

from trainer_agent import Agent
from trainer_agent.integrations.transformers import rollouts
from trainer_agent.integrations.transformers.folders import RunFolder
from trainer_agent.integrations.transformers.patches import is_overridden, wrapped
from trainer_agent.integrations.transformers.position import PassIsOver, Position
from trainer_agent.integrations.transformers.state import Progress, saved_objects
from trainer_agent.integrations.transformers.support import Support


class Interrupted(Exception):
    """Leaves an epoch after a rollback or a stop, without the evaluation and the save that its end would bring."""


class Loop:
    """A step ends just before the next one's data is drawn, so a restore point includes the step's evaluation."""

    def __init__(self, trainer: Any, agent: Agent, run: RunFolder, advance: Callable[[], bool]) -> None:
        self._trainer, self._agent, self._run, self._advance = trainer, agent, run, advance
        self._accumulation = trainer.args.gradient_accumulation_steps
        overridden = is_overridden(trainer, Trainer, "get_resumed_dataloader")
        resume_loader = trainer.get_resumed_dataloader if overridden else None
        self._position = Position(trainer.callback_handler.train_dataloader, self._accumulation, resume_loader)
        self._batches_in_epoch = 1
        self._loaded = self._over = False

    def attach(self, stack: ExitStack, every: int, memory_gb: float | None, support: Support) -> None:
        trainer, agent, generates = self._trainer, self._agent, support.generates
        # Whole rollouts, so that a restore point needs no buffered one and a skip splits none.
        unit = rollouts.steps_per_rollout(trainer) if generates else 1
        state = saved_objects(trainer, support)
        state |= {"data": self._position, "progress": Progress(trainer, self._on_load)}
        agent.checkpoints(self._run.path, math.ceil(every / unit) * unit, state=state, memory_gb=memory_gb)
        agent.remedies(
            skip_data=lambda steps: self._position.skip(math.ceil(steps / unit) * unit),
            resync=partial(rollouts.drop_rollouts, trainer) if generates else None,
        )
        stack.enter_context(wrapped(trainer, "_run_epoch", self._run_epochs))
        stack.enter_context(wrapped(trainer, "get_batch_samples", self._draw))
        stack.enter_context(wrapped(trainer, "_save_checkpoint", self._save_checkpoint))

    def finish_step(self) -> None:
        """The Trainer takes the rest of an epoch for a whole one, and would count it so."""
        self._trainer.state.epoch = self._position.epoch + self._position.index / self._batches_in_epoch

    def _run_epochs(self, run_epoch: Callable[..., None], **given: Any) -> None:
        """Called for the first epoch, and runs them all."""
        trainer, position = self._trainer, self._position
        self._batches_in_epoch = given["steps_in_epoch"]
        position.begin(given["epoch"], given["steps_trained_in_current_epoch"])
        if given["resume_from_checkpoint"] is not None:
            trainer._load_rng_state(given["resume_from_checkpoint"])
        self._end_step()
        begun = not self._loaded
        while not self._over:
            if not begun:
                trainer.control = trainer.callback_handler.on_epoch_begin(trainer.args, trainer.state, trainer.control)
            begun = self._loaded = False
            try:
                with suppress(PassIsOver):
                    run_epoch(**given | self._rest_of_epoch())
            except Interrupted:
                continue
            # Skipped data is made up for in further epochs, so that the schedule still reaches its end.
            last_epoch = position.epoch + 1 >= trainer.state.num_train_epochs and not position.skipped
            if not trainer.control.should_training_stop and not last_epoch:
                position.begin(position.epoch + 1)
            elif trainer.state.global_step >= trainer.state.max_steps:
                self._end_step()
            else:
                break
        trainer.control.should_training_stop = True

    def _rest_of_epoch(self) -> dict[str, Any]:
        position = self._position
        rest = {"epoch": position.epoch, "train_dataloader": position, "resume_from_checkpoint": None}
        if position.length is None:
            return rest
        batches = self._batches_in_epoch - position.index
        return rest | {"steps_in_epoch": batches, "num_update_steps_per_epoch": math.ceil(batches / self._accumulation)}

    def _draw(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # At the end of a stream the Trainer draws again without having made a step.
        if self._trainer.state.global_step == self._agent.step:
            self._end_step()
            if self._loaded or self._over:
                raise Interrupted
        return original(*args, **kwargs)

    def _end_step(self) -> None:
        self._over = not self._advance()

    def _on_load(self) -> None:
        self._loaded = True
        if self._trainer.is_world_process_zero():
            self._run.set_aside(self._trainer.state.global_step)

    def _save_checkpoint(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Noted first, so that a folder which a kill leaves half written is known to be this run's.
        if self._trainer.is_world_process_zero():
            self._run.note_save(self._trainer.state.global_step)
        return original(*args, **kwargs)
