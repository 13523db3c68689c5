"""Failures become critical in time, with a cause and an onset that a rollback can use."""

import math

import pytest

from monitor.rules import Engine
from tests.rules.synthetic import SEEDS, after, events_of, first, kinds, ramp, rl_run, series


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make", [series, rl_run])
@pytest.mark.parametrize("norm", [after(40, 0.2, 20), lambda step: 0.2 * 1.6 ** min(max(step - 39, 0), 11)])
def test_gradient_norm_goes_from_a_fifth_to_tens(make, norm, seed):
    incident = first(events_of(make(120, seed, grad_norm=norm)), "critical")
    assert incident.cause == "optimization"
    assert incident.step <= 60
    assert 34 <= incident.onset_step <= 40


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("others", [{}, {"grad_norm": after(650, 2, 40_000)}])
def test_fine_tuning_loss_goes_from_three_to_ten(others, seed):
    incident = first(events_of(series(800, seed, loss=ramp(650, 660, 3, 10), **others)), "critical")
    assert incident.cause == "optimization"
    assert incident.step <= 680
    assert 640 <= incident.onset_step <= 651


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("base", [1.0, 1.01, 1.02])
def test_probability_error_creeps_past_its_limit(base, seed):
    error = ramp(200, 800, base, 1.12)
    events = events_of(series(800, seed, noise=0.1, token_mult_prob_error=error))
    warning, critical = first(events, "warning"), first(events, "critical")
    assert error(warning.step) < 1.05
    assert error(critical.step) < 1.08
    assert 160 <= critical.onset_step <= 215
    assert critical.key == warning.key


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("healthy", [0, 1e-7, 0.004])
@pytest.mark.parametrize("power", [0.5, 1])
def test_stale_sampler_shows_in_mismatch_alone(healthy, power, seed):
    samples = series(120, seed, 0.2, mismatch__abs_mean=lambda step: healthy + 0.02 * max(0, step - 50) ** power)
    incident = first(events_of(samples), "critical")
    assert incident.cause == "sampler_stale"
    assert incident.step <= 75
    assert 44 <= incident.onset_step <= 50


def test_growing_lag_names_the_stale_sampler_sooner():
    levels = {"mismatch__abs_mean": lambda step: 0.01 + 0.03 * max(0, step - 50)}
    alone = first(events_of(rl_run(90, **levels)), "critical")
    with_lag = first(events_of(rl_run(90, sampler__lag=lambda step: max(0, step - 50), **levels)), "critical")
    assert with_lag.cause == "sampler_stale"
    assert with_lag.step < alone.step
    assert "sampler_lag" in [item.rule for item in with_lag.evidence]


def test_sampler_that_was_never_synced():
    incident = first(events_of(rl_run(60, mismatch__abs_mean=lambda step: 0.01 * step)), "critical")
    assert (incident.cause, incident.onset_step) == ("sampler_stale", 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_learning_rate_jump_is_named_first(seed):
    events = events_of(rl_run(90, seed, learning_rate=after(60, 1e-6, 3e-5), reward=ramp(60, 63, 0.6, 0.02)))
    incident = first(events, "critical")
    assert kinds(events) == [("opened", "warning"), ("escalated", "critical")]
    assert (incident.cause, incident.mendable) == ("optimization", True)
    assert incident.step <= 70
    assert 55 <= incident.onset_step <= 60
    assert "learning rate rose from 1e-06 to 3e-05" in incident.explanation


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("drift", "earliest", "latest"), [(1.02, 100, 100), (1.12, 60, 90)], ids=["slight", "plain"])
def test_a_learning_rate_ramp_dates_a_failure_unless_that_had_begun(drift, earliest, latest, seed):
    def rate(step):
        return 1e-6 * 1.1 ** max(step - 99, 0)

    def kl(step):
        return 0.005 * drift ** min(max(step - 80, 0), 20) * (rate(step) / 1e-6) ** 2

    run = rl_run(140, seed, learning_rate=rate, policy__kl_k3=kl, reward=ramp(118, 124, 0.6, 0.02))
    incident = first(events_of(run), "critical")
    assert "policy_kl" in [item.rule for item in incident.evidence]
    assert earliest <= incident.onset_step <= latest


@pytest.mark.parametrize("seed", SEEDS)
def test_dead_grader(seed):
    incident = first(events_of(rl_run(90, seed, reward=after(60, 0.6, 0), grad_norm=after(60, 0.2, 0))), "critical")
    assert (incident.cause, incident.mendable) == ("reward_source", False)
    assert 56 <= incident.onset_step <= 60


def test_reward_that_decays_with_no_other_sign_has_no_known_cause():
    incident = first(events_of(rl_run(400, reward=ramp(100, 300, 0.6, 0))), "critical")
    assert (incident.cause, incident.mendable) == ("unknown", None)
    assert 70 <= incident.onset_step <= 120


def test_negative_rewards_collapse_too():
    assert first(events_of(rl_run(90, reward=after(60, -0.5, -1))), "critical").rule == "reward_drop"


def test_collapse_in_the_first_steps():
    assert first(events_of(series(30, reward=after(4, 0.9, 0))), "critical").step <= 15


def test_a_milder_drop_is_critical_only_with_another_sign():
    drop = {"reward": after(60, 0.6, 0.41)}
    assert first(events_of(rl_run(120, **drop)), "critical") is None
    assert first(events_of(rl_run(120, entropy=after(60, 0.5, 1.2), **drop)), "critical").cause == "optimization"


