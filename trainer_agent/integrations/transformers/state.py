"""What a restore point holds of a Trainer."""

import os
from collections.abc import Callable
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from trainer_agent.integrations.transformers.support import Support
from trainer_agent.recovery.remedies import inner_optimizer

# Of TrainerState. The rest of it follows from the arguments, which a relaunch may change.
PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
# Of the trainer, where it has them: the Trainer's running sums, then TRL's, then GRPO's adaptive entropy bonus.
COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "_initial_num_input_tokens_seen",
    "current_flos",
    "_step",
    "_metrics",
    "_total_train_tokens",
)
ADAPTIVE_ENTROPY = ("entropy_coef", "_last_world_entropy")


def saved_objects(trainer: Any, support: Support) -> dict[str, Any]:
    model = trainer.model
    moving_reference = getattr(trainer.args, "sync_ref_model", False)
    only_adapter = hasattr(model, "peft_config") and not moving_reference and not support.merges_adapter_in_place
    objects = {
        "model": Trainable(model) if only_adapter else model,
        "optimizer": inner_optimizer(trainer.optimizer),
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
        "reference": getattr(trainer, "ref_model", None) if moving_reference else None,
    }
    return {name: item for name, item in objects.items() if item is not None}


class Trainable(torch.nn.Module):
    """A model without its frozen weights."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def state_dict(self) -> dict[str, torch.Tensor]:  # type: ignore[override]
        whole = self.model.state_dict(keep_vars=True)
        buffers = {id(each) for each in self.model.buffers()}
        kept = (name for name, each in whole.items() if id(each) in buffers or getattr(each, "requires_grad", False))
        return {name: whole[name].detach() for name in kept}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:  # type: ignore[override]
        # A restore point may also hold the whole model.
        if state.keys() != self.model.state_dict().keys() and (different := state.keys() ^ self.state_dict().keys()):
            raise ValueError(f"the restore point and the model train different weights, such as {min(different)}")
        self.model.load_state_dict(state, strict=False)


class Progress:
    """The trainer's counters, log and callbacks. They are restored in place, since callbacks hold on to them."""

    def __init__(self, trainer: Any, on_load: Callable[[], None]) -> None:
        self._trainer, self._on_load = trainer, on_load

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        counters = COUNTERS + (ADAPTIVE_ENTROPY if getattr(trainer, "use_adaptive_entropy", False) else ())
        return {
            "state": {name: getattr(trainer.state, name) for name in PROGRESS if hasattr(trainer.state, name)},
            "counters": {name: getattr(trainer, name) for name in counters if hasattr(trainer, name)},
            "loss": float(getattr(trainer, "_tr_loss", 0)),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["counters"])
        if hasattr(trainer, "_tr_loss"):
            trainer._tr_loss.fill_(saved["loss"])
        for name, callback in self._callbacks().items():
            for attribute, value in saved["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        if not os.path.isdir(trainer.state.best_model_checkpoint or ""):
            # Rotated away since. Its score goes too, or no later checkpoint might ever count as the best.
            if trainer.state.best_model_checkpoint:
                trainer.state.best_metric = trainer.state.best_global_step = None
            trainer.state.best_model_checkpoint = None
        trainer.control.should_training_stop = False
        trainer.model.zero_grad()
        self._on_load()

    def _callbacks(self) -> dict[str, Any]:
        stateful = [each for each in self._trainer.callback_handler.callbacks if isinstance(each, ExportableState)]
        return {f"{type(each).__name__}-{number}": each for number, each in enumerate(stateful)}
