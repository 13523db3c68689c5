"""Users' rules, the file that holds them, and the runbooks."""

from pathlib import Path
from typing import get_args

import pytest

from monitor.rules import Engine, RulesError, RuleSet, load_rules, runbook_path, runbook_text
from monitor.rules.config import BuiltinRule
from tests.rules.synthetic import after, events_of, first, kinds, ramp, series
from trainer_agent.protocol import Cause

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/rules.toml"


def engine_with(**rule):
    return Engine(RuleSet.parse({"rules": {"mine": {"series": "x", **rule}}}))


def reloaded(engine, other):
    other.load_state_dict(engine.state_dict())
    return other


def test_threshold_with_a_hold_and_an_action():
    errors = series(60, env__error_rate=lambda step: 0.5 if step in (10, 11) or 30 <= step < 40 else 0.01)
    events = events_of(errors, Engine(load_rules(EXAMPLE)))
    assert kinds(events) == [("opened", "critical"), ("resolved", "critical")]
    incident = events[0].incident
    assert (incident.rule, incident.onset_step, incident.step) == ("user:grader_errors", 30, 32)
    assert (incident.action, incident.cause) == ("pause", "reward_source")
    assert incident.advice == "Check the sandbox pool before resuming."


def test_a_rule_on_a_signal_sees_any_frameworks_key():
    (event,) = events_of(series(5, actor__grad_norm=1), engine_with(series="grad_norm", below=2))
    assert event.incident.evidence[0].series == "actor/grad_norm"


@pytest.mark.parametrize(("rule", "value"), [({"factor": 4}, 5), ({"by": 3, "direction": "down"}, -4)])
def test_spike(rule, value):
    events = events_of(series(60, x=lambda step: value if step == 30 else 1), engine_with(kind="spike", **rule))
    assert kinds(events) == [("opened", "warning"), ("resolved", "warning")]
    assert events[0].incident.step == 30


@pytest.mark.parametrize(("rule", "end"), [({"factor": 2}, 4), ({"by": 0.4, "direction": "down"}, 0.2)])
def test_slow_drift(rule, end):
    incident = events_of(series(1200, x=ramp(400, 1200, 1, end)), engine_with(kind="drift", **rule))[0].incident
    assert 330 <= incident.onset_step <= 440
    assert incident.step < 1000


def test_builtin_rules_can_be_capped_or_turned_off():
    samples = series(120, loss=after(60, 3, 10))
    assert kinds(events_of(samples, Engine(RuleSet(builtin={"loss_rise": "warning"})))) == [("opened", "warning")]
    assert events_of(samples, Engine(RuleSet(builtin={"loss_rise": "off"}))) == []


def test_a_rule_that_is_off_corroborates_nothing():
    samples = series(120, reward=after(60, 0.6, 0.42), entropy=after(60, 0.5, 1.2))
    assert first(events_of(samples), "critical")
    assert not first(events_of(samples, Engine(RuleSet(builtin={"entropy_rise": "off"}))), "critical")


def test_a_reload_keeps_baselines_and_unchanged_rules():
    samples, engine = series(90, loss=after(60, 3, 10), x=5), engine_with(above=1)
    events_of(samples[:58], engine)
    assert kinds(events_of(samples[58:59], reloaded(engine, engine_with(above=1)))) == []
    events = events_of(samples[58:], reloaded(engine, Engine()))
    assert (events[0].kind, events[0].incident.rule) == ("resolved", "user:mine")
    assert first(events, "critical").rule == "loss_rise"


def test_a_reload_that_turns_a_rule_off_resolves_its_incident():
    samples, engine = series(90, loss=after(60, 3, 10)), Engine()
    events_of(samples[:-1], engine)
    quiet = reloaded(engine, Engine(RuleSet(builtin={"loss_rise": "off"})))
    assert kinds(events_of(samples[-1:], quiet)) == [("resolved", "critical")]


def test_overrides_apply_by_run_name_and_then_from_the_trainer():
    rules = load_rules(EXAMPLE)
    assert rules.for_run("other").rules["grader_errors"].above == 0.2
    own = rules.for_run("curriculum-7b", {"rules": {"grader_errors": {"for_steps": 9}}})
    assert (own.rules["grader_errors"].above, own.rules["grader_errors"].for_steps) == (0.4, 9)
    assert own.builtin == {"entropy_fall": "off", "reward_drop": "warning"}
    with pytest.raises(RulesError, match=r"builtin\.nonsense"):
        rules.for_run("other", {"builtin": {"nonsense": "off"}})
    with pytest.raises(RulesError, match=r"keys\.gn"):
        rules.with_keys({"gn": "nonsense"})


def test_every_problem_is_reported_at_once(tmp_path):
    path = tmp_path / "rules.toml"
    path.write_text(
        '[rules.a]\nseries = "x"\nabve = 1\n[rules.b]\nseries = "x"\nkind = "spike"\naction = "pause"\n'
        '[rules.c]\nseries = "x"\nabove = nan\n[runs."x-*".stall]\nwarning_seconds = -1\n'
    )
    with pytest.raises(RulesError) as error:
        load_rules(path)
    expected = [
        "rules.toml",
        "rules.a.abve: unknown",
        "exactly one of",
        "needs severity",
        "rules.c.above",
        '"x-*".stall',
    ]
    assert [part for part in expected if part not in str(error.value)] == []


@pytest.mark.parametrize(
    ("content", "message"), [(None, "cannot read"), (b"[rules", "not valid TOML"), ("#".encode("utf-16"), "UTF-8")]
)
def test_unreadable_files(tmp_path, content, message):
    path = tmp_path / "rules.toml"
    if content:
        path.write_bytes(content)
    with pytest.raises(RulesError, match=message):
        load_rules(path)


def test_a_file_saved_on_windows(tmp_path):
    path = tmp_path / "rules.toml"
    path.write_text(EXAMPLE.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_rules(path) == load_rules(EXAMPLE)


@pytest.mark.parametrize("cause", get_args(Cause))
def test_each_cause_has_a_runbook(cause):
    assert runbook_text(cause) == (ROOT / runbook_path(cause)).read_text()
    assert "rollback" in runbook_text(cause)


def test_a_runbook_name_is_no_path():
    with pytest.raises(ValueError, match="unknown cause"):
        runbook_text("../rules")


def test_the_manual_lists_every_builtin_rule():
    manual = (ROOT / "docs/rules.md").read_text()
    assert [rule for rule in get_args(BuiltinRule) if f"`{rule}`" not in manual] == []
