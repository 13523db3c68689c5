"""A chart's data over HTTP, beside TensorBoard's server once that has the whole run in memory."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPConnection
from itertools import chain, islice
from pathlib import Path

from benchmarks.filling import Feed
from benchmarks.results import Result, Target
from benchmarks.serving import Served, free_port, listening, serve, wait_for
from benchmarks.timing import interleave
from benchmarks.trackers.rivals import US, Rival, compare, environment, installed, python
from benchmarks.workload import LEVELS, Row, rows
from tests.support import step_record

# What TensorBoard keeps of a series by default.
POINTS = 1000
SPIKES, SPIKE = 20, 50.0
CHARTED = "perf/throughput"
# With neighbours, each of a series' blocks lies on a database page of its own, as in a run with many series.
NAMES = (CHARTED, "perf/mfu", "timing_s/gen", "timing_s/save")
# The run is live: its last steps came singly, with all 50 series, and most are not packed yet.
RECENT = 200
LONG = "long"

WRITE_EVENTS = """
import json, pathlib
from benchmarks.trackers.drivers.tensorboard import Driver
driver = Driver(pathlib.Path("logs/run"))
for step, row in enumerate(json.loads(pathlib.Path("rows.json").read_text()), 1):
    driver.log(row, step)
driver.finish()
"""


def spiked(steps: int) -> Iterator[Row]:
    """The spikes are far enough apart to be told from each other on a chart."""
    rng, part = random.Random(steps), steps // SPIKES
    spikes = {start + rng.randrange(part * 9 // 10) for start in range(0, steps, part)}
    early = rows(steps - RECENT, {name: LEVELS[name] for name in NAMES})
    for index, row in enumerate(chain(early, rows(RECENT))):
        yield row | {CHARTED: row[CHARTED] * SPIKE} if index in spikes else row


def spikes_among(values: list[float]) -> int:
    return sum(value > LEVELS[CHARTED] * SPIKE / 2 for value in values)


class Chart:
    """On a new connection each time: on a kept one, TensorBoard's answers often wait 40 ms for a delayed ACK."""

    def __init__(self, port: int, path: str, **headers: str) -> None:
        self._connection, self._path, self._headers = HTTPConnection("127.0.0.1", port, timeout=60), path, headers

    def fetch(self) -> bytes | None:
        self._connection.request("GET", self._path, headers=self._headers)
        answer = self._connection.getresponse()
        body = answer.read()
        self._connection.close()
        return body if answer.status == HTTPStatus.OK else None

    def seconds(self) -> float:
        started = time.perf_counter()
        if self.fetch() is None:
            raise RuntimeError(f"{self._path} was refused")
        return time.perf_counter() - started


class LiveChart(Chart):
    """A step arrives before each request, so that no two answers are alike."""

    def __init__(self, served: Served, steps: int) -> None:
        path = f"/api/v1/runs/run-{steps}/series?name={CHARTED}&points={POINTS}"
        super().__init__(int(served.url.rpartition(":")[2]), path, Authorization=f"Bearer {served.token}")
        self._feed, data = Feed(served, f"run-{steps}"), chain(spiked(steps), rows(2**62))
        self._feed.send_rows(islice(data, steps - RECENT))
        self._records = (step_record(step, row) for step, row in enumerate(data, steps - RECENT + 1))
        for record in islice(self._records, RECENT):
            self._feed.send(record)

    def seconds(self) -> float:
        self._feed.send(next(self._records))
        return super().seconds()


@contextmanager
def tensorboard(rival: Rival, steps: int) -> Iterator[Chart]:
    with tempfile.TemporaryDirectory(prefix="steadyrun-bench-") as name:
        home, port = Path(name), free_port()
        (home / "rows.json").write_text(json.dumps([{CHARTED: row[CHARTED]} for row in spiked(steps)]))
        python(rival, ["-c", WRITE_EVENTS], home)
        command = [rival.python, "-m", "tensorboard.main", f"--logdir={home}/logs", "--load_fast=true"]
        with listening([*command, "--host=127.0.0.1", f"--port={port}"], port, environment(home)):
            chart = Chart(port, f"/data/plugin/scalars/scalars?run=run&tag={CHARTED}")
            wait_for(lambda: (body := chart.fetch()) and json.loads(body)[-1][1] == steps, "its loading", pause=0.2)
            yield chart


def measure(quick: bool) -> list[Result]:
    steps = 20_000 if quick else 100_000
    with serve() as served, tensorboard(installed(quick)["TensorBoard"], steps) as theirs:
        charts = {US: LiveChart(served, steps), LONG: LiveChart(served, 10 * steps), "TensorBoard": theirs}
        times = interleave({name: chart.seconds for name, chart in charts.items()}, 30 if quick else 100)
        answers = {name: json.loads(chart.fetch() or b"") for name, chart in charts.items()}
    values = {name: answers[name]["values"] for name in (US, LONG)}
    values["TensorBoard"] = [value for _, _, value in answers["TensorBoard"]]
    if any(not 0.9 * POINTS <= len(each) <= POINTS for each in values.values()):
        raise RuntimeError(f"the charts have unlike numbers of points: {[len(each) for each in values.values()]}")
    kept, short = {name: spikes_among(each) for name, each in values.items()}, f"{steps:,} steps"
    long = {US: times.pop(LONG), short: times[US]}
    return [
        compare(f"Chart data for {short}", times, float, "s", Target("≤", 0.5, of="TensorBoard")),
        compare(f"Chart data for {10 * steps:,} steps", long, float, "s", Target("≤", 3, of=short)),
        Result(f"The first request for those {10 * steps:,}, with nothing in memory", long[US][0], "s"),
        Result(
            f"One-step spikes in either chart, of {SPIKES}",
            min(kept[US], kept[LONG]),
            "",
            {"TensorBoard": kept["TensorBoard"]},
            Target("≥", SPIKES),
        ),
    ]
