"""The collector's side of the loop, batch by batch."""

import math
import random
import time

import pytest

from tests.support import Live, Sender, setup_record, step_record, wait_for

LOSS_RULE = '[rules.high]\nkind = "threshold"\nseries = "x"\nabove = {}\nseverity = "critical"\n'


def values(step, factor=1.0):
    rng = random.Random(step)
    return {"grad_norm": [factor * rng.uniform(0.18, 0.22) for _ in range(2)], "mismatch/abs_mean": 0.01}


def steps(sender, first, last, factor=1.0):
    records = []
    for step in range(first, last + 1):
        records.append(step_record(step, values(step, factor)))
        if step % 10 == 0:
            records.append(sender.checkpoint(step))
    return records


def healthy_run(collector, last=38, run_id="run", **setup):
    sender = Sender(collector, run_id)
    sender.send(setup_record(**setup), sender.checkpoint(0, "start"), *steps(sender, 1, last))
    return sender


def obey(collector, sender, order):
    step = int(order.checkpoint_id.split("-")[1])
    new = Sender(
        collector, branch_step=step, parent_id=sender.attempt_id, checkpoint_id=order.checkpoint_id, command_id=order.id
    )
    new.send(setup_record(), {"type": "command", "id": order.id, "outcome": "applied"})
    return new


def states(collector):
    return [(each["action"], each["state"]) for each in collector.get("run", "commands")]


def test_a_rollback_is_issued_once_survives_a_restart_and_is_done_when_steps_flow(collector):
    sender = healthy_run(collector)
    (order,) = sender.send(*steps(sender, 39, 55, 200)).orders
    assert (order.action, order.checkpoint_id) == ("rollback", f"{sender.attempt_id}-30")
    collector.stop()
    collector.start()
    assert sender.send(*steps(sender, 56, 57, 200)).orders == [order]
    new = obey(collector, sender, order)
    assert states(collector) == [("rollback", "delivered")]
    assert new.send(*steps(new, 31, 60)).orders == []
    assert states(collector) == [("rollback", "done")]
    assert [each["status"] for each in collector.get("run", "incidents")] == ["abandoned"]


@pytest.mark.parametrize(
    ("rate", "cap"),
    [(lambda step: 1.0, None), (lambda step: 30.0 if step > 38 else 1.0, 1.0), (lambda step: step / 10, 1.9)],
    ids=["steady", "jump", "warm-up"],
)
def test_a_learning_rate_that_rose_is_capped_where_it_was_safe(collector, rate, cap):
    sender = Sender(collector)
    records = [step_record(n, values(n, 200 if n > 38 else 1) | {"learning_rate": rate(n)}) for n in range(1, 56)]
    (order,) = sender.send(
        setup_record(remedies=["scale_lr", "cap_lr"]), sender.checkpoint(0, "start"), *records
    ).orders
    assert order.remedies.cap_lr == (cap and pytest.approx(cap, rel=0.15))
    assert order.remedies.scale_lr == (1 if cap else 0.5)


def test_a_rollback_fails_and_pauses_if_the_sampler_still_disagrees(collector):
    sender = healthy_run(collector)
    collector.post("run", "rollback")
    new = obey(collector, sender, sender.send().orders[0])
    new.send(*(step_record(step, {"mismatch/abs_mean": 0.05}) for step in (31, 32, 33)))
    assert states(collector) == [("rollback", "failed"), ("pause", "delivered")]


def test_incidents_do_not_depend_on_batching_or_restarts(collector):
    rng = random.Random(0)
    factors = {step: 200 if 530 <= step < 560 or step == 100 else 1 for step in range(1, 700)} | {300: math.nan}
    records = [step_record(step, values(step, factor)) for step, factor in factors.items()]
    Sender(collector, "whole").send(*records)
    sender = Sender(collector, "pieces")
    for stop in (101, 515, 533, 550, 700):
        while sender.sent < min(stop, len(records)):
            sender.send(*records[sender.sent : min(stop, sender.sent + rng.randrange(1, 60))])
        collector.stop()
        collector.start()

    whole, pieces = (
        [{**each, "id": 0, "opened_at": 0, "outcome": ""} for each in collector.get(run, "incidents")]
        for run in ("whole", "pieces")
    )
    assert {each["severity"] for each in whole} == {"warning", "critical"}
    assert pieces == whole


