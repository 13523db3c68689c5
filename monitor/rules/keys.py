"""The one table from frameworks' keys to our signals."""

import re
from collections.abc import Collection
from functools import lru_cache

from trainer_agent.protocol import Signal

# Best first, after the signal's own name. Keys that only look alike are left out on purpose: TRL's `kl` is to the
# reference model, OpenRLHF's `logprobs_diff` too, and verl's `pg_clipfrac_lower` is the dual clip. Megatron's counts
# of skipped iterations span a whole logging interval, so ordinary float16 skips would look like one on every step.
_ALIASES: dict[Signal, str] = {
    Signal.GRAD_NORM: """actor/grad_norm optim/grad_norm optim/total_grad_norm gradient_norm/unclipped_magnitude
        policy/grad_norm policy/raw_grad_norm gradient_norm total_grad_norm global_grad_norm gnorm""",
    Signal.GRAD_NORM_POST_CLIP: "l2_norm/grad/global",
    Signal.GRAD_CLIPPED: "gradient_norm/clipped",
    Signal.GRAD_CLIP_FREQUENCY: "gradient_norm/clipping_frequency",
    Signal.LEARNING_RATE: "actor/lr lr optim/lr policy/lr actor/lr(1e-4) lr-pg_0",
    Signal.POLICY_KL: "actor/ppo_kl ppo_kl policy/approxkl_avg approx_kl",
    Signal.POLICY_CLIP_FRACTION: """actor/pg_clipfrac clip_ratio/region_mean cispo_clip_ratio ppo_clip_ratio pg_clipfrac
        loss/ratio_clipped_frac policy/clipfrac_avg clip_fraction clipfrac clip_ratio""",
    Signal.POLICY_CLIP_LOW: "clip_ratio/low_mean",
    Signal.POLICY_CLIP_HIGH: "clip_ratio/high_mean",
    Signal.MISMATCH_K1: "rollout_corr/kl vllm_kl rollout_correction/kl",
    Signal.MISMATCH_K3: """rollout_corr/k3_kl gen_kl_error generation_kl_error mismatch_kl/all/mean mismatch_kl/mean
        mismatch_kl rollout_correction/k3_kl""",
    Signal.MISMATCH_K3_REVERSE: "policy_kl_error",
    Signal.MISMATCH_JS: "js_divergence_error",
    Signal.MISMATCH_ABS_MEAN: "sampling/sampling_logp_difference/mean rollout_logprob_abs_diff",
    Signal.MISMATCH_ABS_MAX: "sampling/sampling_logp_difference/max bit_wise/logprob_diff/max",
    # TRL's and verl's mean weights are truncated or per sequence, so their distance from 1 says nothing about bias.
    Signal.MISMATCH_RATIO_MEAN: "tis",
    Signal.MISMATCH_PROB_GAP: "training/rollout_probs_diff_mean rollout_probs_diff_mean",
    Signal.MISMATCH_PROB_GAP_MAX: "training/rollout_probs_diff_max rollout_probs_diff_max",
    Signal.MISMATCH_PROB_CORRELATION: "training/rollout_actor_probs_pearson_corr",
    Signal.REWARD: """critic/score/mean critic/rewards/mean reward/mean rewards/mean reward/all/mean rollout/raw_reward
        raw_reward mean_reward reward_avg avg_reward episode/reward/mean objective/scores env/reward_mean
        avg_total_reward rewards score rollout/reward_mean""",
    Signal.REWARD_STD: "rewards/std rollout/reward_std",
    Signal.ZERO_VARIANCE_GROUPS: "frac_reward_zero_std",
    Signal.ENTROPY: """actor/entropy actor/entropy_loss approx_entropy entropy_loss entropy/mean entropy/all/mean
        trainer/entropy/mean policy/entropy policy/entropy_avg token_entropy""",
    Signal.RESPONSE_LENGTH: """response_length/mean completions/mean_length completion_length mean_gen_tokens_per_sample
        rollout/response_len/mean rollout/response_lengths avg_response_length mean_response_length
        mean_generation_length rollout/response_length_mean""",
    Signal.TRUNCATED: """response_length/clip_ratio completions/clipped_ratio truncation_rate rollout/truncated_ratio
        rollout/truncated rollout/truncated_rate response_clip_ratio""",
    Signal.TOKENS: "global_valid_toks",
    Signal.LOSS: """lm_loss training_loss CrossEntropyLoss loss/train/total loss/train loss_metrics/global_avg_loss
        loss/mean actor/pg_loss policy_loss pg_loss gpt_loss""",
    Signal.STEP_SECONDS: """timing_s/step timing/train/total_step_time perf/time_per_step perf/step_time step_time
        total_step_time timing/step_total iteration-time""",
}
# A key that does not carry its usual signal when the second key is logged beside it. verl's V1 trainer pads to the
# batch's longest response, so there equal lengths give a clip ratio of 1 without any truncation.
OVERRIDING_KEYS = {"response_length/clip_ratio": "training/off_policy/trajectory_spans/mean"}


def _plain(key: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", key.lower()).strip("_")


_TABLE = {
    _plain(key): (signal, rank)
    for signal in Signal
    for rank, key in enumerate([signal.value, *_ALIASES.get(signal, "").split()])
}


@lru_cache(maxsize=16384)
def lookup(key: str) -> tuple[Signal, int] | None:
    """The signal that `key` carries, and its rank among that signal's keys; the lowest rank is the one to follow."""
    plain, prefixes = _plain(key), 0
    while plain.startswith("train_"):
        plain, prefixes = plain.removeprefix("train_"), prefixes + 1
    if plain not in _TABLE:
        return None
    signal, rank = _TABLE[plain]
    # Fewer prefixes win, so the running `loss` beats the `train_loss` summary that HF Trainer adds at the end.
    return signal, 10 * rank + prefixes


def signal_for(key: str) -> Signal | None:
    """The signal that a framework logs under `key`, whatever the separator, case or `train/` prefix."""
    found = lookup(key)
    return found[0] if found else None


def get_misleading_keys(keys: Collection[str]) -> set[str]:
    """Return those of `keys` that must not be read as the signal that `lookup` gives for them."""
    return {key for key, overriding_key in OVERRIDING_KEYS.items() if key in keys and overriding_key in keys}
