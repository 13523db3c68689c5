import gzip
import math
import random
import tracemalloc

import pytest

from monitor.logs import text
from monitor.logs.analysis import analyze
from monitor.logs.entries import LogError
from monitor.rules import RuleSet
from tests.logs import samples
from tests.logs.samples import FORMATS, as_bytes, jsonl, lineage, load, run, write


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_numbers(tmp_path, name, gzipped):
    writer, first_key, second_key = FORMATS[name]
    rows = run(last=300)[4::5]
    content = as_bytes(writer(rows))
    log = load(write(tmp_path, f"{name}.gz", gzip.compress(content)) if gzipped else write(tmp_path, name, content))
    found = [(step, *values[first_key], *values[second_key]) for step, values in lineage(log).items()]
    assert found == [pytest.approx(tuple(row.values())) for row in rows]
    assert len(log.attempts) == 1
    assert not {"skipped", "cut"} & log.reading.notes.keys()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"step": 1, "loss": NaN, "grad_norm": "Infinity", "reward": null}'),
        ("a.log", "step:1 - loss:np.float32(nan) - grad_norm:tensor(inf, device='cuda:0') - reward:None"),
        ("a.log", "{'loss': nan, 'grad_norm': tensor(inf, device='cuda:0'), 'reward': None}"),
        ("a.csv", "step,loss,grad_norm,reward\n1,NaN,inf,N/A"),
    ],
)
def test_non_finite_numbers_are_kept_and_missing_ones_are_not(tmp_path, name, content):
    [values] = lineage(load(write(tmp_path, name, content))).values()
    assert values.keys() == {"loss", "grad_norm"}
    assert math.isnan(values["loss"][0]) and values["grad_norm"] == (math.inf,)


@pytest.mark.parametrize("name", ["megatron.out", "verl.log", "openrlhf.log", "state.txt"])
def test_a_log_copied_from_a_bug_report_reads_the_same(tmp_path, name):
    content = FORMATS[name][0](run())
    pasted = content if name == "state.txt" else content.replace(" ", "\N{NO-BREAK SPACE}")
    assert lineage(load(write(tmp_path, name, f"```\n{pasted}\n```\n"))) == lineage(
        load(write(tmp_path, name, content))
    )


def test_null_from_verls_file_logger_is_nan(tmp_path):
    log = load(write(tmp_path, "a.jsonl", '{"step": 3, "data": {"actor/grad_norm": null}}'))
    assert math.isnan(lineage(log)[3]["actor/grad_norm"][0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.log", "step:1 - a:1 - loss:2 - b:3\nstep:2 - a:1 - loss:1.5"),
        ("a.log", "step:1 - a:1 - loss:2\nstep:2 - a:1 - loss:np.float64(1.5\n"),
        ("a.csv", "step,a,loss,b\n1,1,2,3\n2,1,1.5"),
    ],
)
def test_a_number_that_was_cut_off_is_left_out(tmp_path, name, content):
    assert lineage(load(write(tmp_path, name, content)))[2] == {"a": (1,)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(run()).encode()),
        ("a.jsonl.gz", gzip.compress(jsonl(run(last=6000)).encode())),
        ("events.out.tfevents.1", samples.events(run())),
    ],
)
def test_a_file_cut_short_gives_what_it_has_and_says_so(tmp_path, name, content):
    log = load(write(tmp_path, name, content[:-20]))
    assert len(lineage(log)) >= 59
    assert log.reading.notes.keys() & {"skipped", "cut"}


def test_dicts_without_a_bar_are_counted_and_evaluation_joins_its_step(tmp_path):
    lines = [{"loss": 2.0 - i / 10, "epoch": i / 10} for i in range(5)]
    lines.insert(2, {"eval_loss": 7.0, "eval_runtime": 1.0, "epoch": 0.1})
    lines.append({"train_runtime": 9.0, "train_loss": 1.8, "epoch": 0.4})
    log = load(write(tmp_path, "a.log", "\n".join(map(str, lines))))
    assert list(lineage(log)) == [1, 2, 3, 4, 5]
    assert lineage(log)[2]["eval_loss"] == (7,)
    assert "count its rows" in log.reading.notes["steps"]


def test_training_after_a_closing_summary_is_a_new_attempt(tmp_path):
    lines = [{"loss": 0.9 - i / 10, "epoch": 0.0} for i in range(6)]
    lines.append({"train_runtime": 9.0, "train_loss": 0.6, "epoch": 0.0})
    lines += [{"loss": 4.0 - i, "epoch": 0.5 + i} for i in range(3)]
    log = load(write(tmp_path, "a.log", "\n".join(map(str, lines))))
    assert len(log.attempts) == 2
    assert {step: values["loss"] for step, values in lineage(log).items()} == {1: (4,), 2: (3,), 3: (2,)}


