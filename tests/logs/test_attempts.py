import pytest

from monitor.logs.analysis import analyze
from monitor.rules import Engine, RuleSet, Sample
from tests.logs import samples
from tests.logs.samples import jsonl, lineage, load, run, without, write


def branches(tmp_path, rows):
    log = load(write(tmp_path, "a.jsonl", jsonl(rows)))
    return [(attempt.parent.number, attempt.branch_step) for attempt in log.attempts[1:]], lineage(log)


@pytest.mark.parametrize(
    ("rows", "expected", "steps"),
    [
        (run(1, 30) + run(11, 20, seed=1), [(1, 10)], range(1, 21)),
        (run(1, 30) + run(11, 11, seed=1), [(1, 10)], range(1, 12)),
        (run(1, 30) + run(1, 40, seed=1), [(1, 0)], range(1, 41)),
        (run(21, 30) + run(1, 5, seed=1), [(1, 0)], range(1, 6)),
        (run(1, 30) + run(21, 40, seed=1) + run(11, 15, seed=2), [(1, 20), (1, 10)], range(1, 16)),
        (run(1, 30) + run(11, 40, seed=1) + run(31, 50, seed=2), [(1, 10), (2, 30)], range(1, 51)),
        (run(10, 40)[::10] + run(15, 45, seed=1)[::10], [(1, 14)], [10, 15, 25, 35, 45]),
    ],
)
def test_a_restart_is_an_attempt(tmp_path, rows, expected, steps):
    found, kept = branches(tmp_path, rows)
    assert (found, list(kept)) == (expected, list(steps))
    last = {row["step"]: row["reward"] for row in rows}
    assert all(values["reward"] == (last[step],) for step, values in kept.items())


@pytest.mark.parametrize(
    "order",
    [
        [*range(10), *range(15, 30), *range(10, 15)],
        [1, 0, *range(2, 30)],
        [index for step in range(30) for index in (step, max(step - 3, 0))],
        [*range(30), *range(30)],
    ],
    ids=["late", "swapped", "ranks repeat each other", "the file twice"],
)
def test_late_and_repeated_lines_are_no_restart(tmp_path, order):
    rows = run(1, 30)
    assert branches(tmp_path, [rows[index] for index in order]) == branches(tmp_path, rows)


def test_lines_without_signals_neither_restart_nor_advance_the_run(tmp_path):
    side = [{"step": 5000, "ray/gpu": 1}, {"step": 10, "val": 1}, {"step": 10, "val": 2}]
    found, kept = branches(tmp_path, run(1, 20) + side + run(21, 30) + [{"step": 25, "val": 3}] + run(26, 27, seed=1))
    assert found == [(1, 25)]
    assert (kept[10]["val"], kept[25].keys()) == ((1, 2), {"grad_norm", "reward", "val"})


def test_several_updates_of_a_step_are_all_kept(tmp_path):
    _, kept = branches(tmp_path, [{"step": 1, "grad_norm": norm} for norm in (1, 50, 2)])
    assert kept[1]["grad_norm"] == (1, 50, 2)


@pytest.mark.parametrize("start", [0, 1])
def test_steps_that_start_again_each_epoch_run_on(tmp_path, start):
    rows = [row | {"epoch": epoch} for epoch in range(3) for row in run(start, start + 9, seed=epoch)]
    found, kept = branches(tmp_path, rows)
    assert (found, list(kept)) == ([], list(range(start, start + 30)))


@pytest.mark.parametrize("bar", [False, True])
def test_without_steps_an_epoch_that_goes_back_is_a_restart(tmp_path, bar):
    rows = run(1, 30) + run(11, 20, seed=1)
    plain = "".join(f"{without(row) | {'epoch': row['step'] / 100}}\n" for row in rows)
    log = load(write(tmp_path, "a.log", samples.hf_console(rows) if bar else plain))
    assert [attempt.branch_step for attempt in log.attempts] == [-1, 10]
    assert list(lineage(log)) == list(range(1, 21))


def test_each_attempt_is_judged_from_its_own_past(tmp_path):
    start, first, second = run(1, 40), run(41, 90, breaks_at=50), run(41, 120, breaks_at=100, seed=1)
    report = analyze(str(write(tmp_path, "a.jsonl", jsonl(start + first + second))), RuleSet())
    for number, rows in enumerate([start + first, start + second], 1):
        engine = Engine()
        fed = (Sample(row["step"], {key: [value] for key, value in without(row).items()}) for row in rows)
        events = [event for sample in fed for event in engine.feed(sample)]
        live = [event.incident for event in events if event.kind in ("opened", "escalated")]
        assert live[-1].severity == "critical"
        assert [incident for attempt, incident in report.alarms if attempt == number] == live
