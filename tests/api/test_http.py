import json
import math

import httpx
import msgpack
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from tests.support import TOKEN, Sender, setup_record, step_record
from trainer_agent.protocol import INGEST_PATH


def alert(began="2100-01-01T00:00:00Z", **labels):
    return {"alerts": [{"status": "firing", "labels": labels, "startsAt": began}]}


@pytest.fixture
def stranger(collector):
    Sender(collector).send(setup_record())
    with httpx.Client(base_url=collector.url, trust_env=False, verify=False) as client:
        yield client


def test_only_the_health_check_is_open(collector, stranger):
    assert stranger.get("/healthz").status_code == 200
    documented = collector.http.get("/openapi.json").json()["paths"]
    paths = [(method, path) for path, methods in documented.items() for method in methods if path != "/healthz"]
    assert len(paths) > 15
    for method, path in [*paths, *(("get", path) for path in ("/", "/ui/", "/docs", "/openapi.json", "/metrics"))]:
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            assert stranger.request(method, path, headers=headers).status_code == 401, path
    # A token in the address would end up in proxies' logs, so only the sign-in link takes one.
    assert stranger.get(f"/api/v1/runs?token={TOKEN}").status_code == 401


@pytest.mark.parametrize(
    ("role", "allowed"), [("trainer", "send"), ("viewer", "read"), ("operator", "send read control")]
)
def test_a_narrow_token_does_only_its_part_until_it_is_revoked(collector, stranger, role, allowed):
    stranger.headers["Authorization"] = f"Bearer {collector.core.tokens.create('ada', role)}"
    statuses = {
        "send": stranger.get(f"{INGEST_PATH}/run").status_code,
        "read": stranger.get("/api/v1/runs/run").status_code,
        "control": stranger.post("/api/v1/runs/run/pause").status_code,
    }
    assert statuses == {name: 200 if name in allowed else 403 for name in statuses}
    assert [each["actor"] for each in collector.get("run", "commands")] == ["ada"] * (role == "operator")
    collector.core.tokens.revoke("ada")
    assert stranger.get("/api/v1/runs").status_code == 401


def test_the_link_signs_a_browser_in_but_not_other_origins_pages(collector, stranger):
    answer = stranger.get(f"/docs?token={TOKEN}&tab=1")
    assert (answer.status_code, answer.headers["location"]) == (303, "/docs?tab=1")
    assert "httponly" in answer.headers["set-cookie"].lower()
    assert "https://" not in stranger.get("/docs").raise_for_status().text
    assert stranger.post("/api/v1/runs/run/stop", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
    assert stranger.post("/api/v1/runs/run/stop", headers={"Origin": collector.url}).status_code == 200


def test_runs_are_paged_most_urgent_first_and_search_is_literal(collector):
    Sender(collector, "held", run_name="100%_done").send({"type": "state", "state": "paused"})
    Sender(collector, "ended").send({"type": "state", "state": "finished"})
    for name in "ab":
        Sender(collector, name).send(step_record(7, {"loss": 1.0}))
    first = collector.http.get("/api/v1/runs", params={"limit": 3}).json()
    rest = collector.http.get("/api/v1/runs", params={"offset": first["next_offset"]}).json()
    assert [run["id"] for run in first["runs"] + rest["runs"]] == ["held", "b", "a", "ended"]
    assert (first["total"], rest["next_offset"]) == (4, None)
    assert [run["id"] for run in collector.http.get("/api/v1/runs", params={"search": "%_"}).json()["runs"]] == ["held"]


def test_non_finite_numbers_are_spelled_out_everywhere(collector):
    numbers = [math.nan, math.inf, -math.inf]
    Sender(collector).send(
        setup_record(config={"limit": math.inf}), step_record(1, {"loss": numbers}, details={"d": {"gap": math.nan}})
    )
    assert collector.series("run", "loss")["values"] == ["NaN", "Infinity", "-Infinity"]
    assert collector.get("run")["attempts"][0]["config"] == {"limit": "Infinity"}
    assert collector.http.get("/api/v1/runs").json()["runs"][0]["recent"]["loss"] == [[1, "NaN"]]
    assert collector.get("run", "details", name="d") == [{"step": 1, "value": {"gap": "NaN"}}]


def test_bad_requests_get_their_cause(collector):
    assert "MessagePack" in collector.http.post(INGEST_PATH, content=b"\xc1").json()["detail"]
    assert "origin" in collector.http.post(INGEST_PATH, content=msgpack.packb({})).json()["detail"]
    assert "points" in collector.http.get("/api/v1/runs/run/series?name=x&points=0").json()["detail"]
    path, typed = "/api/v1/runs/run/rollback", {"Content-Type": "application/json"}
    assert "Content-Type" in collector.http.post(path, content='{"reason": "as curl -d sends it"}').json()["detail"]
    assert "not valid JSON" in collector.http.post(path, content="{reason", headers=typed).json()["detail"]
    said = collector.post("run", "rollback", remedies=["lr"]).json()["detail"]
    assert said.startswith("body.remedies.names.0: Input should be 'resync'") and ";" not in said


def test_what_only_a_lenient_json_parser_lets_through_is_no_server_error(collector):
    Sender(collector).send(setup_record())
    for path, body in [
        ("runs/run/pause", {"reason": "\ud800"}),
        ("runs/run/pause", {"idempotency_key": "\ud800"}),
        ("runs/run/pause", {"\ud800": 1}),
        ("runs/run/silences", {"seconds": math.nan}),
        ("runs/run/silences", {"seconds": 60, "rule": "reward-drop"}),
        ("runs/run/rollback", {"remedies": {"scale_lr": math.nan}}),
        (f"runs/run/incidents/{10**30}/acknowledge", None),
        ("webhooks/pause", alert(run_id="\ud800")),
        ("webhooks/pause", alert(run_id="run", alertname="\ud800\0")),
        ("webhooks/rollback", alert(run_id="run", remedies="\ud800")),
        ("webhooks/pause", alert("0001-01-01T00:00:00+23:59", run_id="run")),
        ("webhooks/pause", alert("9999-12-31T23:59:59-23:59", run_id="run")),
    ]:
        headers = {"Content-Type": "application/json"}
        assert collector.http.post(f"/api/v1/{path}", content=json.dumps(body), headers=headers).status_code < 500, body
    assert collector.get("run", "events")


def test_a_database_that_fails_is_a_503_that_does_not_describe_it(collector):
    def fail(*_):
        raise OperationalError("SELECT", {}, OSError("no route to db.internal"))

    event.listen(collector.core.database.engine, "before_cursor_execute", fail)
    answer = collector.http.get("/api/v1/runs")
    assert (answer.status_code, "database" in answer.json()["detail"], "db.internal" in answer.text) == (
        503,
        True,
        False,
    )
