"""TRL's trainers that sample: their metrics at every step, GRPO's two ratios, and their buffer of rollouts."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from trainer_agent import Agent
from trainer_agent.errors import warn
from trainer_agent.integrations.transformers.patches import wrapped


def micro_batches_per_rollout(trainer: Any) -> int:
    args = trainer.args
    slices = getattr(args, "steps_per_generation", None) or args.gradient_accumulation_steps
    return slices * getattr(trainer, "num_iterations", 1)


def steps_per_rollout(trainer: Any) -> int:
    """After this many steps, a rollout and an update end together."""
    accumulation = trainer.args.gradient_accumulation_steps
    return math.lcm(micro_batches_per_rollout(trainer), accumulation) // accumulation


def drop_rollouts(trainer: Any) -> None:
    """Make the next step sample afresh, after sending its weights to vLLM."""
    # TRL takes None for a resume and recounts `_step`, which is wanted only in the middle of a rollout.
    trainer._buffered_inputs = None if trainer._step % micro_batches_per_rollout(trainer) else []
    # TRL syncs only when this differs from the step, and after a rollback the step numbers come round again.
    trainer._last_loaded_step = -1


class Metrics:
    """TRL keeps a list for each metric, already reduced over the ranks, and averages it over `logging_steps`."""

    def __init__(self, trainer: Any, agent: Agent, stack: ExitStack) -> None:
        self._trainer, self._agent = trainer, agent
        self._before: dict[str, int] | None = None
        # An asynchronous trainer records its rollouts' metrics as it draws the batches, before `on_step_begin`.
        stack.enter_context(wrapped(trainer, "get_batch_samples", self._draw_batches))

    def begin_step(self) -> None:
        if self._before is None:
            self._before = self._get_lengths()

    def finish_step(self) -> None:
        before, self._before = self._before or {}, None
        for name, values in self._lists().items():
            if not math.isnan(value := _average(values[before.get(name, 0) :])):
                self._agent.log({name: value})

    def _draw_batches(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._before = self._get_lengths()
        return original(*args, **kwargs)

    def _get_lengths(self) -> dict[str, int]:
        return {name: len(values) for name, values in self._lists().items()}

    def _lists(self) -> dict[str, list[Any]]:
        return getattr(self._trainer, "_metrics", {}).get("train", {})


def _average(values: list[Any]) -> float:
    """TRL records a rate as (numerator, denominator) pairs, and NaN where it measured nothing."""
    if values and isinstance(values[0], tuple):
        numerator, denominator = map(sum, zip(*values, strict=True))
        return numerator / denominator if denominator else math.nan
    measured = [value for value in values if not math.isnan(value)]
    return fmean(measured) if measured else math.nan


class Ratios:
    """Reads the logprobs that GRPOTrainer's loss computes anyway, so it costs no forward pass."""

    def __init__(self, trainer: Any, agent: Agent, stack: ExitStack) -> None:
        self._trainer, self._agent = trainer, agent
        self._inputs: dict[str, Any] | None = None
        self._failed = False
        stack.enter_context(wrapped(trainer, "_compute_loss", self._compute_loss))
        stack.enter_context(wrapped(trainer, "_get_per_token_logps_and_entropies", self._logprobs))

    def _compute_loss(self, original: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._inputs = inputs if self._trainer.model.training and not self._failed else None
        try:
            return original(model, inputs, *args, **kwargs)
        finally:
            self._inputs = None

    def _logprobs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        inputs, self._inputs = self._inputs, None
        if inputs is not None:
            try:
                self._observe(inputs, result[0].detach())
            except Exception as error:
                self._failed = True
                warn(f"the policy ratio and mismatch are not watched: TRL's batch is not as expected ({error!r})")
        return result

    def _observe(self, inputs: dict[str, Any], current: Any) -> None:
        trainer = self._trainer
        mask = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        # TRL leaves out the old logprobs when no update comes between sampling and this pass.
        old = current if inputs.get("old_per_token_logps") is None else inputs["old_per_token_logps"]
        algorithm, clip = self._clipping()
        self._agent.observe_update(
            logprobs=current,
            old_logprobs=old,
            mask=mask,
            advantages=inputs["advantages"],
            clip=clip,
            algorithm=algorithm,
        )
        # Later passes over the same tokens are no new evidence about the sampler.
        first_pass = trainer._step % micro_batches_per_rollout(trainer) < trainer.args.steps_per_generation
        if first_pass and (sampler := inputs.get("sampling_per_token_logps")) is not None:
            self._agent.observe_rollout(
                sampler_logprobs=sampler, old_logprobs=old, mask=mask, token_ids=inputs["completion_ids"]
            )

    def _clipping(self) -> tuple[str, tuple[float | None, float | None] | None]:
        trainer = self._trainer
        if trainer.loss_type == "cispo":
            return "cispo", (None, trainer.epsilon_high)  # Here it is the cap itself, not an offset from 1.
        algorithm = "gspo" if trainer.importance_sampling_level == "sequence" else "grpo"
        if trainer.loss_type in ("sapo", "vespo"):  # They weight smoothly and clip nothing.
            return algorithm, None
        return algorithm, (max(0.0, 1 - trainer.epsilon_low) or None, 1 + trainer.epsilon_high)
