import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import product

import pytest

from tests.alerts.support import healthy_run, steps
from tests.support import Live, Sender


def alert(began=None, status="firing", **labels):
    """As Alertmanager writes one, with the fields that Grafana adds."""
    return {
        "status": status,
        "labels": {"alertname": "Spike", "run_id": "run"} | labels,
        "annotations": {},
        "startsAt": datetime.fromtimestamp(began or time.time(), UTC).strftime("%Y-%m-%dT%H:%M:%S.%f999Z"),
        "endsAt": "0001-01-01T00:00:00Z",
        "fingerprint": "c6eadffa33fcdf37",
        "values": {"B": 44.2},
        "silenceURL": "",
    }


def post(live, action, *alerts):
    body = {"receiver": "steadyrun", "status": "firing", "orgId": 1, "alerts": alerts}
    return live.http.post(f"/api/v1/webhooks/{action}", json=body).raise_for_status().json()["outcomes"]


def carry_out(live, sender):
    """Do the pending rollback, and return the new attempt's sender."""
    (order,) = sender.send().orders
    again = Sender(live, branch_step=20, parent_id=sender.attempt_id, command_id=order.id)
    again.send(*steps(21, 60))
    return again


def obey(sender, state):
    (order,) = sender.send().orders
    sender.send({"type": "command", "id": order.id, "outcome": "applied"}, {"type": "state", "state": state})


def test_one_firing_rolls_back_once_and_what_is_older_never_does(collector):
    sender = healthy_run(collector)
    firing, sibling = alert(remedies="resync, reseed"), alert(alertname="Other")
    first, second = post(collector, "rollback", firing, sibling)
    assert (first["result"], second["result"]) == ("issued", "ignored")
    command = first["command"]
    assert (command["action"], command["to_step"], command["actor"]) == ("rollback", 20, "owner (alert)")
    assert command["remedies"]["resync"] and command["remedies"]["scale_lr"] == 1
    carry_out(collector, sender)
    late = [firing, sibling, alert(attempt="1"), alert(status="resolved")]
    assert [each["result"] for each in post(collector, "rollback", *late)] == ["repeated", *["ignored"] * 3]
    assert len(collector.get("run", "commands")) == 1
    assert post(collector, "rollback", alert(attempt="2"))[0]["result"] == "issued"


def test_a_persons_pause_and_resume_both_stand(collector):
    sender = healthy_run(collector)
    firing, sibling = alert(), alert(alertname="Other")
    assert post(collector, "pause", firing)[0]["command"]["action"] == "pause"
    obey(sender, "paused")
    assert post(collector, "rollback", alert(alertname="Third"))[0]["detail"] == "The run is paused."
    collector.post("run", "resume")
    obey(sender, "running")
    assert [each["result"] for each in post(collector, "pause", firing, sibling)] == ["repeated", "ignored"]
    assert sender.send().orders == []


def test_rollbacks_are_budgeted(collector):
    sender = healthy_run(collector, max_rollbacks=1)
    post(collector, "rollback", alert())
    carry_out(collector, sender)
    command = post(collector, "rollback", alert(attempt="2"))[0]["command"]
    assert command["action"] == "pause" and "budget of 1" in command["reason"]


@pytest.mark.parametrize(
    ("setup", "labels", "why"),
    [
        ({"restorable": False}, {}, "no healthy checkpoint"),
        ({"remedies": []}, {}, "would replay the failure"),
        ({}, {"remedies": "pray"}, "may name only"),
    ],
)
def test_a_rollback_that_cannot_be_done_is_a_pause(collector, setup, labels, why):
    healthy_run(collector, **setup)
    firing = alert(**labels)
    command = post(collector, "rollback", firing)[0]["command"]
    assert command["action"] == "pause" and why in command["reason"]
    assert post(collector, "rollback", firing)[0]["result"] == "repeated"


def test_alerts_that_cannot_act_do_not_stop_the_others(collector):
    healthy_run(collector)
    healthy_run(collector, "silenced")
    collector.post("silenced", "silences", seconds=60)
    grafana_test = alert() | {"labels": {"alertname": "TestAlert", "instance": "Grafana"}}
    useless = [grafana_test, alert(run_id="no\0such"), alert(run_id="silenced"), alert(time.time() - 60)]
    useless += [alert(alertname="DatasourceError"), alert() | {"annotations": {"grafana_state_reason": "NoData"}}]
    outcomes = post(collector, "pause", *useless, alert(alertname="line\nbreak" * 200))
    assert [each["result"] for each in outcomes] == [*["ignored"] * 6, "issued"]


def test_it_takes_an_operator_and_a_sound_body(collector):
    healthy_run(collector)
    for role in ("viewer", "trainer"):
        headers = {"Authorization": f"Bearer {collector.core.tokens.create(role, role)}"}
        answer = collector.http.post("/api/v1/webhooks/pause", json={"alerts": [alert()]}, headers=headers)
        assert answer.status_code == 403
    for action, body in {"stop": alert(), "pause": alert() | {"startsAt": "yesterday"}}.items():
        assert collector.http.post(f"/api/v1/webhooks/{action}", json={"alerts": [body]}).status_code == 422
    assert collector.get("run", "commands") == []


def test_alerts_that_reach_two_collectors_at_once_give_one_rollback(collector):
    healthy_run(collector)
    alerts = [alert(), alert(alertname="Other")]
    with Live(collector.database_url) as second, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda each: post(each[0], "rollback", each[1]), 2 * [*product((collector, second), alerts)]))
    assert [each["action"] for each in collector.get("run", "commands")] == ["rollback"]
