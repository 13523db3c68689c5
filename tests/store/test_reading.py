import random

import numpy as np

from monitor.situation import Situation
from monitor.store.memo import Memo, RunMemo
from monitor.store.reading import read_series
from monitor.store.runs import find_run
from monitor.store.thinning import summarise_counts
from tests.support import Sender, step_record
from trainer_agent.protocol import HISTOGRAM_SIZE


def test_series_stay_right_while_a_watched_run_grows(collector):
    rng, sender, step = random.Random(0), Sender(collector), 0
    logged = {"x": [], "late": []}
    for size in [1, 3, 600, 2, 300, 300, 1, 700, 5, 520, 9]:
        records = []
        for step in range(step + 1, step + size + 1):  # noqa: B020
            values = {
                name: [rng.random() for _ in range(rng.randrange(3))] for name in ["x", "late"][: 1 + step // 900]
            }
            records.append(step_record(step, values))
            for name, numbers in values.items():
                logged[name] += [(step, number) for number in numbers]
        sender.send(*records)
        for start, end in [(0, step), sorted(rng.choices(range(step + 1), k=2))]:
            whole, thinned = (collector.core.queries.series("run", list(logged), n, start, end) for n in (None, 12))
            for name, points in logged.items():
                expected = [point for point in points if start <= point[0] <= end]
                assert list(zip(whole[name].steps, whole[name].values, strict=True)) == expected
                shown = list(zip(thinned[name].steps, thinned[name].values, strict=True))
                assert len(set(shown)) == len(shown) <= 12
                by_value = sorted(expected, key=lambda point: point[1])
                assert {*expected[:1], *expected[-1:], *by_value[:1], *by_value[-1:]} <= set(shown) <= set(expected)


def test_a_run_that_takes_a_deleted_ones_ids_shows_its_own_values(collector):
    for value in (1.0, 2.0):
        sender = Sender(collector, attempt_id="same")
        sender.send(*(step_record(step, {"x": value}) for step in range(600)))
        sender.send(step_record(600, {"x": value}))
        assert set(collector.series("run", "x", points=8)["values"]) == {value}
        sender.send({"type": "state", "state": "finished"})
        collector.http.delete("/api/v1/runs/run").raise_for_status()


def test_a_slow_reader_is_not_given_blocks_from_after_it_began(collector):
    sender, memo, database = Sender(collector), RunMemo(Memo(), 0), collector.core.database

    def last_step(situation):
        return read_series(situation.db, situation.line, ["x"], points=8, memo=memo)["x"][0][-1]

    sender.send(*(step_record(step, {"x": 1.0}) for step in range(600)))
    with database.read() as slow, database.read() as quick:
        early = Situation(slow, find_run(slow, "run"))
        sender.send(*(step_record(step, {"x": 1.0}) for step in range(600, 1200)))
        assert last_step(Situation(quick, find_run(quick, "run"))) == 1199
        assert last_step(early) == 599


def test_the_memo_forgets_what_was_used_least_recently():
    memo = Memo(limit=250_000)
    for key in "abab":
        memo.put(key, key.upper(), 100_000)
    memo.get("a")
    memo.put("c", "C", 100_000)
    assert [memo.get(key) for key in "abc"] == ["A", None, "C"]


def test_each_column_of_a_long_heat_map_adds_up_exactly_the_steps_that_it_names(collector):
    counts = np.random.default_rng(0).integers(0, 1000, (1800, HISTOGRAM_SIZE))
    sender = Sender(collector)
    for steps in (range(600), range(600, 1200), range(1200, 1750), range(1750, 1800)):
        sender.send(*(step_record(step, {}, histograms={"h": counts[step].tolist()}) for step in steps))
    for start, end, points in [(0, 1799, 4), (333, 1777, 3), (0, 1799, 200)]:
        (found,) = collector.get("run", "histograms", start=start, end=end, points=points)
        firsts = [start, *(step + 1 for step in found["steps"][:-1])]
        assert found["steps"][-1] == end
        assert found["counts"] == np.add.reduceat(counts[: end + 1], firsts).tolist()


def test_a_histogram_with_steps_out_of_order_has_no_summary():
    steps, counts = np.arange(512), np.ones((512, HISTOGRAM_SIZE), np.int64)
    assert summarise_counts(steps, counts)
    assert not summarise_counts(np.roll(steps, 1), counts)


def test_the_last_details_come_from_tails_blocks_and_earlier_attempts(collector):
    def send(sender, steps):
        sender.send(*(step_record(step, {}, details={"d": step} if step % 100 == 0 else {}) for step in steps))

    first = Sender(collector)
    for steps in (range(600), range(600, 1200), range(1200, 1500)):
        send(first, steps)
    send(Sender(collector, branch_step=1350), range(1351, 1401))
    for end, limit in [(2000, 1), (2000, 11), (850, 5), (250, 10)]:
        found = [each["value"] for each in collector.get("run", "details", name="d", end=end, limit=limit)]
        assert found == list(range(0, min(end, 1400) + 1, 100))[-limit:]
