import json
import re

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from dashboard.live import SIGNED_OUT
from tests.dashboard.runs import Look, break_run, healthy_run
from tests.support import TOKEN, Live


def click(live, token, **action):
    """What the browser posts for a button."""
    callbacks = live.http.get("/ui/_dash-dependencies").json()
    output = next(each["output"] for each in callbacks if each["inputs"][0]["id"] == "action")
    inputs = [{"id": "action", "property": "data", "value": {"run": "run"} | action}]
    body = {"output": output, "outputs": [], "inputs": inputs, "changedPropIds": ["action.data"]}
    return live.http.post("/ui/_dash-update-component", json=body, headers={"Authorization": f"Bearer {token}"})


def watch(live, token, **options):
    url = f"{live.url.replace('http', 'ws')}/ui/live"
    return connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None, **options)


def test_only_an_operator_changes_anything_and_is_named(collector):
    break_run(healthy_run(collector))
    tokens, queries = collector.core.tokens, collector.core.queries
    viewer, operator = tokens.create("vera", "viewer"), tokens.create("omar", "operator")
    incident, checkpoint = queries.incidents("run")[0], queries.checkpoints("run", deleted=False)[0]
    fields = {"incident": incident.id, "checkpoint": checkpoint.id}
    actions = [
        {"do": do} | fields for do in ("rollback", "pause", "resume", "stop", "pin", "unpin", "acknowledge", "dismiss")
    ]
    actions.append({"do": "silence", "request": {"seconds": 60}})
    before = len(queries.events("run"))
    for action in actions:
        assert "operator's token" in click(collector, viewer, **action).text
    assert len(queries.events("run")) == before
    for path in ("runs/run?tab=checkpoints", f"runs/run/incidents/{incident.id}"):
        assert "data-action" not in json.dumps(Look(collector, path, token=viewer).slots)

    for action in actions:
        click(collector, operator, **action)
    assert [each.actor for each in queries.events("run")].count("omar") == len(actions)
    tokens.revoke("omar")
    assert click(collector, operator, do="pause").status_code == 401


@pytest.mark.parametrize("action", [{"do": "explode"}, {"do": "pause", "request": {"attempt": "x"}}, {"run": None}])
def test_a_malformed_click_is_refused_in_words(collector, action):
    healthy_run(collector)
    assert '"color":"red"' in click(collector, TOKEN, **action).text
    assert not collector.core.queries.commands("run")


def test_revoking_a_token_ends_its_pushes(collector):
    healthy_run(collector)
    with watch(collector, collector.core.tokens.create("vera", "viewer")) as socket:
        socket.send(json.dumps({"url": "/ui/runs/run", "turn": 1}))
        assert "now" in json.loads(socket.recv(30))
        assert json.loads(socket.recv(30))["user"] == "vera (read only)"
        collector.core.tokens.revoke("vera")
        with pytest.raises(ConnectionClosed) as closed:
            for _ in range(20):
                socket.recv(30)
    assert closed.value.rcvd.code == SIGNED_OUT


def test_the_socket_refuses_strangers_trainers_and_other_origins(collector):
    trainer = collector.core.tokens.create("node", "trainer")
    for token, options in (("wrong", {}), (trainer, {}), (TOKEN, {"origin": "http://elsewhere.invalid"})):
        with pytest.raises(InvalidStatus), watch(collector, token, **options):
            pass
    assert httpx.get(f"{collector.url}/ui/runs/run/series.csv", trust_env=False).status_code == 401


@pytest.mark.parametrize("kept", ["/steadyrun", ""])
def test_deep_links_and_assets_work_whether_or_not_a_proxy_strips_the_prefix(database_url, kept):
    with Live(database_url, public_url="https://example.invalid/steadyrun") as live:
        page = live.http.get(f"{kept}/ui/runs/run/incidents/1")
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        assets = re.findall(r'(?:src|href)="([^"]+)"', page.text)
        assert len(assets) > 10
        for asset in assets:
            assert asset.startswith("/steadyrun/ui/")
            assert live.http.get(kept + asset.removeprefix("/steadyrun")).status_code == 200
