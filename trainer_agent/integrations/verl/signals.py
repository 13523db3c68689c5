"""Taking from a verl trainer what its own metrics average away."""

import math
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import transfer_queue as tq

from trainer_agent.agent import Agent
from trainer_agent.integrations.verl import workers
from trainer_agent.integrations.watch import Watch

# verl's loss modes whose clipping the probe knows.
_ALGORITHMS = {"vanilla": "grpo", "gspo": "gspo", "cispo": "cispo"}


class Signals:
    def __init__(self, trainer: Any, agent: Agent) -> None:
        self._trainer, self._agent = trainer, agent
        self._actor = trainer.config.actor_rollout_ref.actor
        correction = trainer.config.algorithm.get("rollout_correction") or {}
        self._why_no_mismatch = None
        if correction.get("bypass_mode"):
            self._why_no_mismatch = "bypass_mode computes no trainer logprobs"
        elif not trainer.config.actor_rollout_ref.rollout.calculate_log_probs:
            self._why_no_mismatch = "set actor_rollout_ref.rollout.calculate_log_probs=true"
        self.watched = ["verl's metrics"]
        self.unwatched: list[str] = []

    def attach(self, stack: ExitStack, workers_problem: str | None) -> None:
        trainer = self._trainer
        if advantage := getattr(trainer, "_compute_advantage", None):
            rollout = Watch("the rollouts", self._rollout)

            # Before it, since rejection sampling then masks the very tokens that disagree most.
            def compute_advantage(batch: Any, *args: Any, **kwargs: Any) -> Any:
                rollout(batch)
                return advantage(batch, *args, **kwargs)

            stack.enter_context(patch.object(trainer, "_compute_advantage", compute_advantage))
        self._note("the sampler mismatch", self._why_no_mismatch if advantage else "no _compute_advantage hook")

        watches = []
        if update := getattr(trainer.actor_rollout_wg, "update_actor", None):
            watches.append(Watch("each update's gradient norm", self._gradients))

            def update_actor(*args: Any, **kwargs: Any) -> Any:
                with self._agent.phase("update"):
                    output = update(*args, **kwargs)
                for watch in watches:
                    watch(output)
                return output

            stack.enter_context(patch.object(trainer.actor_rollout_wg, "update_actor", update_actor))
            if not workers_problem:
                watches.append(Watch("the policy ratio", self._ratios))
                workers.on_actors(trainer, workers.watch_loss, *self._clipping())
        self._note("each update's gradient norm", None if update else "no update_actor hook")
        self._note("the policy ratio", workers_problem if update else "no update_actor hook")

    def _note(self, what: str, problem: str | None) -> None:
        if problem:
            self.unwatched.append(f"{what} ({problem})")
        else:
            self.watched.append(what)

    def _clipping(self) -> tuple[tuple[float, float] | None, str]:
        actor = self._actor
        if (algorithm := _ALGORITHMS.get(actor.policy_loss.loss_mode)) is None:
            return None, "grpo"
        low, high = (
            actor.clip_ratio if each is None else each for each in (actor.clip_ratio_low, actor.clip_ratio_high)
        )
        return (max(0.0, 1 - low), 1 + high), algorithm

    def _rollout(self, batch: Any) -> None:
        real = {key: tag for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")}
        logprobs = {"sampler_logprobs": "rollout_log_probs", "old_logprobs": "old_log_probs", "token_ids": "responses"}
        fields = {"mask": "response_mask"} | ({} if self._why_no_mismatch else logprobs)
        wanted = ["uid", "rm_scores", *fields.values()]
        data = tq.kv_batch_get(keys=list(real), partition_id=batch.partition_id, select_fields=wanted)
        padded = data.to_padded_tensor()
        # An asynchronous sampler lags by design, and verl reports by how much.
        versions = [tag.get("min_global_steps") for tag in real.values()]
        in_step = self._trainer.trainer_mode == "sync" and None not in versions
        # verl's `response_length/clip_ratio` compares lengths with the batch's longest, not with the limit.
        length_limit = self._trainer.config.actor_rollout_ref.rollout.response_length
        self._agent.observe_rollout(
            **{name: padded[field] for name, field in fields.items()},
            rewards=padded["rm_scores"].sum(-1),
            groups=padded.pop("uid").tolist(),
            truncated=[tag["response_len"] >= length_limit for tag in real.values()],
            sampler_version=versions if in_step else None,
        )

    def _gradients(self, output: Any) -> None:
        for norm in output["metrics"]["grad_norm"]:
            # verl skips an update whose norm is not finite.
            self._agent.observe_gradients(norm, max_norm=self._actor.optim.clip_grad, skipped=not math.isfinite(norm))

    def _ratios(self, _output: Any) -> None:
        self._agent.merge(workers.on_actors(self._trainer, workers.drain))