def test_updates_are_grouped_by_their_rollout_step(tmp_path):
    rows = [{"grpo_step": 1 + i // 2, "optimizer_step": 1 + i, "grad_norm": float(i)} for i in range(6)]
    steps = lineage(load(write(tmp_path, "a.jsonl", jsonl(rows))))
    assert {step: values["grad_norm"] for step, values in steps.items()} == {1: (0, 1), 2: (2, 3), 3: (4, 5)}


def test_a_wandb_export_of_several_runs_needs_a_choice(tmp_path):
    path = write(tmp_path, "a.csv", '"Step","one - loss","two - loss"\n"1","0.5",""\n"2","0.4","9"\n')
    with pytest.raises(LogError, match="--run: 'one', 'two'"):
        load(path)
    assert lineage(load(path, run="two")) == {2: {"loss": (9,)}}


def test_a_folder_of_event_files_is_one_run(tmp_path):
    write(tmp_path, "events.out.tfevents.100.host", samples.events(run(1, 30)) + samples.event(30, bytes(3 << 20)))
    write(tmp_path, "events.out.tfevents.200.host", samples.events(run(21, 40, seed=1)))
    log = load(tmp_path)
    assert [attempt.branch_step for attempt in log.attempts] == [-1, 20]
    assert list(lineage(log)) == list(range(1, 41))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.log", "", "no training metrics"),
        ("a.log", random.Random(0).randbytes(5000), "no training metrics"),
        ("a.csv", "step,loss\n1,2".encode("utf-16"), "UTF-16"),
        ("a.gz", b"\x1f\x8b" + bytes(40), "cannot be read"),
        ("a.jsonl", '{"step": 1, "loss": 1}\n{"step": 1.5, "loss": 1}', "line 2: a step must be a whole number"),
        ("a.json", '{\n "log_history": [\n  {"step": 1,', "damaged or cut short"),
        ("a.csv", 'step,loss\n1,2\n2,"1,234"', "line 3: '1,234' in column 'loss'"),
        ("a.csv", "step;loss\n1.000;2,5\n2.000;2,4", "line 2: the step '1.000' is ambiguous"),
        ("a.csv", "step,loss\n1,2,5", "line 2: it has 3 cells"),
        ("a.csv", "step,loss,loss\n1,2,5", "two columns are named 'loss'"),
        ("events", samples.event(1, b"\x2a\x7f"), "record 1 of the event file is damaged"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(LogError, match=message):
        load(write(tmp_path, name, content))


@pytest.mark.parametrize("noise", ["some output of the model\n" * 100_000, "x" * 5_000_000 + "\n"], ids=len)
def test_memory_does_not_grow_with_unrelated_lines(tmp_path, monkeypatch, noise):
    monkeypatch.setattr(text, "MAX_LINE", 1 << 16)
    path = write(tmp_path, "a.log", "{\n" + noise + samples.verl_console(run()))
    tracemalloc.start()
    try:
        assert len(lineage(load(path))) == 60
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


STRAYS = [
    "[response] step:1 - add: 2 - result: 4",
    "iteration 3/10 | error: 0.5 |",
    '{"step": "add the numbers", "score": 1}',
    'Config: {"steps": -1, "optimizer": {"lr": 0.1}}',
]


@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("name", ["hf.log", "openrlhf.log", "verl.log"])
def test_a_sample_that_looks_like_a_log_line_changes_nothing(tmp_path, name, stray):
    writer, key, _ = FORMATS[name]
    log = load(write(tmp_path, name, f"Loading\n{stray}\n{writer(run(1, 20))}\n{stray}\n{writer(run(21, 60))}"))
    assert {step: values[key] for step, values in lineage(log).items()} == {
        row["step"]: (row["grad_norm"],) for row in run(1, 20) + run(21, 60)
    }
    assert log.reading.format == load(write(tmp_path, name, writer(run()))).reading.format


@pytest.mark.parametrize("count", [1, 200])
def test_console_lines_without_signals_are_kept(tmp_path, count):
    lines = "".join(f"step:{step} - val/accuracy:0.5\n" for step in range(count))
    for more in ([], run(count, count)):
        log = load(write(tmp_path, "a.log", lines + samples.verl_console(more)))
        assert (log.reading.format, list(lineage(log))) == ("verl console", list(range(count + len(more))))


@pytest.mark.parametrize("prefix", [" 0: ", "[default0]:", "2025-01-01T10:00:00.123Z ", "\0" * 9])
@pytest.mark.parametrize("name", ["plain.jsonl", "verl.jsonl", "nested.jsonl", "openrlhf.log", "megatron.out"])
def test_a_launchers_prefix_changes_nothing(tmp_path, name, prefix):
    content = FORMATS[name][0](run()[4::5])
    prefixed = "".join(prefix + line for line in content.splitlines(keepends=True))
    assert lineage(load(write(tmp_path, "a.log", prefixed))) == lineage(load(write(tmp_path, name, content)))


def test_nemo_rls_steps_run_on_through_its_epochs(tmp_path):
    def epoch(number, first):
        return f"===== Epoch {number}/3 =====\n" + samples.nemo_console(run(first, 60, seed=number))

    log = load(write(tmp_path, "a.log", epoch(1, 1) + epoch(2, 1)))
    assert (len(log.attempts), list(lineage(log))) == (1, list(range(1, 121)))
    assert list(lineage(load(write(tmp_path, "resumed.log", epoch(3, 51))))) == list(range(171, 181))


@pytest.mark.parametrize(("nan", "expected"), [(1, [("non_finite", 43)]), (0, [])], ids=["NaN loss", "loss scaling"])
def test_megatron_skipping_every_update_for_a_nan_loss_is_critical(tmp_path, nan, expected):
    skipped = "".join(
        f" iteration {step}/ 1000 | learning rate: 1.0E-04 | loss scale: 1.0 |"
        f" number of skipped iterations:   1 | number of nan iterations:   {nan} |\n"
        for step in range(41, 46)
    )
    report = analyze(str(write(tmp_path, "a.log", samples.megatron(run(last=40)) + skipped)), RuleSet())
    assert [(each.rule, each.step) for _, each in report.alarms if each.severity == "critical"] == expected


def test_a_learning_rate_alone_says_nothing_about_health(tmp_path):
    path = write(tmp_path, "a.jsonl", jsonl({"step": row["step"], "gn": row["grad_norm"], "lr": 1e-6} for row in run()))
    with pytest.raises(LogError, match=r"nothing that the rules can judge\. Its keys are 'gn', 'lr'"):
        analyze(str(path), RuleSet())
    assert analyze(str(path), RuleSet.parse({"rules": {"high": {"series": "lr", "above": 1e-7}}})).alarms
