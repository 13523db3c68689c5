"""verl. Add `trainer.checkpoint_callback_class=trainer_agent.integrations.verl.Guard`; see docs/verl.md."""

import functools
from typing import Any

from trainer_agent.errors import warn

__all__ = ["Guard"]


class Guard:
    """verl builds this callback in the trainer's own process, which is all that is needed to get hold of `fit`."""

    def __init__(self, config: Any) -> None:
        from verl.trainer.ppo.checkpoint_callback import CheckpointCallback
        from verl.utils.import_utils import load_class_from_fqn

        from trainer_agent.integrations.verl.options import read_options

        # Now, so that a mistyped option shows before the models are loaded.
        self.options = read_options(config)
        theirs = load_class_from_fqn(self.options.callback) if self.options.callback else CheckpointCallback
        self._callback = theirs(config=config)
        # The step and folder of verl's last complete save.
        self.saved: tuple[int, str] | None = None
        try:
            from verl.trainer.ppo.v1.trainer_base import PPOTrainer

            _wrap_init(PPOTrainer)
        except (ImportError, AttributeError) as error:
            warn(f"nothing is watched: this verl has no v1.trainer_base.PPOTrainer ({error}). Use `steadyrun run`.")

    def on_save(
        self, trainer: Any, global_step: int, checkpoint_dir: str, async_save: bool = False, **more: Any
    ) -> None:
        self.saved = None if async_save else (global_step, checkpoint_dir)
        self._callback.on_save(
            trainer=trainer, global_step=global_step, checkpoint_dir=checkpoint_dir, async_save=async_save, **more
        )


@functools.cache
def _wrap_init(base: Any) -> None:
    original = base.init

    @functools.wraps(original)
    def init(trainer: Any) -> None:
        original(trainer)
        if isinstance(trainer.checkpoint_callback, Guard):
            from trainer_agent.integrations.verl.session import fit

            trainer.fit = functools.partial(fit, trainer, trainer.fit)

    base.init = init