def test_entropy_explosion():
    incident = first(events_of(rl_run(100, entropy=ramp(60, 66, 0.5, 9))), "critical")
    assert (incident.rule, incident.cause) == ("entropy_rise", "optimization")


@pytest.mark.parametrize("seed", SEEDS)
def test_entropy_that_explodes_in_the_first_steps(seed):
    incident = first(events_of(rl_run(40, seed, entropy=ramp(3, 6, 1, 6), reward=0)), "critical")
    assert (incident.rule, incident.cause) == ("entropy_rise", "optimization")
    assert incident.onset_step <= 3
    assert incident.step <= 15


def test_rambling_is_critical_where_no_reward_vouches_for_it():
    assert first(events_of(series(100, entropy=after(60, 0.2, 3))), "critical").rule == "entropy_rise"


def test_logprobs_shifted_by_one_token():
    gaps = {"mismatch__abs_mean": after(30, 0.01, 2), "mismatch__abs_mean_shifted": after(30, 2, 0.01)}
    events = events_of(rl_run(60, **gaps))
    assert {event.incident.cause for event in events} == {"logprobs_misaligned"}
    assert first(events, "critical").step == 32


@pytest.mark.parametrize(
    "levels", [{"tokens": after(30, 900, 0)}, {"reward": 0, "truncated_fraction": 1}, {"reward": 0}], ids=",".join
)
def test_no_learning_signal(levels):
    incident = first(events_of(rl_run(120, grad_norm=after(30, 0.2, 0), **levels)), "critical")
    assert (incident.cause, incident.onset_step) == ("no_signal", 30)


@pytest.mark.parametrize(
    "levels",
    [{"reward": after(60, 0.6, 0.1)}, {"grad_norm": after(60, 0.2, 40)}, {"loss": after(60, 3, 10)}],
    ids=",".join,
)
def test_damage_never_becomes_the_baseline(levels):
    engine = Engine()
    events = events_of(series(5000, **levels), engine)
    assert [incident.severity for incident in engine.open_incidents] == ["critical"]
    assert len(events) <= 4


def test_critical_resolves_on_recovery_and_a_repeat_is_caught_afresh():
    events = events_of(rl_run(260, reward=lambda step: 0.05 if 60 <= step < 90 or step >= 200 else 0.6))
    critical = [event for event in events if event.incident.severity == "critical" and event.kind != "updated"]
    assert [event.kind == "resolved" for event in critical] == [False, True, False]
    assert 90 < critical[1].incident.resolved_step < 110
    assert critical[0].incident.key != critical[2].incident.key
    assert 195 <= critical[2].incident.onset_step <= 200


def test_the_layer_and_the_frameworks_setting_are_named():
    layers = {f"grad_norm__by_layer__layers.{index}": 0.1 for index in range(4)}
    layers["grad_norm__by_layer__lm_head"] = after(40, 0.1, 30)
    incident = first(events_of(series(70, actor__grad_norm=after(40, 0.2, 30), **layers)), "critical")
    assert "lm_head" in incident.title
    assert "actor_rollout_ref.actor.optim.lr" in incident.advice
    rise = next(item for item in incident.evidence if item.rule == "grad_rise")
    assert rise.series == "actor/grad_norm"
    assert math.isclose(rise.baseline, 0.2, rel_tol=0.1)
    assert math.isclose(rise.value, 30, rel_tol=0.1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_reward_that_stopped_rising_excuses_no_explosion(seed):
    samples = rl_run(80, seed, grad_norm=after(40, 0.2, 30), reward=ramp(1, 40, 0.2, 0.5))
    assert first(events_of(samples), "critical").step <= 60


def test_a_reward_that_is_logged_every_tenth_step():
    samples = rl_run(300, reward=after(200, 0.6, 0.1))
    for sample in samples:
        if sample.step % 10:
            del sample.values["reward"]
    assert first(events_of(samples), "critical").step <= 230


def test_a_loss_that_is_logged_as_zero_in_place_of_nan():
    incident = first(events_of(series(60, loss=after(40, 2, 0))), "critical")
    assert (incident.cause, incident.onset_step) == ("non_finite", 39)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_noisy_loss_that_triples(seed):
    assert first(events_of(series(800, seed, noise=0.25, loss=after(650, 3, 10))), "critical").step <= 700


def test_a_small_step_in_a_loss_that_had_begun_to_creep_up():
    creep = ramp(600, 1000, 1.8, 1.87)
    samples = series(1200, noise=0.005, loss=lambda step: creep(step) + 0.15 * (step >= 1000))
    assert first(events_of(samples), "critical").onset_step <= 1000


def test_a_gross_and_growing_gap_is_critical_within_five_steps():
    samples = series(70, mismatch__abs_mean=lambda step: 1e-7 + 0.05 * max(0, step - 49))
    assert first(events_of(samples), "critical").step == 54


def test_groups_without_variance_confirm_a_dead_grader_sooner():
    samples = rl_run(90, reward=after(60, 0.6, 0), reward_zero_variance=after(60, 0.3, 1))
    incident = first(events_of(samples), "critical")
    assert (incident.cause, incident.step) == ("reward_source", 64)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_model_that_relearns_after_a_learning_rate_jump_is_still_damaged(seed):
    def get_loss(step):
        return 2.2 if step < 42 else 4 + 8 * 0.93 ** (step - 42)

    samples = series(70, seed, noise=0.05, loss=get_loss)
    assert first(events_of(samples), "critical") is None
    for sample in samples:
        sample.values["learning_rate"] = [0.001 if sample.step < 41 else 0.5]
    incident = first(events_of(samples), "critical")
    assert incident.onset_step <= 42
    assert incident.step <= 55
