import math
import time

import pytest

from dashboard.live import Watcher, Wish
from dashboard.pacing import REST_PER_SECOND, Pacer
from tests.dashboard.runs import ONSET, healthy_run, train
from tests.support import TOKEN, wait_for


def test_tabs_queue_for_their_rests():
    pacer = Pacer()
    first, second = pacer.rest("lines", 60), pacer.rest("lines", 60)
    assert second - first == pytest.approx(60 * REST_PER_SECOND)
    assert pacer.rest("page", 0) <= time.monotonic()


def test_a_busy_collector_holds_back_redraws_but_not_the_verdict_or_what_is_asked_for(collector):
    sender, pacer = healthy_run(collector), Pacer()
    for work in ("page", "lines"):
        pacer.rest(work, math.inf)
    watcher = Watcher(collector.core, "/ui/", TOKEN, pacer)

    def pushed(turn=1, charts=("lines:reward",)):
        return "".join(watcher.updates(Wish(url="/ui/runs/run", turn=turn, charts=list(charts))))

    for step in (ONSET, ONSET + 1):
        assert '"key":"lines:reward"' in pushed()
        train(sender, step, step)
    late = wait_for(pushed)
    assert f"Step {ONSET + 1}" in late
    assert '"key":' not in late
    assert '"key":"lines:grad_norm"' in pushed(charts=["lines:reward", "lines:grad_norm"])
    assert '"key":"lines:reward"' in pushed(turn=2)