def test_baselines_go_back_with_a_rollback(collector):
    # The abandoned steps would have made the higher level look normal.
    sender = healthy_run(collector, 30, on_critical="alert")
    sender.send(*(step_record(step, values(step, min(1.01 ** (step - 30), 200))) for step in range(31, 900)))
    new = Sender(collector, branch_step=30, parent_id=sender.attempt_id)
    assert new.send(setup_record(on_critical="alert")).alerts == {}
    new.send(*steps(new, 31, 50, 200))
    last = collector.get("run", "incidents")[-1]
    assert (last["attempt"], last["severity"]) == (2, "critical")
    assert last["evidence"][0]["baseline"] == pytest.approx(0.2, rel=0.2)


def test_a_backlog_does_not_roll_back_a_run_that_has_recovered(collector):
    sender = healthy_run(collector)
    assert sender.send(*steps(sender, 39, 55, 200), caught_up=False).orders == []
    assert sender.send(*steps(sender, 56, 200)).orders == []
    assert [(each["severity"], each["status"]) for each in collector.get("run", "incidents")] == [
        ("critical", "resolved")
    ]


def test_a_late_spool_is_stored_but_does_not_take_the_run(collector):
    sender = healthy_run(collector)
    Sender(collector, started_at=1.0).send(
        step_record(1, {"old": 1.0}), {"type": "state", "state": "failed"}, live=False
    )
    assert not sender.send().fenced
    assert (collector.get("run")["state"], collector.get("run")["attempt"]) == ("running", 1)
    assert collector.series("run", "old", attempt=2)["values"] == [1]


def test_a_command_for_an_earlier_attempt_is_refused(collector):
    healthy_run(collector)
    collector.post("run", "stop")
    assert Sender(collector, branch_step=30).send(setup_record()).orders == []
    assert states(collector) == [("stop", "failed")]
    assert collector.post("run", "pause", attempt=1).status_code == 409


def test_repeated_commands_run_once(collector):
    sender = healthy_run(collector)
    first = collector.post("run", "pause", idempotency_key="k").json()
    sender.send({"type": "command", "id": first["id"], "outcome": "applied"})
    assert collector.post("run", "pause", idempotency_key="k").json()["id"] == first["id"]
    assert collector.post("run", "rollback").json()["id"] == collector.post("run", "rollback").json()["id"]
    assert collector.post("run", "rollback", checkpoint_id=f"{sender.attempt_id}-20").status_code == 409
    assert states(collector) == [("pause", "done"), ("rollback", "pending")]


def test_a_persons_pause_is_not_overridden_by_the_policy(collector):
    sender = healthy_run(collector)
    assert sender.send(*steps(sender, 39, 55, 200), {"type": "state", "state": "paused"}).orders == []
    assert [order.action for order in sender.send({"type": "state", "state": "running"}).orders] == ["rollback"]


