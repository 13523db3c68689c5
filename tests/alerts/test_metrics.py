import math
import time
from bisect import bisect_left

import pytest
from sqlalchemy import text, update

from monitor.alerts import run_metrics
from monitor.alerts.tally import SLOT_SECONDS, WINDOW_SECONDS, recent_extremes, tally
from monitor.store.rows import Row
from monitor.store.tables import Run
from tests.alerts.support import break_run, healthy_run, scrape
from tests.support import Live, Sender, step_record
from trainer_agent.protocol import HISTOGRAM_EDGES, HISTOGRAM_SIZE


def test_a_spike_among_thousands_of_steps_is_seen_by_every_scraper(collector):
    sender = Sender(collector)
    sender.send(*(step_record(step, {"actor/grad_norm": 90.0 if step == 7 else 0.2}) for step in range(1, 2001)))
    sender.send(step_record(2001, {"actor/grad_norm": [0.1, 0.3]}))
    with Live(collector.database_url) as second:
        for live in (collector, second, collector):
            found = scrape(live)
            assert found("steadyrun_run_signal", signal="grad_norm") == [0.3]
            assert found("steadyrun_run_signal_recent_max", signal="grad_norm") == [90]
            assert found("steadyrun_run_signal_recent_min", signal="grad_norm") == [0.1]
            assert found("steadyrun_run_grad_norm_count") == [2002]
            assert found("steadyrun_run_grad_norm_bucket", le="0.3") == [2001]
            assert found("steadyrun_run_grad_norm_sum") == [pytest.approx(1999 * 0.2 + 90.4)]


def test_a_spike_leaves_by_time_and_stays_with_its_attempt():
    def rows(*values):
        return [Row(1, 0, {"loss": list(values)}, {}, {})]

    stored = tally({}, rows(50.0, 1.0), 1, 1000)
    assert recent_extremes(stored, 1000 + WINDOW_SECONDS) == {1: {"loss": (1, 50)}}
    assert recent_extremes(stored, 1000 + WINDOW_SECONDS + SLOT_SECONDS) == {1: {"loss": (1, 1)}}
    assert recent_extremes(tally(stored, rows(2.0), 2, 1001), 1002) == {1: {"loss": (1, 50)}, 2: {"loss": (2, 2)}}


def test_nan_crosses_every_threshold(collector):
    Sender(collector).send(step_record(1, {"grad_norm": [1.0, math.nan, 2.0]}))
    found = scrape(collector)
    assert found("steadyrun_run_signal_recent_max") == [math.inf]
    assert found("steadyrun_run_signal_recent_min") == [-math.inf]
    assert found("steadyrun_run_non_finite_values_total") == [1]
    assert found("steadyrun_run_grad_norm_sum") == [3]


def test_ratio_buckets_count_the_tokens_once(collector):
    ratios, counts = [-40, -0.3, -0.0003, 0, 0.0001, 0.2, 0.3, 5], [0] * HISTOGRAM_SIZE
    for ratio in ratios:
        counts[bisect_left(HISTOGRAM_EDGES, ratio)] += 1
    sender, record = Sender(collector), step_record(1, {}, histograms={"policy/token": counts})
    sender.send(record)
    sender.sent = 0
    sender.send(record, record | {"step": 2})
    found = scrape(collector)
    for bound in (-4.0, -0.25, -(2**-12), 2**-12, 0.25, 4.0):
        buckets = found("steadyrun_run_log_ratio_bucket", ratio="policy", level="token", le=str(bound))
        assert buckets == [2 * sum(ratio <= bound for ratio in ratios)]


def test_incidents_checkpoints_and_rollbacks(collector):
    sender = healthy_run(collector)
    assert scrape(collector)("steadyrun_run_healthy_checkpoint_step") == [20]
    order = break_run(sender).orders[0]
    assert scrape(collector)("steadyrun_run_open_incidents", severity="critical", muted="false", attempt="1") == [1]
    collector.post("run", "silences", seconds=60)
    assert scrape(collector)("steadyrun_run_open_incidents", muted="false") == []
    Sender(collector, branch_step=20, parent_id=sender.attempt_id, command_id=order.id).send()
    found = scrape(collector)
    assert found("steadyrun_run_open_incidents") == []
    assert found("steadyrun_run_attempt") == [2]
    assert found("steadyrun_run_commands_total", outcome="rolled_back") == [1]
    assert found("steadyrun_run_healthy_checkpoint_age_seconds")[0] < 60


def test_only_live_runs_are_labels_and_the_urgent_come_first(collector, monkeypatch):
    break_run(healthy_run(collector, "broken"))
    name = 'a "name" with \\ and {braces}'
    for run_id in ("ended", "lost", "newest"):
        Sender(collector, run_id, run_name=name).send(step_record(1, {"loss": 1.0}))
    Sender(collector, "imported").send(step_record(1, {"loss": 1.0}), live=False)
    with collector.core.database.write() as db:
        db.execute(update(Run).where(Run.id.in_(["ended", "lost"])).values(seen_at=time.time() - 3600))
        db.execute(update(Run).where(Run.id == "ended").values(state="finished"))
    found = scrape(collector)
    assert len(found("steadyrun_run_state")) == 3
    assert found("steadyrun_run_state", run_id="lost", run_name=name, state="lost") == [1]
    monkeypatch.setattr(run_metrics, "MAX_RUNS", 1)
    found = scrape(collector)
    assert found("steadyrun_run_state") == found("steadyrun_run_state", run_id="broken") == [1]
    assert found("steadyrun_runs_omitted") == [2]


def test_it_takes_a_viewer_and_counts_refusals(collector):
    for role, status in {"viewer": 200, "trainer": 403}.items():
        headers = {"Authorization": f"Bearer {collector.core.tokens.create(role, role)}"}
        assert collector.http.get("/metrics", headers=headers).status_code == status
    assert collector.http.get("/metrics", headers={"Authorization": ""}).status_code == 401
    found = scrape(collector)
    assert found("steadyrun_http_requests_total", handler="metrics", status="4xx") == [2]
    assert found("steadyrun_database_up") == [1]


def test_a_database_that_fails_is_reported(collector):
    viewer = {"Authorization": f"Bearer {collector.core.tokens.create('prometheus', 'viewer')}"}
    with collector.core.database.write() as db:
        for table in ("runs", "tokens"):
            db.execute(text(f"ALTER TABLE {table} RENAME TO former_{table}"))
    assert scrape(collector)("steadyrun_database_up") == [0]
    assert collector.http.get("/metrics", headers=viewer).status_code == 503
