import random

import pytest

from monitor.rules import Engine, Sample
from tests.rules.synthetic import SEEDS, after, events_of, first, kinds, ramp, rl_run

RISING = ramp(100, 140, 0.4, 0.95)


def evaluated(seed, score, reward, problems=500):
    """A run of 300 steps that is evaluated at every tenth."""
    rng = random.Random(seed)
    for sample in rl_run(300, seed, reward=reward):
        if sample.step % 10 == 0:
            solved = sum(rng.random() < score(sample.step) for _ in range(problems))
            sample = Sample(sample.step, {**sample.values, "eval/score": [solved / problems]})
        yield sample


@pytest.mark.parametrize("seed", SEEDS)
def test_a_score_that_collapses_while_reward_rises_is_critical_and_dated_before_the_fall(seed):
    incident = first(events_of(evaluated(seed, ramp(100, 130, 0.5, 0.05), RISING)), "critical")
    assert (incident.rule, incident.cause) == ("eval_drop", "reward_source")
    assert 50 < incident.onset_step <= 101 < incident.step <= 150


@pytest.mark.parametrize(
    ("score", "reward"),
    [(after(100, 0.5, 0), RISING), (ramp(100, 130, 0.5, 0.05), 0.6), (ramp(100, 130, 0.5, 0.3), RISING)],
    ids=["a broken evaluator", "reward holds", "a modest fall"],
)
def test_anything_less_is_only_a_warning(score, reward):
    for seed in SEEDS:
        assert kinds(events_of(evaluated(seed, score, reward)))[:1] == [("opened", "warning")]
        assert first(events_of(evaluated(seed, score, reward)), "critical") is None


def test_one_bad_evaluation_or_a_small_test_set_stops_nothing():
    for seed in SEEDS:
        assert events_of(evaluated(seed, lambda step: 0.01 if step == 150 else 0.5, RISING)) == []
        assert first(events_of(evaluated(seed, lambda step: 0.15, RISING, problems=30)), "critical") is None


def test_it_resolves_when_the_score_is_back_and_survives_a_restart_in_the_fall():
    samples = list(evaluated(0, lambda step: 0.05 if 110 < step < 200 else 0.5, RISING))
    before, restarted = Engine(), Engine()
    events = events_of(samples[:125], before)
    restarted.load_state_dict(before.state_dict())
    events += events_of(samples[125:], restarted)
    assert events == events_of(samples)
    assert kinds(events) == [("opened", "warning"), ("escalated", "critical"), ("resolved", "critical")]
