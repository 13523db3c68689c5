import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dashboard.charts.frame import Frame
from dashboard.charts.heatmaps import histogram_figure, layers_figure
from dashboard.charts.lines import Line, line_figure
from dashboard.pages.fleet import sparkline
from monitor.views import HistogramView, SeriesView
from tests.dashboard.runs import Look, steady
from tests.support import Sender, step_record
from trainer_agent.protocol import HISTOGRAM_EDGES, HISTOGRAM_SIZE


def series(values):
    return SeriesView(steps=list(range(len(values))), values=values)


def counts_of(log_ratios):
    return np.bincount(np.searchsorted(HISTOGRAM_EDGES, log_ratios), minlength=HISTOGRAM_SIZE).tolist()


def test_thinning_keeps_spikes_and_nans_and_zooming_brings_every_point(collector):
    odd = {7_001: 900.0, 13_337: math.nan, 15_000: -math.inf}
    records = [step_record(step, {"custom": odd.get(step, 1 + step % 7 / 100)}) for step in range(1, 20_001)]
    Sender(collector).send(*records)
    look = Look(collector, "runs/run")
    (drawn,), (marks,) = look.traces("lines:custom", "line"), look.traces("lines:custom", "non-finite")
    assert len(drawn["x"]) <= 800
    assert (7_001, 900.0) in zip(drawn["x"], drawn["y"], strict=True)
    assert list(zip(marks["x"], marks["text"], strict=True)) == [(13_337, "NaN"), (15_000, "-∞")]
    (zoomed,) = Look(collector, "runs/run?from=7000&to=7500").traces("lines:custom", "line")
    assert zoomed["x"] == list(range(7000, 7501))


def test_a_range_inside_a_failure_keeps_the_baseline_from_before_it(collector):
    values = {step: steady(step)["grad_norm"] * (100 if step > 200 else 1) for step in range(1, 211)}
    Sender(collector).send(*(step_record(step, {"grad_norm": value}) for step, value in values.items()))
    (band,) = Look(collector, "runs/run?from=195&to=210").traces("lines:grad_norm", "band")
    assert 0.2 < max(band["y"]) < 0.4


@pytest.mark.parametrize("bounds", [(0.8, 1.28), (1 - 3e-4, 1 + 4e-4)])
def test_heat_maps_put_mass_on_the_right_side_of_the_clip_bounds(bounds):
    reach = math.log(bounds[1])
    calm = np.random.default_rng(0).normal(0, reach / 10, 1000)
    histogram = HistogramView(
        name="", steps=[0, 1], counts=[counts_of(calm), counts_of([*calm[:900], *[3 * reach] * 100])]
    )
    histogram.counts[1][-1] = 1
    figure = histogram_figure(Frame(0, 1), histogram, {"low": series([bounds[0]] * 2), "high": series([bounds[1]] * 2)})
    heat = figure["data"][0]
    low, high = (trace["y"][0] for trace in figure["data"] if trace.get("meta") == "bound")
    shares, rows = np.nan_to_num(10 ** np.array(heat["z"])), np.array(heat["y"])
    assert low < 0 < high < rows[-1]
    assert shares.sum(axis=0) == pytest.approx([1, 1], abs=0.02)
    assert shares[rows[:-1] >= high].sum(axis=0) == pytest.approx([0, 0.1], abs=0.005)
    assert [trace["x"] for trace in figure["data"] if trace.get("meta") == "non-finite"] == [[1]]


def test_the_layer_that_grew_stands_out():
    layers = {"model.layers.0": series([5.0] * 50), "model.layers.1": series([0.1] * 45 + [3.0] * 4 + [math.nan])}
    heat, marks = layers_figure(Frame(0, 49), layers)["data"]
    assert (heat["z"][0][-2], heat["z"][1][0], heat["z"][1][-2]) == (0, 0, 1)
    assert marks["x"] == [49]


@pytest.mark.filterwarnings("error")
@given(st.lists(st.floats() | st.just(sys.float_info.max), min_size=1, max_size=60), st.sampled_from(["", "log"]))
def test_any_numbers_give_a_usable_axis(values, scale):
    low, high = line_figure(Frame(0, 60, scale), [Line("x", series(values))], "grad_norm")["layout"]["yaxis"]["range"]
    assert -math.inf < low < high < math.inf
    assert "nan" not in sparkline(values)
    layers_figure(Frame(0, 60), {"layer": series(values)})
