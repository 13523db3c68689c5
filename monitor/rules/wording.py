"""An incident in plain words: what moved, what that suggests, and which setting to change."""

from collections.abc import Iterable
from math import isfinite

from monitor.rules.types import Evidence
from trainer_agent.protocol import Cause

_HEADLINES: dict[Cause, str] = {
    "optimization": "Unstable optimization",
    "sampler_stale": "Stale sampler",
    "sampler_numerics": "Sampler and trainer disagree",
    "logprobs_misaligned": "Misaligned logprobs",
    "reward_source": "Reward source changed",
    "no_signal": "No learning signal",
    "non_finite": "Non-finite values",
    "stalled": "Stalled",
}
_MENDABLE: dict[Cause, bool] = {
    "optimization": True,
    "sampler_stale": True,
    "non_finite": True,
    "sampler_numerics": False,
    "logprobs_misaligned": False,
    "reward_source": False,
    "no_signal": False,
    "stalled": False,
}
_ADVICE: dict[Cause, str] = {
    "optimization": "A rollback to before the onset can mend this if something changes with it: lower the learning "
    "rate, tighten gradient clipping or the upper ratio bound, or skip the data.",
    "sampler_stale": "A rollback undoes the damage, but holds only once the sampler gets the trainer's weights again. "
    "Check that each sync sends every tensor and empties the prefix cache.",
    "sampler_numerics": "A rollback alone does not mend this. Give both sides the same temperature, top-p, precision "
    "and kernels, and use truncated importance weights until they agree.",
    "logprobs_misaligned": "A rollback does not mend this. Fix how the sampler's logprobs are sliced and masked, and "
    "pass token ids rather than text from sampler to trainer.",
    "reward_source": "A rollback does not mend the source. Check the grader, the environment and the data, and mask "
    "failed samples rather than scoring them; then roll back if the run trained on wrong rewards.",
    "no_signal": "A rollback does not mend this. Check the reward function, the loss mask, the length limit and "
    "whether the prompts are all too hard or too easy.",
    "non_finite": "Skipped updates leave the weights intact. If one was applied or they recur, roll back to before the "
    "onset and skip the data; look for empty masks, unclamped ratios and float16 overflow.",
    "stalled": "A rollback cannot reach a stalled trainer. See where its stack waits, check the sampler and the other "
    "ranks, and restart it if need be.",
    "unknown": "The logged signals do not name a cause, so it is not known whether a rollback would mend this. Read "
    "some samples from after the onset, and check what changed in the data or the settings there.",
}
_SETTINGS: dict[str, dict[Cause, str]] = {
    "verl": {
        "optimization": "actor_rollout_ref.actor.optim.lr, .optim.betas, .clip_ratio_high and .ppo_epochs",
        "sampler_stale": "actor_rollout_ref.rollout.enable_prefix_caching and .load_format",
        "sampler_numerics": "actor_rollout_ref.rollout.top_p, .top_k and .dtype; "
        "algorithm.rollout_correction.rollout_is",
        "logprobs_misaligned": "the response_mask that the agent loop returns",
        "reward_source": "the custom_reward_function and its timeouts",
        "no_signal": "data.max_response_length and actor_rollout_ref.rollout.n",
        "non_finite": "actor_rollout_ref.actor.optim.lr and .clip_ratio_c",
    },
    "TRL": {
        "optimization": "learning_rate, max_grad_norm, epsilon_high, beta and num_iterations",
        "sampler_stale": "vllm_enable_sleep_mode and steps_per_generation",
        "sampler_numerics": "temperature, top_p, top_k and vllm_importance_sampling_correction",
        "logprobs_misaligned": "the chat template's BOS token, and what a custom rollout_func returns",
        "reward_source": "reward_funcs, which may return None for a sample that they cannot grade",
        "no_signal": "max_completion_length, mask_truncated_completions and num_generations",
        "non_finite": "bf16 in place of fp16, and mask_truncated_completions",
    },
    "NeMo-RL": {
        "optimization": "policy.optimizer.kwargs.lr, policy.max_grad_norm and loss_fn.ratio_clip_max",
        "sampler_stale": "policy.generation.vllm_cfg.enable_prefix_caching",
        "sampler_numerics": "policy.megatron_cfg.apply_rope_fusion and .bias_activation_fusion; "
        "loss_fn.use_importance_sampling_correction",
        "logprobs_misaligned": "grpo.seq_logprob_error_threshold, to mask such sequences meanwhile",
        "no_signal": "policy.max_total_sequence_length and grpo.num_generations_per_prompt",
    },
    "ms-swift": {
        "optimization": "--learning_rate and --max_grad_norm (with Megatron, --lr and --clip_grad); "
        "for GRPO, --epsilon_high, --beta and --num_iterations",
        "sampler_stale": "--sleep_level, --vllm_enable_prefix_caching and --steps_per_generation",
        "sampler_numerics": "--temperature, --top_p and --rollout_importance_sampling_mode",
        "reward_source": "--reward_funcs",
        "no_signal": "--max_completion_length, --overlong_filter and --num_generations",
    },
    "OpenRLHF": {
        "optimization": "--actor.adam.lr, --actor.max_norm, --actor.eps_clip_low_high and --train.max_epochs",
        "sampler_stale": "--vllm.enable_prefix_caching",
        "sampler_numerics": "--rollout.temperature and --rollout.top_p",
        "reward_source": "--reward.remote_url",
        "no_signal": "--rollout.max_new_tokens and --rollout.n_samples_per_prompt",
    },
    "Megatron": {
        "optimization": "--lr, --lr-warmup-iters, --clip-grad and --adam-beta2",
        "non_finite": "--bf16 in place of --fp16",
    },
    "Hugging Face Trainer": {
        "optimization": "learning_rate, warmup_steps, max_grad_norm and adam_beta2",
        "non_finite": "bf16 in place of fp16; logging_nan_inf_filter=False shows a non-finite loss",
    },
}
# Parts of keys that give a framework away. One that also logs another's comes before it, as ms-swift before TRL.
_FINGERPRINTS = {
    "NeMo-RL": ("gen_kl_error", "approx_entropy", "probs_ratio", "Generation KL Error"),
    "verl": ("actor/", "critic/", "actor_pg_", "critic_score"),
    "OpenRLHF": ("ppo_clip_ratio",),
    "ms-swift": ("train_speed(", "rollout_correction/"),
    "Megatron": ("lm loss",),
    "TRL": ("completions/", "completions_mean", "completion_length"),
    "Hugging Face Trainer": ("train/epoch",),
}


