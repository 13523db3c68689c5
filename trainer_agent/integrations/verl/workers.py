"""What runs on verl's actor workers. Each function gets the `TrainingWorker` that holds the policy."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from trainer_agent.integrations.watch import Watch
from trainer_agent.probe import Observations, Probe


def on_actors(trainer: Any, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Through Ray's call of any function on an actor, so that verl's worker classes stay as they are."""
    calls = [worker.__ray_call__.remote(_call, function, *args) for worker in trainer.actor_rollout_wg.workers]
    return list(ray.get(calls))


def _call(colocated: Any, function: Callable[..., Any], *args: Any) -> Any:
    (actor,) = (role.actor for role in colocated.worker_dict.values() if getattr(role, "actor", None))
    return function(actor, *args)


class WatchedLoss:
    def __init__(self, loss: Callable[..., Any], clip: tuple[float, float] | None, algorithm: str) -> None:
        self.probe, self._loss, self._clip, self._algorithm = Probe(), loss, clip, algorithm
        self._watch = Watch("the policy ratio", self._observe)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._loss(*args, **kwargs)
        # Distillation also calls it to process logits.
        if kwargs.get("model_output") is not None:
            self._watch(kwargs["model_output"], kwargs["data"])
        return result

    def _observe(self, model_output: Any, data: Any) -> None:
        from verl.workers.utils.padding import no_padding_2_padding

        padded = data.select("response_mask", "old_log_probs", "advantages").to_padded_tensor()
        self.probe.observe_update(
            logprobs=no_padding_2_padding(model_output["log_probs"].detach(), data),
            old_logprobs=padded["old_log_probs"],
            mask=padded["response_mask"],
            advantages=padded["advantages"],
            clip=self._clip,
            algorithm=self._algorithm,
        )


def watch_loss(actor: Any, clip: tuple[float, float] | None, algorithm: str) -> None:
    # The other ranks of a model-parallel group see the same tokens, or none.
    if actor.engine.is_mp_src_rank_with_outputs():
        actor.loss_fn = WatchedLoss(actor.loss_fn, clip, algorithm)


def drain(actor: Any) -> Observations | None:
    return actor.loss_fn.probe.drain() if isinstance(actor.loss_fn, WatchedLoss) else None


def finite(actor: Any) -> bool:
    from trainer_agent.recovery.torch_state import all_finite

    return all_finite([actor.engine.module, actor.engine.optimizer])


def can_scale_lr(actor: Any) -> bool:
    from torch.optim.lr_scheduler import LambdaLR

    return isinstance(getattr(actor.engine, "lr_scheduler", None), LambdaLR)


def scale_lr(actor: Any, factor: float) -> None:
    """Both are saved in verl's checkpoints, so the change outlives this process."""
    schedule = actor.engine.lr_scheduler
    schedule.base_lrs = [rate * factor for rate in schedule.base_lrs]
    for group in actor.engine.optimizer.param_groups:
        group["lr"] *= factor


def cap_lr(actor: Any, limit: float) -> None:
    """Replaces any earlier cap. verl's checkpoints do not hold it."""
    schedule = actor.engine.lr_scheduler

    def capped(index: int, shape: Callable[[int], float]) -> Callable[[int], float]:
        @functools.wraps(shape)
        def factor(step: int) -> float:
            return min(shape(step), limit / base) if (base := schedule.base_lrs[index]) else shape(step)

        return factor

    schedule.lr_lambdas = [capped(index, inspect.unwrap(shape)) for index, shape in enumerate(schedule.lr_lambdas)]
    for group in actor.engine.optimizer.param_groups:
        group["lr"] = min(group["lr"], limit)


def leave_rotation(trainer: Any, folders: list[Path]) -> None:
    """verl's workers rotate all that they remember having saved. Make the actor's and the critic's forget these."""
    groups = [trainer.actor_rollout_wg, *([trainer.critic_wg] if trainer.use_critic else [])]
    ray.get([worker.__ray_call__.remote(_forget, folders) for group in groups for worker in group.workers])


def _forget(colocated: Any, folders: list[Path]) -> None:
    for role in colocated.worker_dict.values():
        engine = getattr(getattr(role, "actor", None) or role, "engine", None)
        # The second is how the Megatron engine spells it.
        for name in ("checkpoint_manager", "checkpoint_mananager"):
            if manager := getattr(engine, name, None):
                paths = manager.previous_saved_paths
                manager.previous_saved_paths = [path for path in paths if Path(path).absolute().parent not in folders]
