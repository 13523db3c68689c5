import csv
import io
import json
import math
from typing import get_args

import pytest

from dashboard import dialogs
from dashboard.live import Watcher, Wish
from dashboard.pacing import Pacer
from monitor.store.runs import lock_run
from monitor.views import RollbackRequest
from tests.dashboard.runs import ONSET, Look, break_run, healthy_run, obey_rollback, steady, train
from tests.support import TOKEN, Sender, setup_record, step_record
from trainer_agent.protocol import RemedyName


def test_an_empty_fleet_shows_how_to_connect(collector):
    assert "from trainer_agent import Agent" in Look(collector, "").text("body")


def test_the_fleet_is_by_urgency_and_can_be_searched_and_paged(collector):
    break_run(healthy_run(collector, "broken"))
    for index in range(24):
        Sender(collector, f"calm-{index}").send(step_record(1, {"loss": 1.0}))
    first, second = Look(collector, ""), Look(collector, "?page=2")
    links = first.props("body", "href") + second.props("body", "href")
    assert links[0] == "/ui/runs/broken"
    assert len(links) == len(set(links)) == 25
    assert "1 needs attention" in first.text("heading")
    assert Look(collector, "?q=BROK").props("body", "href") == ["/ui/runs/broken"]


def test_a_crash_needs_attention_for_a_day(collector):
    Sender(collector, "crashed").send({"type": "state", "state": "failed", "detail": "CUDA out of memory"})
    Sender(collector, "calm").send(step_record(1, {"loss": 1.0}))
    look = Look(collector, "")
    assert look.props("body", "href") == ["/ui/runs/crashed", "/ui/runs/calm"]
    assert "1 needs attention" in look.text("heading")
    with collector.core.database.write() as db:
        lock_run(db, "crashed").seen_at -= 25 * 3600
    look = Look(collector, "")
    assert look.props("body", "href") == ["/ui/runs/calm", "/ui/runs/crashed"]
    assert "attention" not in look.text("heading")


def test_the_verdict_follows_a_failure_and_its_recovery(collector):
    sender = healthy_run(collector, on_critical="recover")
    assert "No sign of trouble" in Look(collector, "runs/run").text("verdict")
    (order,) = break_run(sender).orders
    (incident,) = collector.core.queries.incidents("run")
    (command,) = collector.core.queries.commands("run")
    told = Look(collector, "runs/run").text("verdict")
    assert incident.title in told
    assert f"At step {incident.onset_step}." in told
    assert f"Rolling back to step {command.to_step}" in told
    assert "Wait for the rollback" in told

    obey_rollback(collector, sender, order)
    look = Look(collector, "runs/run")
    assert "Training is healthy, after a rollback" in look.text("verdict")
    assert command.remedies.describe() in look.text("verdict")
    (branch,) = look.traces("lines:grad_norm", "abandoned")
    (kept,) = look.traces("lines:grad_norm", "line")
    assert (branch["x"][0], branch["x"][-1]) == (command.to_step, ONSET + 19)
    assert max(kept["y"]) < 1 < max(branch["y"])
    (shape,) = look.figures["lines:grad_norm"]["layout"]["shapes"]
    assert (shape["x0"], shape["x1"]) == (incident.onset_step, incident.step)
    for path in ("runs/run?attempt=1", f"runs/run/incidents/{incident.id}"):
        assert max(Look(collector, path).traces("lines:grad_norm", "line")[0]["y"]) > 40


def test_the_verdict_says_why_steadyrun_paused(collector):
    sender = Sender(collector)
    sender.send(setup_record())
    sender.send(*(step_record(step, steady(step)) for step in range(1, ONSET)))
    (order,) = break_run(sender).orders
    sender.send({"type": "command", "id": order.id, "outcome": "applied"}, {"type": "state", "state": "paused"})
    told = Look(collector, "runs/run").text("verdict")
    assert "Paused the run. There is no healthy checkpoint" in told


def test_a_silent_or_failed_trainer_is_not_called_healthy(collector, monkeypatch):
    sender = healthy_run(collector)
    monkeypatch.setattr("monitor.queries.LOST_SECONDS", {True: 0, False: 0})
    assert "gone silent" in Look(collector, "runs/run").text("verdict")
    sender.send({"type": "state", "state": "failed", "detail": "CUDA out of memory"})
    look = Look(collector, "runs/run")
    assert "CUDA out of memory" in look.text("verdict")
    assert not look.props("buttons", "data-action")


def test_nobody_is_told_to_wait_for_a_dead_trainers_rollback(collector, monkeypatch):
    assert break_run(healthy_run(collector, on_critical="recover")).orders
    monkeypatch.setattr("monitor.queries.LOST_SECONDS", {True: 0, False: 0})
    told = Look(collector, "runs/run").text("verdict")
    assert "Check that the job is alive" in told
    assert "Wait for the rollback" not in told


def test_an_imported_log_gets_charts_under_its_own_names(collector):
    values = {"train/loss": 2.0, "train/grad_norm": 1.0, "epoch": 0.1}
    Sender(collector).send(*(step_record(step, values) for step in range(9000, 9100, 10)), live=False)
    look = Look(collector, "runs/run")
    assert look.props("charts", "data-chart") == ["lines:train/loss", "lines:train/grad_norm", "lines:epoch"]
    assert "Gradient norm" in look.text("charts")
    assert look.figures["lines:epoch"]["layout"]["xaxis"]["range"][0] > 8900