def test_a_rollback_is_refused_with_the_reason(collector):
    sender = healthy_run(collector, on_critical="alert", remedies=["resync"])
    sender.send(*steps(sender, 39, 55, 200), sender.checkpoint(55, finite=False))
    healthy_run(collector, 3, "young")
    Sender(collector, "logs-only").send(step_record(1, {"x": 1.0}))
    for run_id, body, status, reason in [
        ("run", {"checkpoint_id": f"{sender.attempt_id}-50"}, 409, "tainted"),
        ("run", {"checkpoint_id": f"{sender.attempt_id}-55", "force": True}, 409, "is being deleted"),
        ("run", {"checkpoint_id": "nope"}, 404, "no checkpoint"),
        ("run", {"remedies": ["reseed"]}, 422, "offers: resync"),
        ("run", {"path": "/etc"}, 422, "path"),
        ("young", {}, 409, "no healthy checkpoint"),
        ("logs-only", {}, 409, "takes no commands"),
        ("nope", {}, 404, "no run"),
    ]:
        answer = collector.post(run_id, "rollback", **body)
        assert (answer.status_code, reason in answer.json()["detail"]) == (status, True), answer.text
    assert (
        collector.post("run", "rollback", checkpoint_id=f"{sender.attempt_id}-50", force=True).json()["to_step"] == 50
    )


def test_a_silenced_incident_acts_only_once_the_silence_ends(collector):
    sender = healthy_run(collector)
    collector.post("run", "silences", seconds=600)
    assert sender.send(*steps(sender, 39, 55, 200)).orders == []
    assert collector.get("run", "incidents")[0]["silenced"]
    collector.post("run", "silences", seconds=0)
    assert [order.action for order in sender.send().orders] == ["rollback"]


def test_a_false_alarm_gives_the_checkpoints_their_health_back(collector):
    sender = healthy_run(collector, on_critical="alert")
    name = f"{sender.attempt_id}-50"
    assert sender.send(*steps(sender, 39, 55, 200)).verdicts[name].health == "tainted"
    path = f"incidents/{collector.get('run', 'incidents')[0]['id']}/acknowledge"
    assert collector.post("run", path).json()["acknowledged_by"] == "owner"
    assert sender.send().verdicts[name].health == "tainted"
    collector.post("run", f"{path}?dismiss=true")
    assert sender.send().verdicts[name].health == "healthy"


def test_a_stall_names_the_phase_and_carries_the_stack(collector):
    sender = healthy_run(collector)
    reply = sender.send(heartbeat={"idle_seconds": 7200, "phase": "generate", "stack": "File x, line 1"})
    assert reply.orders == []
    collector.stop()
    collector.start()
    sender.send()
    (incident,) = collector.get("run", "incidents")
    assert (incident["cause"], incident["status"], incident["stack"]) == ("stalled", "open", "File x, line 1")
    assert "generate" in incident["title"]
    sender.send(*steps(sender, 39, 39))
    assert collector.get("run")["severity"] is None


def test_a_trainer_that_falls_silent_shows_as_lost(collector, monkeypatch):
    healthy_run(collector)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3000)
    collector.core.intake.check_silence()
    assert collector.get("run")["state"] == "lost"
    assert [each["cause"] for each in collector.get("run", "incidents")] == ["stalled"]


def test_rules_reload_and_a_bad_file_keeps_the_old_ones(database_url, tmp_path):
    path = tmp_path / "rules.toml"
    path.write_text(LOSS_RULE.format(100))
    with Live(database_url, path) as collector:
        sender, rules = Sender(collector), collector.core.rules
        before = rules.rules
        assert sender.send(setup_record(on_critical="pause"), step_record(1, {"x": 50.0})).orders == []
        path.write_text(LOSS_RULE.format(10))
        wait_for(lambda: rules.rules is not before)
        path.write_text("[rules.high]\nkind = 'nonsense'")
        wait_for(lambda: rules.problem)
        assert [order.action for order in sender.send(step_record(2, {"x": 50.0})).orders] == ["pause"]


def test_a_run_can_override_rules_and_hears_of_a_bad_override(collector):
    rule = {"kind": "threshold", "series": "x", "above": 1, "severity": "critical", "action": "pause"}
    good = Sender(collector).send(setup_record(rule_overrides={"rules": {"high": rule}}), step_record(1, {"x": 2.0}))
    assert [order.action for order in good.orders] == ["pause"]
    bad = Sender(collector, "other").send(setup_record(rule_overrides={"rulez": {}}))
    assert "rulez" in bad.alerts["rules"]
