import json
import math
import re
from pathlib import Path

import numpy as np
import pytest

from monitor.logs.analysis import run_name
from monitor.logs.series import Series
from monitor.logs.terminal import sparkline
from tests.logs.samples import jsonl, run, table, verl_console, write


@pytest.fixture
def healthy(tmp_path):
    return write(tmp_path, "healthy.jsonl", jsonl(run()))


@pytest.fixture
def broken(tmp_path):
    return write(tmp_path, "broken.log", verl_console(run(breaks_at=40)))


def test_json_has_a_line_a_file_and_the_exit_status_tells_the_worst(cli, healthy, broken):
    result = cli("analyze", "--json", healthy)
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"file": str(healthy), "incidents": []})
    result = cli("analyze", "--json", broken, healthy)
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert (result.exit_code, len(reports)) == (1, 2)
    last = reports[0]["incidents"][-1]
    assert last.keys() == {"rule", "severity", "step", "onset_step", "cause"}
    assert last["severity"] == "critical" and 35 <= last["onset_step"] <= 40 <= last["step"]


@pytest.mark.parametrize("content", [None, "", '{"step": 1, "speed": 3}', '{"step": 1, "step_time": 3}'])
def test_a_file_with_nothing_usable_is_an_error_and_hides_no_other(cli, tmp_path, broken, content):
    bad = tmp_path / "bad" if content is None else write(tmp_path, "bad", content)
    result = cli("analyze", "--json", bad, broken)
    assert result.exit_code == 2
    assert json.loads(result.stdout)["file"] == str(broken)
    assert str(bad) in result.stderr


def test_map_puts_other_keys_to_use(cli, tmp_path, broken):
    path = write(tmp_path, "a.csv", table(run(breaks_at=40), "step,gn,acc=1"))
    assert "--map" in cli("analyze", path).stderr
    mapped = cli("analyze", "--json", path, "--map", "gn=grad_norm", "--map", "acc=1=reward", "--map", "typo=loss")
    incidents = [json.loads(result.stdout)["incidents"] for result in (mapped, cli("analyze", "--json", broken))]
    assert incidents[0] == incidents[1]
    assert "not in the log: typo" in mapped.stderr
    assert cli("analyze", path, "--map", "gn=nonsense").exit_code == 2


def test_a_rules_file_can_be_tried_on_any_series(cli, tmp_path):
    path = write(tmp_path, "a.jsonl", jsonl({"step": step, "heat": step} for step in range(30)))
    rules = write(tmp_path, "r.toml", '[rules.hot]\nkind = "threshold"\nseries = "heat"\nabove = 20\n')
    assert json.loads(cli("analyze", "--json", "--rules", rules, path).stdout)["incidents"][0]["rule"] == "user:hot"
    assert re.search("heat +▁.*█", cli("analyze", "--rules", rules, path).stdout)
    typo = write(tmp_path, "typo.toml", rules.read_text() + '[rules.cold]\nseries = "haet"\nbelow = 0\n')
    assert "your rules, but not in the log: haet." in cli("analyze", "--json", "--rules", typo, path).stderr
    assert cli("analyze", "--rules", write(tmp_path, "r.toml", "[rules"), path).exit_code == 2


def test_the_terminal_report(cli, broken):
    report = " ".join(cli("analyze", broken).stdout.split())
    assert re.search("actor/grad_norm ▁+█+ ", report)
    for words in ("verl console", "CRITICAL", "critic/score/mean as reward", "Rules without input", "mismatch_rise"):
        assert words in report


def test_a_short_log_is_not_called_healthy(cli, tmp_path):
    assert "too short" in cli("analyze", write(tmp_path, "a.jsonl", jsonl(run(last=5)))).stdout


def test_a_sparkline_keeps_one_step_spikes_and_shows_gaps():
    values = np.ones(10_000)
    values[[2500, 7500]] = 30, math.nan
    assert sparkline(Series("x", None, np.arange(10_000.0), values), 0, 12_000, 12) == "▁▁█▁▁▁▁!▁▁  "


def test_the_page_stands_alone_and_a_logs_text_stays_text(cli, tmp_path, healthy):
    key = "<script>[/bold]"
    rows = [{"step": row["step"], key: row["grad_norm"], "reward": row["reward"]} for row in run(breaks_at=40)]
    path = write(tmp_path, "<img src=x>\x1b[2J.jsonl", jsonl(rows))
    result = cli("analyze", path, healthy, "--map", f"{key}=grad_norm", "--html", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert (result.exit_code, html.count("<section>"), html.count("<svg")) == (1, 2, 4)
    assert "&lt;script&gt;" in html and "Runbook" in html
    assert not re.search(r"<(script|img|link)|url\(", html)
    assert "[/bold]" in result.stdout and "\x1b" not in result.stdout


def test_html_does_not_overwrite_a_log(cli, healthy, broken):
    assert cli("analyze", "--html", healthy, broken).exit_code == 2
    assert healthy.read_text() == jsonl(run())


def test_read_prints_a_line_a_step(cli, tmp_path):
    lines = (
        "step:2 - val/a:1\nstep:2 - actor/grad_norm:nan - b:-inf\nstep:1 - actor/grad_norm:0.1234567890123 - b:inf\n"
    )
    result = cli("read", write(tmp_path, "a.log", lines))
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"step": 1, "actor/grad_norm": 0.1234567890123, "b": "Infinity"},
        {"step": 2, "val/a": 1, "actor/grad_norm": "NaN", "b": "-Infinity"},
    ]
    assert cli("read", tmp_path / "missing").exit_code == 2


def test_read_follows_one_attempt(cli, tmp_path):
    first, second = run(1, 30), run(11, 20, seed=1)
    path = write(tmp_path, "a.jsonl", jsonl(first + second))
    for arguments, expected in (((), first[:10] + second), (("--attempt", 1), first)):
        assert list(map(json.loads, cli("read", path, *arguments).stdout.splitlines())) == expected
    assert cli("read", path, "--attempt", 3).exit_code == 2


@pytest.mark.parametrize(
    "path", ["/a/big.log.gz", "/a/big/checkpoint-50/trainer_state.json", "/big/files/output.log", "/big/x.tfevents.1.h"]
)
def test_a_run_is_named_by_the_telling_part_of_its_path(path):
    assert run_name(Path(path)) == "big"
