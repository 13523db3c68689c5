"""Watching `policy.train` on the driver, and through the loss on the workers."""

from collections.abc import Callable, Iterable
from typing import Any

from trainer_agent.errors import warn
from trainer_agent.integrations.watch import Watch
from trainer_agent.probe import Observations, Probe

METRIC = "steadyrun"


class WatchedTrain:
    def __init__(self, policy: Any, probe: Probe, merge: Callable[[Iterable[Observations]], None], config: Any) -> None:
        self._policy, self._train, self._probe, self._merge, self._config = policy, policy.train, probe, merge, config
        self._rollout = Watch("the sampler mismatch", self._observe_rollout)
        self._gradients = Watch("the gradient norm", self._observe_gradients)
        self._reached_workers = True

    def __call__(self, data: Any, loss_fn: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(loss_fn, "force_on_policy_ratio", False):
            self._rollout(data)
        results = self._train(data, WatchedLoss(loss_fn) if self._reached_workers else loss_fn, *args, **kwargs)
        metrics = results.get("all_mb_metrics", {})
        parcels = metrics.pop(METRIC, [])
        self._merge([part for parcel in parcels for part in parcel.parts])
        # A step in which every sample is masked has no metrics at all.
        if self._reached_workers and metrics and not parcels:
            self._reached_workers = False
            warn("not watching the policy ratio: Steadyrun is not installed on the policy workers, or failed there")
        self._gradients(results)
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        """A policy that is sent to another process goes without us."""
        return getattr, (self._policy, "train")

    def _observe_rollout(self, data: Any) -> None:
        _observe_mismatch(self._probe, data, data["prev_logprobs"][:, 1:])

    def _observe_gradients(self, results: Any) -> None:
        if results["grad_norm"] is not None:
            self._probe.observe_gradients(results["grad_norm"], max_norm=self._config.policy.get("max_grad_norm"))


class WatchedLoss:
    """A loss whose metrics also carry the probe's observations back to the driver."""

    def __init__(self, loss: Any) -> None:
        self._loss, self._probe = loss, Probe()
        self._watch = Watch("the policy ratio", self._observe)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loss, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss, metrics = self._loss(*args, **kwargs)
        self._watch(args, kwargs)
        return loss, metrics if self._watch.failed else metrics | {METRIC: Parcel([self._probe.drain()])}

    def __reduce__(self) -> tuple[Any, ...]:
        # Workers have environments of their own. Ray sends a local function whole, so it runs even without Steadyrun.
        def rebuild(loss):  # type: ignore[no-untyped-def]
            try:
                from trainer_agent.integrations.nemo_rl.training import WatchedLoss
            except ImportError:
                return loss
            return WatchedLoss(loss)

        return rebuild, (self._loss,)

    def _observe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("next_token_logprobs", "data"), args, strict=False)) | kwargs
        loss, data, current = self._loss, given["data"], given["next_token_logprobs"].detach()
        if loss.force_on_policy_ratio:
            # The driver then has no trainer logprobs, and the policy ratio is 1 by definition.
            _observe_mismatch(self._probe, data, current)
            return
        self._probe.observe_update(
            logprobs=current,
            old_logprobs=data["prev_logprobs"][:, 1:],
            mask=_mask(data),
            advantages=data["advantages"][:, 1:],
            clip=None if loss.disable_ppo_ratio else (max(0.0, 1 - loss.ratio_clip_min), 1 + loss.ratio_clip_max),
            algorithm="cispo" if loss.use_cispo else "gspo" if loss.sequence_level_importance_ratios else "grpo",
        )


class Parcel:
    """Passes for a number: workers add metrics up over packed sequences, and divide them by the count of updates."""

    def __init__(self, parts: list[Observations]) -> None:
        self.parts = parts

    def __add__(self, other: "Parcel | float") -> "Parcel":
        return Parcel(self.parts + other.parts) if isinstance(other, Parcel) else self

    def __truediv__(self, _: float) -> "Parcel":
        return self

    __radd__ = __add__


def _mask(data: Any) -> Any:
    return data["token_mask"][:, 1:] * data["sample_mask"].unsqueeze(-1) != 0


def _observe_mismatch(probe: Probe, data: Any, old_logprobs: Any) -> None:
    probe.observe_rollout(
        sampler_logprobs=data["generation_logprobs"][:, 1:],
        old_logprobs=old_logprobs,
        mask=_mask(data),
        token_ids=data["input_ids"][:, 1:],
    )
