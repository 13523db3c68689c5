from monitor.rules import Engine, RuleSet, Sample
from tests.rules.synthetic import kinds
from trainer_agent.protocol import Heartbeat


def running(seconds, rules=None):
    engine, time = Engine(rules), 0
    for step, duration in enumerate(seconds, 1):
        time += duration
        engine.feed(Sample(step, {"loss": [1]}, time))
    return engine


def beat(engine, idle, silent=False, **fields):
    return engine.feed(Sample(20, heartbeat=Heartbeat(idle_seconds=idle, **fields), silent=silent))


def test_a_stall_warns_escalates_and_ends_with_a_step():
    engine = running([10] * 20)
    events = beat(engine, 200, phase="rollout", stack="in wait") + beat(engine, 300) + beat(engine, 2000)
    events += engine.feed(Sample(21, {"loss": [1]}, 2300))
    assert kinds(events) == [("opened", "warning"), ("escalated", "critical"), ("resolved", "critical")]
    incident = events[0].incident
    assert (incident.cause, incident.stack, incident.onset_step) == ("stalled", "in wait", 21)
    assert "rollout" in incident.title


def test_a_heartbeat_without_an_event_changes_nothing():
    engine = running([10] * 20, RuleSet(builtin={"stall": "warning"}))
    for quiet, loud in [(50, 200), (9000, None)]:
        before = engine.state_dict()
        assert beat(engine, quiet) == []
        assert engine.state_dict() == before
        assert loud is None or beat(engine, loud)


def test_limits_follow_the_runs_own_steps():
    engine = running([900] * 20)
    assert beat(engine, 2500) == []
    assert kinds(beat(engine, 5000)) == [("opened", "warning")]


def test_evaluations_and_saves_get_time():
    assert kinds(beat(running([10] * 20), 7200, phase="eval")) == [("opened", "warning")]
    assert beat(running([10] * 20), 600, stack='File "t.py", line 3, in save_model') == []
    assert beat(running(([10] * 9 + [1500]) * 2), 2000) == []


def test_one_pause_does_not_blind_the_rule():
    assert beat(running([10] * 5 + [40_000] + [10] * 14), 200)


def test_silence_ends_when_the_trainer_is_heard():
    engine = running([10] * 20)
    assert "nothing has been heard" in beat(engine, 200, silent=True)[0].incident.title
    assert kinds(beat(engine, 3)) == [("resolved", "warning")]