def framework_of(keys: Iterable[str]) -> str | None:
    """The framework that logs these keys, where they give it away."""
    names = list(keys)
    for framework, parts in _FINGERPRINTS.items():
        if any(part in name for name in names for part in parts):
            return framework
    return "Hugging Face Trainer" if {"epoch", "loss", "learning_rate"} <= set(names) else None


def number(value: float) -> str:
    # Near 1, as for a mean ratio, the later digits are the news.
    return f"{value:.4g}" if 0.9 < value < 1.1 or 1e3 <= abs(value) < 1e4 else f"{value:.3g}"


def evidence_of(
    rule: str, series: str, onset: int, step: int, text: str, baseline: float | None = None, value: float | None = None
) -> Evidence:
    baseline, value = (item if item is not None and isfinite(item) else None for item in (baseline, value))
    return Evidence(rule=rule, series=series, onset_step=onset, step=step, baseline=baseline, value=value, text=text)


def move(label: str, baseline: float, value: float) -> str:
    """Such as "entropy rose from 0.2 to 3.1 (15.5x)"."""
    text = f"{label} {'rose' if value > baseline else 'fell'} from {number(baseline)} to {number(value)}"
    return f"{text} ({number(value / baseline)}x)" if 0 < 2 * baseline <= value < 1e3 * baseline else text


def title(lead: Evidence, cause: Cause) -> str:
    if cause in _HEADLINES:
        return f"{_HEADLINES[cause]}: {lead.text}"
    # A series keeps its own spelling.
    return lead.text if lead.rule.startswith("user:") else lead.text[:1].upper() + lead.text[1:]


def explain(evidence: list[Evidence], reason: str) -> str:
    first, *rest = evidence
    sentences = [f"{'First, from' if rest else 'From'} step {first.onset_step}, {first.text}."]
    sentences += [f"From step {item.onset_step}, {item.text}." for item in rest[:4]]
    return " ".join([*sentences, reason]).strip()


def advise(cause: Cause, framework: str | None) -> str:
    settings = _SETTINGS.get(framework or "", {}).get(cause)
    return f"{_ADVICE[cause]} In {framework}, look at {settings}." if settings else _ADVICE[cause]


def mendable(cause: Cause) -> bool | None:
    return _MENDABLE.get(cause)
