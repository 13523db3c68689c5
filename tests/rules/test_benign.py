"""What healthy runs do is a warning at most."""

import math
import random

import pytest

from monitor.rules import Engine, Sample
from tests.rules.synthetic import SEEDS, after, events_of, first, kinds, ramp, rl_run, series

PASSING = [("opened", "warning"), ("resolved", "warning")]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_steady_run_is_silent(seed):
    assert events_of(rl_run(1500, seed)) == []


def test_constant_series_are_silent():
    assert events_of(series(300, noise=0, loss=2, grad_norm=1, token_mult_prob_error=1, entropy=0)) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_single_prompt_rewards(seed):
    rng = random.Random(seed)
    samples = [Sample(step, {"reward": [float(rng.random() < 0.6)]}) for step in range(2000)]
    assert first(events_of(samples), "critical") is None


@pytest.mark.parametrize("seed", SEEDS)
def test_one_rollouts_reward_logged_with_each_update(seed):
    rng = random.Random(seed)
    rewards = [rng.gauss(0.4, 0.12) for _ in range(60)]
    assert first(events_of(Sample(step, {"reward": [rewards[step // 16]]}) for step in range(960)), "critical") is None


@pytest.mark.parametrize(
    ("rule", "levels"),
    [
        ("grad_spike", {"grad_norm": lambda step: 400 if step == 60 else 0.2}),
        ("grad_rise", {"grad_norm": after(60, 0.2, 1.6)}),
        ("reward_drop", {"reward": after(60, 0.6, 0.43)}),
        ("mismatch_rise", {"mismatch__abs_mean": after(60, 0.01, 0.06)}),
        ("learning_rate_rise", {"learning_rate": after(60, 1e-6, 4e-6)}),
        ("entropy_rise", {"entropy": after(60, 0.5, 1.9)}),
        ("entropy_fall", {"entropy": after(60, 0.5, 0.02)}),
        ("length_rise", {"response_length": after(60, 400, 1600)}),
        ("length_fall", {"response_length": after(60, 400, 40)}),
        ("truncation_rise", {"truncated_fraction": after(60, 0.05, 0.8)}),
        ("clip_frequency", {"grad_clip_frequency": ramp(60, 120, 0, 0.6)}),
        ("ratio_tails", {"policy__tail_fraction": after(60, 0.001, 0.05)}),
        ("ratio_clipping", {"policy__clip_fraction": after(60, 0.005, 0.2)}),
        ("policy_kl", {"policy__kl": after(60, 0.001, 0.1)}),
    ],
)
def test_a_harmless_move_warns_once_and_becomes_the_baseline(rule, levels):
    events = events_of(rl_run(700, **levels))
    assert kinds(events) == PASSING
    assert events[0].incident.rule == rule
    assert 50 <= events[0].incident.onset_step <= 62


def test_quantisation_noise_is_numerics():
    assert events_of(rl_run(90, mismatch__abs_mean=after(60, 0.01, 0.06)))[0].incident.cause == "sampler_numerics"


@pytest.mark.parametrize(
    ("before", "since", "critical"), [(0.01, 0.12, False), (1e-6, 0.03, False), (0.005, 3.0, True), (1e-6, 0.1, True)]
)
def test_a_level_gap_is_critical_only_past_the_limit_and_far_past_any_quantisation(before, since, critical):
    events = events_of(rl_run(120, mismatch__abs_mean=after(60, before, since)))
    assert {event.incident.cause for event in events} == {"sampler_numerics"}
    incident = first(events, "critical")
    assert bool(incident) == critical
    assert not incident or 57 <= incident.onset_step <= 60 < incident.step <= 70


def test_mismatch_that_is_wrong_from_the_start():
    (event,) = events_of(rl_run(200, mismatch__abs_mean=0.12, mismatch__ratio_mean=0.896))
    assert (event.incident.severity, event.incident.cause, event.incident.step) == ("warning", "sampler_numerics", 5)
    assert "top-p" in event.incident.explanation


def test_placeholder_logprobs():
    (event,) = events_of(rl_run(50, mismatch__placeholder_fraction=0.2))
    assert (event.incident.severity, event.incident.cause) == ("warning", "logprobs_misaligned")


@pytest.mark.parametrize("interval", [2, 4, 8, 16, 20])
@pytest.mark.parametrize("healthy", [0, 0.01])
def test_ordinary_asynchronous_lag(interval, healthy):
    lag = {"sampler__lag": lambda step: (step - 1) % interval}
    samples = rl_run(500, mismatch__abs_mean=lambda step: healthy + 0.01 * ((step - 1) % interval), **lag)
    assert first(events_of(samples), "critical") is None


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_that_grow_as_learning_starts(seed):
    samples = rl_run(200, seed, grad_norm=ramp(50, 60, 0.02, 2), reward=ramp(50, 100, 0.1, 0.8))
    assert first(events_of(samples), "critical") is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "levels",
    [{"entropy": after(60, 0.2, 3)}, {"grad_norm": lambda step: 0.1 * 1.1 ** min(max(step - 50, 0), 43)}],
    ids=["entropy", "gradients"],
)
def test_a_large_rise_while_reward_holds_is_a_warning(levels, seed):
    events = events_of(rl_run(150, seed, **levels))
    assert first(events, "warning")
    assert first(events, "critical") is None


def test_gradients_that_return_to_an_earlier_level():
    samples = series(260, grad_norm=lambda step: 0.03 if 140 <= step < 200 else 3)
    assert first(events_of(samples), "critical") is None


def test_a_short_dip_in_reward():
    assert events_of(rl_run(120, reward=lambda step: 0.1 if 60 <= step < 63 else 0.6)) == []


def test_a_loss_spike_that_heals():
    samples = series(1500, noise=0.01, loss=lambda step: 3 + 4 * math.exp((1000 - step) / 15) * (step >= 1000))
    assert kinds(events_of(samples)) == PASSING


def test_a_new_data_mixture_raises_the_loss():
    assert kinds(events_of(series(1000, noise=0.01, loss=after(400, 2, 2.3), grad_norm=1))) == PASSING


def test_loss_that_creeps_up_within_each_epoch():
    samples = series(900, noise=0.02, loss=lambda step: 0.6 ** (step // 300) * (1 + 0.2 * (step % 300) / 300))
    assert first(events_of(samples[299:]), "critical") is None


def test_a_policy_loss_has_no_level():
    assert events_of(rl_run(200, loss=after(60, 0.001, 0.5))) == []


def test_warm_up_and_a_return_to_an_earlier_learning_rate():
    assert events_of(rl_run(300, learning_rate=lambda step: 1e-7 if 80 <= step < 200 else min(step, 40) * 1e-7)) == []


def test_a_solved_task():
    samples = rl_run(300, reward_zero_variance=after(60, 0.5, 1), grad_norm=after(60, 0.2, 0))
    engine = Engine()
    assert kinds(events_of(samples, engine)) == [("opened", "warning")]
    assert engine.open_incidents[0].cause == "no_signal"


def test_wrong_weights_for_a_few_steps():
    events = events_of(rl_run(120, mismatch__abs_mean=lambda step: 0.2 if 60 <= step < 63 else 0.01))
    assert kinds(events) == PASSING
    assert (events[0].incident.cause, events[0].incident.onset_step) == ("sampler_stale", 60)


@pytest.mark.parametrize(
    ("clues", "words"),
    [
        ({"mismatch__by_position__0-16": 0.01, "mismatch__by_position__1024-8192": 0.2}, "from token 1024 on"),
        ({"mismatch__tail_fraction": 0.045}, "experts"),
    ],
)
def test_the_agents_signals_narrow_a_steady_gap_down(clues, words):
    assert words in events_of(rl_run(10, mismatch__abs_mean=0.07, **clues))[0].incident.explanation


@pytest.mark.parametrize("is_v1_trainer", [False, True])
def test_equal_lengths_in_verls_v1_trainer_are_not_truncation(is_v1_trainer):
    v1_keys = {"training/off_policy/trajectory_spans/mean": 1} if is_v1_trainer else {}
    samples = rl_run(120, **{"response_length/clip_ratio": after(60, 0.02, 1)}, **v1_keys)
    rules = {event.incident.rule for event in events_of(samples)}
    assert rules == (set() if is_v1_trainer else {"truncation_rise"})
