import pytest

from monitor.control.policy import Rates, decide
from monitor.store.tables import Checkpoint, Command, Incident, Run

ALL = ["resync", "skip_data", "reseed", "scale_lr"]


def decision(cause, mode="recover", remedies=ALL, earlier=(), target=40, lr_rise=1.0, steerable=True, rule=""):
    run = Run(step=60, steerable=steerable, remedies=remedies, max_rollbacks=3)
    commands = [Command(action="rollback", applied=True, incident_id=1, cause=c, from_step=step) for c, step in earlier]
    checkpoint = target and Checkpoint(step=target)
    incident = Incident(cause=cause, rule=rule, onset_step=55)
    return decide(mode, run, incident, checkpoint, commands, Rates(0.125, 0.125 * lr_rise))


@pytest.mark.parametrize(
    ("cause", "options", "remedies"),
    [
        ("sampler_stale", {}, ["resync"]),
        ("optimization", {}, ["skip_data", "reseed", "scale_lr"]),
        ("optimization", {"remedies": ["resync", "reseed"]}, ["reseed"]),
        ("non_finite", {}, ["skip_data", "reseed"]),
        ("non_finite", {"earlier": [("non_finite", 58)]}, ["skip_data", "reseed", "scale_lr"]),
        ("optimization", {"remedies": [*ALL, "cap_lr"]}, ["skip_data", "reseed", "scale_lr"]),
        # A rate that rose is undone first. Data is given up only if that is not on offer, or was not enough.
        ("optimization", {"remedies": [*ALL, "cap_lr"], "lr_rise": 8}, ["cap_lr"]),
        ("non_finite", {"remedies": [*ALL, "cap_lr"], "lr_rise": 8}, ["cap_lr"]),
        ("optimization", {"lr_rise": 8}, ["scale_lr"]),
        ("optimization", {"remedies": ["skip_data"], "lr_rise": 8}, ["skip_data"]),
        ("optimization", {"lr_rise": 8, "earlier": [("optimization", 58)]}, ["skip_data", "reseed", "scale_lr"]),
        ("reward_source", {"rule": "eval_drop"}, ["skip_data"]),
        # Long enough ago to be a new fault.
        ("sampler_stale", {"earlier": [("sampler_stale", 2)]}, ["resync"]),
    ],
)
def test_the_cause_picks_among_the_remedies_on_offer(cause, options, remedies):
    found = decision(cause, **options)
    assert (found.action, found.remedies.names()) == ("rollback", remedies)


@pytest.mark.parametrize(
    ("cause", "options", "reason"),
    [
        ("optimization", {"mode": "pause"}, "set to pause"),
        ("optimization", {"target": None}, "no healthy checkpoint"),
        ("optimization", {"remedies": ["resync"]}, "would replay"),
        ("optimization", {"earlier": [("unknown", 1)] * 3}, "budget"),
        ("sampler_stale", {"earlier": [("sampler_stale", 58)]}, "came back"),
        ("reward_source", {"rule": "reward_drop"}, "cannot mend"),
        ("reward_source", {"rule": "eval_drop", "earlier": [("reward_source", 2)]}, "came back on other data"),
        ("reward_source", {"rule": "eval_drop", "remedies": ["resync", "reseed"]}, "offers no skip_data"),
        ("no_signal", {}, "cannot mend"),
    ],
)
def test_it_pauses_where_a_rollback_would_not_help(cause, options, reason):
    found = decision(cause, **options)
    assert found.action == "pause"
    assert reason in found.reason


def test_it_only_alerts_when_it_may_not_or_cannot_act():
    assert decision("optimization", mode="alert").action is None
    assert decision("optimization", steerable=False).action is None
    assert decision("stalled").action is None


@pytest.mark.parametrize(("rise", "factor"), [(0.5, 0.5), (1, 0.5), (10, 0.1), (1e6, 0.02)])
def test_the_learning_rate_goes_back_to_what_was_safe(rise, factor):
    assert decision("optimization", lr_rise=rise).remedies.scale_lr == factor
