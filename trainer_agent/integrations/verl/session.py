"""Running verl's `fit` in step with the agent's loop. The two meet in a logger, the last thing in verl's step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import verl
from omegaconf import OmegaConf
from verl.trainer.ppo.v1 import trainer_base

from trainer_agent.agent import Agent
from trainer_agent.errors import SteadyrunError, warn
from trainer_agent.integrations.trackers import PREFIX, plain_name
from trainer_agent.integrations.verl import workers
from trainer_agent.integrations.verl.signals import Signals
from trainer_agent.integrations.verl.state import State, why_not_restorable
from trainer_agent.integrations.watch import is_number

TESTED_VERSION = "0.10"
BACKEND = "steadyrun"


class _Stopped(Exception):
    """verl's loop has no other way out."""


class _LastStepRolledBack(Exception):
    """verl decides before a step that it is the last, and would shut down even if it ended in a rollback."""


def fit(trainer: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    total = trainer.total_training_steps
    # It is None for a custom dataloader that trains by steps.
    if trainer.steps_per_epoch is not None:
        total = min(total, trainer.steps_per_epoch * trainer.config.trainer.total_epochs)
    if trainer.config.trainer.get("val_only") or trainer.global_steps >= total:
        return original(*args, **kwargs)
    with ExitStack() as stack:
        try:
            session = Session(trainer, stack)
        except SteadyrunError:  # Such as a second trainer on the same folder.
            raise
        except Exception as error:
            stack.close()
            warn(f"nothing is watched: verl {verl.__version__} is not as expected ({error!r}). Use `steadyrun run`.")
            return original(*args, **kwargs)
        return session.run(total, lambda: original(*args, **kwargs))


class Session:
    _steps: Iterator[int]

    def __init__(self, trainer: Any, stack: ExitStack) -> None:
        self._trainer, config, options = trainer, trainer.config, trainer.checkpoint_callback.options
        self._agent = Agent(
            options.name or str(config.trainer.experiment_name),
            config=OmegaConf.to_container(config, resolve=True),
            distributed=False,
            forward=self._forward if options.forward else None,
            **options.for_agent(),
        )
        stack.enter_context(self._agent)
        self._new_tracking = trainer_base.Tracking
        self._tracking: Any = None
        stack.enter_context(patch.object(trainer_base, "Tracking", self._get_tracking))
        self._logged: set[str] = set()

        problem = _workers_problem(trainer)
        signals = Signals(trainer, self._agent)
        signals.attach(stack, problem)
        obstacle = "every=0" if options.every == 0 else why_not_restorable(trainer, problem)
        recovery = (
            f"It cannot roll back ({obstacle})." if obstacle else State(trainer, self._agent).register(options.every)
        )
        # `fit` closes a custom dataloader when it exits, and a rollback in the last step calls it again.
        stack.callback(trainer.close_dataloaders)
        stack.enter_context(patch.object(trainer, "close_dataloaders", lambda: None))
        unwatched = f" Not watching {'; '.join(signals.unwatched)}." if signals.unwatched else ""
        is_tested = verl.__version__.startswith(f"{TESTED_VERSION}.")
        untested = "" if is_tested else f" Only verl {TESTED_VERSION} is tested."
        warn(f"run {self._agent.run_id}: watching {', '.join(signals.watched)}.{unwatched} {recovery}{untested}")

    def run(self, total: int, fit: Callable[[], None]) -> None:
        trainer = self._trainer
        self._steps = self._agent.steps(total, start=trainer.global_steps + 1)
        try:
            has_step = self._advance()
            while has_step:
                try:
                    return fit()
                except _LastStepRolledBack:
                    trainer.global_steps = self._agent.step - 1
        except _Stopped:
            trainer._shutdown_dump_executor()
            trainer._shutdown_train_dataloader()

    def log(self, data: Mapping[str, Any], step: int) -> None:
        """As one of verl's loggers, after all the others."""
        numbers = {name: value for name, value in data.items() if is_number(value)}
        self._logged.update(numbers)
        self._agent.log(numbers, step=min(step, self._agent.step))
        if step == self._agent.step and "training/global_step" in data:
            has_step = self._advance()
            if has_step and step >= self._trainer.total_training_steps:
                raise _LastStepRolledBack

    def _advance(self) -> bool:
        """Save, wait out a pause or load, and return whether a step follows. verl continues at `global_steps` + 1."""
        has_step = next(self._steps, None) is not None
        if self._agent.stopped:
            raise _Stopped
        return has_step

    def _get_tracking(self, *args: Any, **kwargs: Any) -> Any:
        # Once, since verl's file logger empties its file when it is built.
        if self._tracking is None:
            self._tracking = self._new_tracking(*args, **kwargs)
            self._tracking.logger[BACKEND] = self
        return self._tracking

    def _forward(self, step: int, values: Mapping[str, float]) -> None:
        ours = {PREFIX + plain_name(name): value for name, value in values.items() if name not in self._logged}
        if ours and self._tracking:
            self._tracking.log(ours, step, backend=self._tracking.logger.keys() - {BACKEND, "console", "file"})


def _workers_problem(trainer: Any) -> str | None:
    try:
        workers.on_actors(trainer, workers.drain)
    except Exception as error:
        return f"Steadyrun cannot run on the workers: {str(error).strip().splitlines()[-1]}"
    return None
