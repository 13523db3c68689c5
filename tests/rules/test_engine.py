import math
import random

import msgpack
import pytest

from monitor.rules import Engine, RuleSet, Sample, baseline_band, signal_for
from tests.rules.synthetic import after, events_of, first, kinds, rl_run, series
from trainer_agent.protocol import Signal

USER_RULES = RuleSet.parse(
    {
        "rules": {
            "high": {"series": "reward", "above": 2},
            "spike": {"series": "entropy", "kind": "spike", "factor": 3},
            "drift": {"series": "loss", "kind": "drift", "by": 1, "severity": "critical"},
        }
    }
)


def restored(engine, rules=None):
    copy = Engine(rules or engine.rules)
    copy.load_state_dict(msgpack.unpackb(msgpack.packb(engine.state_dict(), strict_types=True)))
    return copy


def wild_run(seed, steps):
    """Some of the signals, jumping, drifting, vanishing and overflowing at random."""
    rng = random.Random(seed)
    main = [Signal.REWARD, Signal.LOSS, Signal.GRAD_NORM, Signal.ENTROPY, Signal.MISMATCH_ABS_MEAN]
    names = rng.sample([signal.value for signal in Signal], 12) + [signal.value for signal in rng.sample(main, 3)]
    levels, slopes, step = dict.fromkeys(names, 1.0), dict.fromkeys(names, 1.0), 0
    odd, change, noise = rng.choice([0, 0.002, 0.1]), rng.choice([0.003, 0.03]), rng.choice([0, 0.05, 0.5])
    for _ in range(steps):
        step += rng.choice([0, 1, 1, 1, 1, 10])
        values = {}
        for name in names:
            if rng.random() < change:
                levels[name], slopes[name] = rng.choice([0, -1, 0.01, 1, 1, 100]), rng.choice([1, 1, 0.98, 1.02])
            levels[name] *= slopes[name]
            values[name] = [levels[name] * math.exp(rng.gauss(0, noise)) for _ in range(rng.choice([0, 1, 1, 1, 3]))]
            if rng.random() < odd:
                values[name].append(rng.choice([math.nan, math.inf, -math.inf, 1e308, -1e308, 5e-324, 0.0]))
        yield Sample(step, values, time=float(step))


@pytest.mark.parametrize("seed", range(12))
def test_any_input_gives_orderly_events_wherever_the_state_is_restored(seed):
    steady, restarted, still_open, seen = Engine(USER_RULES), Engine(USER_RULES), set(), set()
    for index, sample in enumerate(wild_run(seed, 700)):
        events = steady.feed(sample)
        assert restarted.feed(Sample(sample.step, dict(reversed(sample.values.items())), sample.time)) == events
        if events or index % 7 == 0:
            restarted = restored(restarted)
        for event in events:
            incident = event.incident
            assert incident.onset_step <= sample.step
            assert incident.key not in seen if event.kind == "opened" else incident.key in still_open
            seen.add(incident.key)
            (still_open.remove if event.kind == "resolved" else still_open.add)(incident.key)
    assert seen
    assert still_open == {incident.key for incident in steady.open_incidents}
    assert restarted.state_dict() == steady.state_dict()


def test_a_value_that_overflows_when_converted():
    samples = series(60, noise=0, mismatch__prob_gap=after(30, 0.001, 1e308))
    assert events_of(samples)[0].incident.rule == "mismatch_rise"


def test_state_stays_small():
    engine = Engine()
    events_of(rl_run(20_000), engine)
    assert len(msgpack.packb(engine.state_dict())) < 25_000


def test_a_saved_state_and_events_are_copies():
    engine = Engine()
    samples = series(100, loss=after(50, 3, 10))
    events_of(samples[:40], engine)
    state = engine.state_dict()
    packed = msgpack.packb(state)
    events_of(samples[40:], engine)[-1].incident.evidence.clear()
    assert engine.open_incidents[0].evidence
    engine.load_state_dict(state)
    events_of(samples[40:], engine)
    assert msgpack.packb(state) == packed


@pytest.mark.parametrize("state", [{}, {"version": -1}, {**Engine().state_dict(), "run": 3}])
def test_an_unusable_state_is_refused(state):
    with pytest.raises(ValueError, match=r"version|validation"):
        Engine().load_state_dict(state)


def test_a_rollback_to_a_lower_learning_rate_raises_nothing():
    engine = Engine()
    events_of(rl_run(50), engine)
    attempt = rl_run(300, seed=1, learning_rate=lambda step: 2.5e-7 if step < 150 else 1e-6)[50:]
    assert events_of(attempt, restored(engine)) == []


def test_a_step_in_several_samples():
    samples = rl_run(90, reward=after(60, 0.6, 0))
    parts = [Sample(sample.step, {name: values}) for sample in samples for name, values in sample.values.items()]
    assert first(events_of(parts), "critical") == first(events_of(samples), "critical")


@pytest.mark.parametrize(
    ("key", "signal"),
    [
        ("actor/grad_norm", Signal.GRAD_NORM),
        ("Train/Grad-Norm", Signal.GRAD_NORM),
        ("grad norm", Signal.GRAD_NORM),
        ("critic_score_mean", Signal.REWARD),
        ("train/gen_kl_error", Signal.MISMATCH_K3),
        ("train/train_rollout_logprob_abs_diff", Signal.MISMATCH_ABS_MEAN),
        ("response_length/clip_ratio", Signal.TRUNCATED),
        ("lm loss", Signal.LOSS),
        ("rollout_correction/k3_kl", Signal.MISMATCH_K3),
        ("train/rollout_correction/kl", Signal.MISMATCH_K1),
        ("rollout/truncated_rate", Signal.TRUNCATED),
        ("train/gpt_loss", Signal.LOSS),
        ("grad-norm vs samples", None),
        ("critic/grad_norm", None),
        ("eval_loss", None),
        ("kl", None),
    ],
)
def test_keys(key, signal):
    assert signal_for(key) is signal


def test_every_signal_answers_to_its_own_name():
    assert [signal_for(signal.value) for signal in Signal] == list(Signal)


def test_coverage_and_the_choice_between_keys():
    engine = Engine(USER_RULES.with_keys({"gn": "grad_norm"}))
    events_of(series(9, critic__rewards__mean=1, critic__score__mean=1, gn=1, actor__grad_norm=1, other=1), engine)
    coverage = engine.coverage()
    assert coverage.recognised == {"critic/score/mean": "reward", "gn": "grad_norm"}
    assert coverage.framework == "verl"
    assert {"entropy_rise", "user:spike"} <= coverage.lacking.keys()
    assert not {"reward_drop", "user:high"} & coverage.lacking.keys()


def test_a_key_that_appears_once_neither_steals_nor_blocks_a_signal():
    samples = series(150, critic__score__mean=after(100, 0.6, 0))
    samples.insert(90, Sample(90, {"reward": [5.0]}))
    assert ("opened", "critical") in kinds(events_of([Sample(0, {"reward": [0.1]}), *samples]))


def test_the_band_stays_put_during_an_excursion():
    values = [sample.values["grad_norm"][0] for sample in series(80, grad_norm=after(60, 1, 50))]
    lows, highs = baseline_band("actor/grad_norm", range(80), [math.nan, *values[1:]])
    assert lows[0] is highs[0] is None
    assert 0.7 < lows[-1] < 1 < highs[-1] < 1.4
