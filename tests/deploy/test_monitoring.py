"""The shipped configs, in a real Prometheus and Alertmanager, around a real `steadyrun serve`."""

import json
import shutil
import subprocess
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import httpx
import pytest
import yaml

from tests.alerts.support import Inbox, break_run, healthy_run, steps
from tests.deploy.support import ROOT, STEADYRUN, daemon, free_port, moved, steadyrun
from tests.support import TOKEN, Sender, wait_for
from trainer_agent.protocol import HISTOGRAM_SIZE, Histogram

pytestmark = pytest.mark.services

PUBLIC = "https://train.example/steadyrun"


@pytest.fixture
def stack(database_url, tmp_path):
    """Only addresses, paths and intervals differ from what is shipped, and `people` has a destination."""
    collector, prometheus, alertmanager = (f"127.0.0.1:{free_port()}" for _ in range(3))
    for name, role in {"prometheus": "viewer", "alertmanager": "operator"}.items():
        options = ("--role", role, "--file", tmp_path / name, "--database-url", database_url)
        steadyrun("token", "create", name, *options).check_returncode()
    with ExitStack() as running:
        pager, chat = running.enter_context(Inbox()), running.enter_context(Inbox())
        shutil.copy(ROOT / "deploy/prometheus/steadyrun.rules.yml", tmp_path)
        moved("deploy/prometheus/actions.example.yml", tmp_path / "actions.rules.yml", **{"for: 5m": "for: 1s"})
        changes = {"collector:8750": collector, "alertmanager:9093": alertmanager, "15s": "1s"}
        changes["/secrets/prometheus/token"] = tmp_path / "prometheus"
        scraping = moved("deploy/prometheus/prometheus.yml", tmp_path / "prometheus.yml", **changes)
        changes = {
            "collector:8750": collector,
            "/secrets/alertmanager/token": tmp_path / "alertmanager",
            "# webhook_configs:": "webhook_configs:",
            "#   - url: http://pager.example": f"  - url: http://{pager.address}",
            **dict.fromkeys(("10s", "1m", "4h"), "1s"),
        }
        routing = moved("deploy/alertmanager/alertmanager.yml", tmp_path / "alertmanager.yml", **changes)
        environment = {
            "STEADYRUN_TOKEN": TOKEN,
            "STEADYRUN_DATABASE_URL": database_url,
            "STEADYRUN_PUBLIC_URL": PUBLIC,
            "STEADYRUN_NOTIFY": chat.target,
            "STEADYRUN_KEEP_DAYS": "",
        }
        serve = [*STEADYRUN, "serve", "--port", collector.split(":")[1]]
        running.enter_context(daemon(serve, f"http://{collector}/healthz", **environment))
        alerting = ["prometheus-alertmanager", "--cluster.listen-address=", f"--storage.path={tmp_path}/alerts"]
        storing = ["prometheus", f"--storage.tsdb.path={tmp_path}/series"]
        for command, config, address in ((alerting, routing, alertmanager), (storing, scraping, prometheus)):
            options = [
                f"--config.file={config}",
                f"--web.listen-address={address}",
                f"--web.external-url=http://{address}",
            ]
            running.enter_context(daemon([*command, *options], f"http://{address}/-/ready"))
        http = running.enter_context(httpx.Client(headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False))
        yield SimpleNamespace(url=f"http://{collector}", prometheus=prometheus, http=http, pager=pager, chat=chat)


def paged(stack, name, status="firing"):
    alerts = [alert for body in stack.pager.received for alert in body["alerts"]]
    return [alert for alert in alerts if (alert["labels"]["alertname"], alert["status"]) == (name, status)]


def test_the_rules_pass_their_unit_tests():
    folder = ROOT / "deploy/prometheus"
    subprocess.run(["promtool", "test", "rules", folder / "tests.yml"], check=True)
    for file in ("steadyrun.rules.yml", "actions.example.yml"):
        for group in yaml.safe_load((folder / file).read_text())["groups"]:
            assert all(f"alertname: {rule['alert']}\n" in (folder / "tests.yml").read_text() for rule in group["rules"])