def test_the_incident_page_colours_the_worst_tokens(collector):
    sender = healthy_run(collector)
    window = {"gap": 3.0, "start": 5, "token_ids": [7, 8, 9]}
    window |= {"sampler_logprobs": [-1.0, None, -1.0], "trainer_logprobs": [-1.0, None, -4.0]}
    for step in range(ONSET, ONSET + 20):
        details = {"worst_sequences": [window] if step % 2 else "not a list of sequences"}
        sender.send(step_record(step, {"grad_norm": 100.0, "reward": 0.01}, details=details))
    (incident,) = collector.core.queries.incidents("run")
    look = Look(collector, f"runs/run/incidents/{incident.id}")
    calm, worst = (float(each["background"].split(",")[-1][:-1]) for each in look.props("rest", "style")[:2])
    assert calm < 0.1 < 0.5 < worst
    assert "9 -3.00" in look.text("rest")
    assert incident.evidence[0].text in look.text("rest")


def test_compare_matches_signals_across_frameworks_and_lists_only_differences(collector):
    healthy_run(collector, "ours", config={"optimizer": {"lr": 1e-6, "eps": 1e-8}})
    theirs = Sender(collector, "theirs")
    theirs.send(setup_record(config={"optimizer": {"lr": 3e-6, "eps": 1e-8}}), step_record(1, {"actor/grad_norm": 7.0}))
    look = Look(collector, "compare?runs=ours,theirs@1,gone,ours@9")
    assert [trace["name"] for trace in look.traces("lines:grad_norm", "line")] == ["ours", "theirs, attempt 1"]
    assert "optimizer.lr 1e-06 3e-06" in look.text("rest")
    assert "optimizer.eps" not in look.text("rest")


@pytest.mark.parametrize("path", ["runs/gone", "runs/run/incidents/x", "runs/run?attempt=7", "nowhere"])
def test_a_missing_thing_is_named(collector, path):
    healthy_run(collector)
    assert "Not found" in Look(collector, path).text("body")


def test_mistyped_addresses_still_give_a_page(collector):
    healthy_run(collector)
    huge = "9" * 19
    queries = ["from=x&to=-1", "from=50&to=10", f"from={huge}", f"to={huge}&last=0", f"page={huge}", "scale=?&q=%00"]
    for path in ("", "runs/run", "compare"):
        for tab in ("", "series", "incidents", "checkpoints", "audit", "config") if path == "runs/run" else ("",):
            for query in queries:
                assert Look(collector, f"{path}?runs=run,%00&tab={tab}&{query}").text("heading")


def test_only_what_changed_is_pushed(collector):
    sender = healthy_run(collector)
    watcher, wish = (
        Watcher(collector.core, "/ui/", TOKEN, Pacer()),
        Wish(url="/ui/runs/run", turn=1, charts=["timeline"]),
    )
    assert '"buttons"' in "".join(watcher.updates(wish))
    assert not list(watcher.updates(wish))
    train(sender, ONSET, ONSET)
    pushed = "".join(watcher.updates(wish))
    assert '"heading"' in pushed
    assert '"key":"timeline"' in pushed
    assert '"buttons"' not in pushed
    assert "lines:reward" not in pushed


def test_csv_has_every_point_and_no_formula(collector):
    sender = Sender(collector)
    sender.send(step_record(1, {"grad_norm": [0.1, -2.5, math.inf], "=1+1": 3.0}), step_record(2, {"grad_norm": 4.0}))
    sender.send({"type": "notice", "kind": "agent", "step": 2, "message": ' @SUM(A1),"x"\n=2'})

    def rows(path):
        return list(csv.reader(io.StringIO(collector.http.get(f"/ui/runs/run/{path}").text)))[1:]

    assert rows("series.csv") == [
        ["'=1+1", "1", "0", "3.0"],
        ["grad_norm", "1", "0", "0.1"],
        ["grad_norm", "1", "1", "-2.5"],
        ["grad_norm", "1", "2", "inf"],
        ["grad_norm", "2", "0", "4.0"],
    ]
    assert rows("series.csv?name=grad_norm&start=2") == [["grad_norm", "2", "0", "4.0"]]
    assert '\' @SUM(A1),"x"\n=2' in [row[-1] for row in rows("audit.csv")]
    assert collector.http.get("/ui/runs/gone/series.csv").status_code == 404
    assert collector.http.get("/ui/runs/run/series.csv?attempt=5").status_code == 404


@pytest.mark.parametrize("remedy", get_args(RemedyName))
def test_the_dialog_can_plan_each_remedy(collector, remedy):
    sender = Sender(collector)
    sender.send(setup_record(remedies=[remedy]))
    train(sender, 1, 30, lambda step: steady(step) | {"learning_rate": 1e-5})
    dialogs.open_rollback(collector.core, "run", None)
    confirm = dialogs.rollback_plan(collector.core, "run", None, [remedy]).children[-1].children[-1]
    request = RollbackRequest(**json.loads(getattr(confirm, "data-action"))["request"])
    assert (request.remedies.names(), request.attempt, request.force) == ([remedy], 1, False)
