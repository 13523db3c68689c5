from math import inf, nan

import pytest

from monitor.rules import Sample
from tests.rules.synthetic import events_of, first, kinds


def updates(bad_steps, skipped=1.0, split=False):
    """Steps of three updates, of which the second is not finite on `bad_steps`."""
    for step in range(1, 61):
        bad = step in bad_steps
        values = {"grad_norm": [1, nan if bad else 1, 1], "update_skipped": [0, skipped if bad else 0, 0]}
        yield from [Sample(step, {name: part}) for name, part in values.items()] if split else [Sample(step, values)]


@pytest.mark.parametrize("split", [False, True])
def test_one_skipped_update_is_a_passing_warning(split):
    events = events_of(updates({30}, split=split))
    assert kinds(events) == [("opened", "warning"), ("resolved", "warning")]
    assert (events[0].incident.cause, events[0].incident.onset_step) == ("non_finite", 30)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("steps", [(30, 31, 32), (30, 33, 36, 39)])
def test_repeated_skips_are_critical(steps, split):
    incident = first(events_of(updates(steps, split=split)), "critical")
    assert (incident.cause, incident.step, incident.onset_step) == ("non_finite", steps[-1], 29)


@pytest.mark.parametrize("split", [False, True])
def test_an_applied_update_is_critical_at_once(split):
    incident = first(events_of(updates({30}, skipped=0, split=split)), "critical")
    assert (incident.step, incident.onset_step) == (30, 30)


def test_a_loss_scaler_may_skip_its_first_updates_but_not_all():
    assert first(events_of(updates(range(1, 9))), "critical") is None
    assert first(events_of(updates(range(1, 61))), "critical").step == 15


@pytest.mark.parametrize("key", ["loss", "actor/grad_norm"])
def test_a_log_that_stays_non_finite(key):
    events = events_of(Sample(step, {key: [inf if step >= 30 else 1]}) for step in range(60))
    assert kinds(events) == [("opened", "warning"), ("escalated", "critical")]


def test_a_log_with_a_non_finite_norm_now_and_then():
    samples = (Sample(step, {"grad_norm": [1 if step % 4 else nan]}) for step in range(1, 200))
    assert first(events_of(samples), "critical") is None


@pytest.mark.parametrize("key", ["policy/kl", "loss", "entropy"])
def test_a_side_metric_only_warns(key):
    (event,) = events_of(Sample(step, {"grad_norm": [1], key: [nan if step >= 30 else 0.1]}) for step in range(200))
    assert (event.incident.severity, event.incident.evidence[0].series) == ("warning", key)


def test_a_spike_in_one_update_of_many_is_seen():
    samples = (Sample(step, {"grad_norm": [1] * 15 + [60 if step == 30 else 1]}) for step in range(35))
    assert [event.incident.evidence[0].value for event in events_of(samples)] == [60]
