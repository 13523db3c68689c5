"""Each step's loss and gradient norm, which the Trainer's own log averages, filters or leaves out."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from transformers import Trainer

from trainer_agent import Agent
from trainer_agent.integrations.transformers.deepspeed_updates import DeepSpeedUpdates
from trainer_agent.integrations.transformers.patches import is_overridden, wrapped
from trainer_agent.integrations.transformers.support import Support, has_norm_hook, is_model_parallel
from trainer_agent.protocol import Signal
from trainer_agent.recovery.remedies import inner_optimizer
from trainer_agent.signals.gradients import LOSS_SCALE


class Unstepped:
    """Lets the agent measure and clip while the Trainer still steps, so callbacks see what they always see."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def step(self) -> None:
        pass


class Updates:
    def __init__(self, trainer: Any, agent: Agent, support: Support, stack: ExitStack) -> None:
        self._trainer, self._agent, self._may_skip = trainer, agent, not support.no_skip
        self._losses: list[torch.Tensor] = []
        self._optimizer = Unstepped(trainer.optimizer)
        self._max_norm = trainer.args.max_grad_norm if (trainer.args.max_grad_norm or 0) > 0 else None
        stack.enter_context(wrapped(trainer, "training_step", self._training_step))
        if self._may_skip:
            # After the agent's own hook, so the rate has a remedy's factor in it.
            stack.enter_context(inner_optimizer(trainer.optimizer).register_step_pre_hook(self._read_rate))
        if trainer.is_deepspeed_enabled:
            DeepSpeedUpdates(trainer, agent, stack)
        elif self._agent_may_clip():
            stack.enter_context(wrapped(trainer, "_clip_grad_norm", lambda *_: None))
            stack.enter_context(wrapped(trainer, "_get_grad_norm", self._clip))
        elif has_norm_hook(trainer) and not support.no_norm:
            stack.enter_context(wrapped(trainer, "_get_grad_norm", self._read_norm))
        elif not support.no_norm:
            stack.enter_context(wrapped(trainer.accelerator, "clip_grad_norm_", self._read_norm))

    def finish_step(self) -> None:
        if self._losses:
            loss = self._trainer.accelerator.reduce(torch.stack(self._losses).float().sum(), "mean")
            self._agent.log({Signal.LOSS.value: loss})
            self._losses = []

    def _agent_may_clip(self) -> bool:
        """The agent's clipping gives the same bits as the Trainer's stock one, and a norm for each layer too."""
        trainer = self._trainer
        hooked = has_norm_hook(trainer) and hasattr(trainer, "_clip_grad_norm")
        if not self._may_skip or not hooked or is_model_parallel(trainer):
            return False
        # With parameters on several meshes, the Trainer sums one norm for each mesh.
        meshes = {getattr(each, "device_mesh", None) for each in trainer.model.parameters() if each.requires_grad}
        overridden = any(is_overridden(trainer, Trainer, name) for name in ("_clip_grad_norm", "_get_grad_norm"))
        return not overridden and len(meshes) <= 1 and trainer.accelerator.scaler is None

    def _training_step(self, original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = original(*args, **kwargs)
        self._losses.append(loss.detach().reshape(()))
        return loss

    def _clip(self, _: object, model: torch.nn.Module, grad_norm: object = None) -> float:
        norm, skipped = self._agent.optimizer_step(self._optimizer, max_norm=self._max_norm)
        if skipped:
            self._drop_gradients()
        return norm

    def _read_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if result is None:
            return None
        norm = float(result.full_tensor() if hasattr(result, "full_tensor") else result)
        broken, scaler = not math.isfinite(norm), self._trainer.accelerator.scaler
        scale = scaler.get_scale() if scaler else 1
        if scaler:
            self._agent.log({LOSS_SCALE: scale})
        elif broken and self._may_skip:
            self._drop_gradients()
        # A scaler finds its range by overflowing. That is a failure only once no scaling is left to blame.
        if not (broken and scale > 1):
            self._agent.observe_gradients(norm, max_norm=self._max_norm, skipped=broken and self._may_skip)
        return result

    def _read_rate(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if (rate := optimizer.param_groups[0].get("lr")) is not None:
            self._agent.log({Signal.LEARNING_RATE.value: rate})

    def _drop_gradients(self) -> None:
        """An optimizer passes over parameters that have no gradient, weight decay and moments included."""
        self._trainer.model.zero_grad(set_to_none=True)
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
