"""One guarded call of `train()`: the agent's life, and the events that feed it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from trainer_agent import Agent, SteadyrunError
from trainer_agent.errors import warn
from trainer_agent.integrations.transformers import folders
from trainer_agent.integrations.transformers.loop import Loop
from trainer_agent.integrations.transformers.patches import wrapped
from trainer_agent.integrations.transformers.relay import Relay
from trainer_agent.integrations.transformers.rollouts import Metrics, Ratios
from trainer_agent.integrations.transformers.support import Support
from trainer_agent.integrations.transformers.updates import Updates
from trainer_agent.ranks import RankError, Ranks


class Session:
    """What `guard` leaves on a trainer."""

    def __init__(
        self,
        trainer: Any,
        unguarded: Callable[..., Any],
        name: str,
        every: int | None,
        folder: str | os.PathLike[str] | None,
        memory_gb: float | None,
        options: dict[str, Any],
    ) -> None:
        self.trainer, self.unguarded = trainer, unguarded
        self.name, self.every, self.folder, self.memory_gb, self.options = name, every, folder, memory_gb, options
        self.agent: Agent | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        trainer = self.trainer
        support = Support.of(trainer, args[0] if args else kwargs.get("trial"))
        message = support.message(trainer, restoring=self.every is not None)
        if message and trainer.is_world_process_zero():
            warn(message)
        run = None
        if self.every and not support.no_restore:
            run = self._choose_run(resume_from_checkpoint)
            resume_from_checkpoint = run.resume
        if resume_from_checkpoint or args:
            args = (resume_from_checkpoint, *args)
        with ExitStack() as stack:
            watcher = Watcher(self, support, message, run, stack.enter_context(ExitStack()))
            # First if it corrects `state.epoch` for the other callbacks, and last if it ends the step.
            callbacks = trainer.callback_handler.callbacks
            callbacks.insert(0 if run else len(callbacks), watcher)
            stack.callback(callbacks.remove, watcher)
            return self.unguarded(*args, **kwargs)

    def _choose_run(self, resume: Any) -> folders.RunFolder:
        try:
            return Ranks().lead(lambda: folders.choose(self.trainer, self.folder, resume, self.options.get("run_id")))
        except RankError as error:
            raise error.__cause__ or SteadyrunError(str(error)) from None


class Watcher(TrainerCallback):
    """Without a run folder there is no `Loop`, and a step ends in `on_step_end`."""

    def __init__(
        self, session: Session, support: Support, message: str | None, run: folders.RunFolder | None, stack: ExitStack
    ) -> None:
        self._session, self._trainer, self._support = session, session.trainer, support
        self._message, self._run, self._stack = message, run, stack
        self._relay = None if "forward" in session.options else Relay.of(self._trainer)
        self._agent: Agent | None = None
        self._loop: Loop | None = None
        self._metrics: Metrics | None = None
        self._steps: Iterator[int] = iter(())
        self._parts: list[Loop | Updates | Metrics] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        session, trainer, support, stack = self._session, self._trainer, self._support, self._stack
        if self._agent:
            self._agent.close("failed", "The Trainer began again, with a smaller batch.")
            stack.close()
        options = {"model": trainer.model, "config": self._config(), "forward": self._relay} | session.options
        session.agent = self._agent = agent = stack.enter_context(Agent(session.name, **options))
        self._steps = agent.steps(state.max_steps, start=state.global_step + 1)
        if self._run and session.every:
            self._loop = Loop(trainer, agent, self._run, self._advance)
            self._loop.attach(stack, session.every, session.memory_gb, support)
        if support.generates:
            self._metrics = Metrics(trainer, agent, stack)
        if not support.no_ratios:
            Ratios(trainer, agent, stack)
        self._parts = [part for part in (self._loop, Updates(trainer, agent, support, stack), self._metrics) if part]
        for method, phase in (("evaluate", "evaluation"), ("_generate_and_score_completions", "rollout")):
            if hasattr(trainer, method):
                stack.enter_context(wrapped(trainer, method, _timed(agent, phase)))
        if not self._loop:
            self._advance()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._metrics:
            self._metrics.begin_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for part in self._parts:
            part.finish_step()
        if not self._loop and not self._advance():
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._agent is None or not logs:
            return
        scores = {name: value for name, value in logs.items() if name.startswith("eval_") and isinstance(value, float)}
        if scores:
            self._agent.log(scores, step=state.global_step)
        if self._relay and "loss" in logs:
            self._relay.trainer_logged(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Now, since what follows, such as an upload, would look like a stall.
        self._stack.close()
        self._agent = None
        if self._run and state.is_world_process_zero:
            self._run.finish(state.global_step >= state.max_steps)

    def _advance(self) -> bool:
        """End the present step, wait while paused and carry out any rollback. False if no step follows."""
        return next(self._steps, None) is not None

    def _config(self) -> dict[str, Any]:
        trainer = self._trainer
        model = getattr(getattr(trainer.model, "config", None), "name_or_path", None)
        config = trainer.args.to_dict() | {"trainer": type(trainer).__name__, "model": model}
        return config | ({"steadyrun_support": self._message} if self._message else {})


def _timed(agent: Agent, phase: str) -> Callable[..., Any]:
    def run(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with agent.phase(phase):
            return original(*args, **kwargs)

    return run