def test_from_a_failing_run_to_a_page_and_from_an_alert_to_one_rollback(stack):
    failing = healthy_run(stack, "failing", on_critical="alert", steerable=False)
    break_run(failing)
    drifting = healthy_run(stack, "drifting", on_critical="alert")
    drifting.send(*steps(61, 62, token_mult_prob_error=1.5))

    (page, *_) = wait_for(lambda: drifting.send() and paged(stack, "SteadyrunCriticalIncident"))
    assert any(
        each["annotations"]["link"] == f"{PUBLIC}/ui/runs/failing" for each in paged(stack, page["labels"]["alertname"])
    )
    assert wait_for(
        lambda: [each for each in stack.chat.received if f"{PUBLIC}/ui/runs/failing/incidents/" in each["message"]]
    )

    (order,) = wait_for(lambda: drifting.send().orders)
    assert (order.action, order.remedies.names()) == ("rollback", ["resync"])
    again = Sender(stack, "drifting", 20, parent_id=drifting.attempt_id, command_id=order.id)
    again.send(*steps(21, 40, token_mult_prob_error=1.01))
    # The first attempt's values are still within the window, so its alert goes on firing and being sent.
    sent = len(paged(stack, "SamplerMismatch"))
    wait_for(lambda: paged(stack, "SteadyrunRolledBack") and len(paged(stack, "SamplerMismatch")) > sent + 2)
    (command,) = stack.http.get(f"{stack.url}/api/v1/runs/drifting/commands").json()["commands"]
    assert (command["actor"], command["state"]) == ("alertmanager (alert)", "done")
    assert any("The alert SamplerMismatch fired" in each["message"] for each in stack.chat.received)


def test_the_metrics_lint_clean_and_every_grafana_query_has_data(stack):
    board = json.loads((ROOT / "deploy/grafana/dashboards/steadyrun.json").read_text())
    sources = yaml.safe_load((ROOT / "deploy/grafana/provisioning/datasources/steadyrun.yml").read_text())
    targets = [target for panel in board["panels"] for target in panel.get("targets", ())]
    targets += board["annotations"]["list"]
    assert {each["datasource"]["uid"] for each in targets} == {sources["datasources"][0]["uid"]}
    queries = {each["expr"].replace("$run", ".*").replace("$__rate_interval", "1m") for each in targets}
    for variable in board["templating"]["list"]:
        metric, label = variable["query"].removeprefix("label_values(").removesuffix(")").split(", ")
        queries.add(f'{metric}{{{label}!=""}}')

    break_run(healthy_run(stack, "failing", on_critical="alert"))
    names = ("grad_clip_frequency", "policy/clip_fraction", "mismatch/abs_mean", "reward", "loss", "entropy")
    values, numbers = dict.fromkeys(names, 0.01) | {"token_mult_prob_error": 1.01}, count(61)
    histograms = {"histograms": dict.fromkeys(Histogram, [1] * HISTOGRAM_SIZE)}
    sender = healthy_run(stack)

    def answered(query):
        answer = stack.http.get(f"http://{stack.prometheus}/api/v1/query", params={"query": query})
        return any(each["value"][1] != "NaN" for each in answer.raise_for_status().json()["data"]["result"])

    def train():
        step = next(numbers)
        sender.send(steps(step, step, **values)[0] | histograms)
        queries.difference_update(list(filter(answered, queries)))
        return not queries

    wait_for(lambda: answered("steadyrun_run_attempt"))
    sender = Sender(stack, branch_step=60)
    try:
        wait_for(train, 30)
    finally:
        print("Without data:", queries)
    exposition = stack.http.get(f"{stack.url}/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=exposition, text=True, check=True)
