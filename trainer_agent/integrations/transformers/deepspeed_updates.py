"""Records the updates that a DeepSpeed engine makes."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from trainer_agent import Agent
from trainer_agent.integrations.transformers.patches import wrapped
from trainer_agent.integrations.watch import Watch
from trainer_agent.protocol import Signal
from trainer_agent.signals.gradients import LOSS_SCALE


class DeepSpeedUpdates:
    """The engine clips, steps, and advances its loss scale and scheduler inside the last backward pass of a step."""

    def __init__(self, trainer: Any, agent: Agent, stack: ExitStack) -> None:
        self._trainer, self._agent = trainer, agent
        self._loss_scale, self._learning_rate = 1.0, None
        self._before_update = Watch("DeepSpeed's loss scale and learning rate", self._read_settings)
        self._after_update = Watch("DeepSpeed's updates", self._record_update)
        stack.enter_context(wrapped(trainer.accelerator, "backward", self._observe_backward))

    def _observe_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        updates_weights = self._trainer.accelerator.sync_gradients
        if updates_weights:
            self._before_update()
        backward(*args, **kwargs)
        if updates_weights:
            self._after_update()

    def _read_settings(self) -> None:
        # `trainer.optimizer` is Accelerate's wrapper, which does not forward the loss scale.
        optimizer = self._trainer.optimizer.optimizer
        self._loss_scale = getattr(optimizer, "loss_scale", 1.0)
        self._learning_rate = optimizer.param_groups[0].get("lr")

    def _record_update(self) -> None:
        engine, skipped = self._trainer.model_wrapped, bool(self._trainer.optimizer.step_was_skipped)
        if engine.fp16_enabled() and engine.dynamic_loss_scale():
            self._agent.log({LOSS_SCALE: self._loss_scale})
            # Dynamic scaling finds its range by overflowing, so an overflow is a failure only at a scale of 1.
            if skipped and self._loss_scale > 1:
                return
        if self._learning_rate is not None:
            self._agent.log({Signal.LEARNING_RATE.value: self._learning_rate})
        if (norm := engine.get_global_grad_norm()) is not None:
            norm = math.nan if skipped else float(norm)
            self._agent.observe_gradients(norm, max_norm=engine.gradient_clipping(), skipped=skipped)
