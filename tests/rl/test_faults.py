import math

import pytest

from trainer_agent.probe import summarise
from trainer_agent.protocol import Signal
from trainer_agent.rl.config import FaultConfig
from trainer_agent.rl.errors import InputError, SyncError
from trainer_agent.rl.faults import Effects, Faults
from trainer_agent.rl.loop import train
from trainer_agent.rl.unguarded import Unguarded


def struck(steps, **fault):
    """Those of `steps` that the fault changes. None among them stands for a resync."""
    faults, found = Faults([FaultConfig(step=3, **fault)]), []
    for step in steps:
        if step is None:
            faults.sampler_was_reset()
            continue
        faults.begin_step(step)
        found += [step] * (faults.at(step, step) != Effects())
    return found


def test_a_fault_that_could_never_strike_is_refused(make_config):
    with pytest.raises(InputError, match="the last is 0"):
        train(make_config({"faults": [{"kind": "nan-gradient", "step": 2, "rank": 1}]}))


def test_a_stale_sampler_outlasts_a_rollback_but_not_a_resync():
    assert struck([1, 2, 3, 4, 2, 3], kind="stale-sampler") == [3, 4, 2, 3]
    assert struck([1, 2, 3, 4, None, 2, 3], kind="stale-sampler") == [3, 4]
    assert struck([1, None, 2, 3], kind="stale-sampler") == [3]


def test_a_passing_fault_wears_off_and_a_permanent_one_is_met_again():
    assert struck([2, 3, 4, None, 2, 3, 4], kind="lr-spike", duration=3) == [3, 4, 2]
    assert struck([2, 3, 4, None, 2, 3, 4], kind="stale-sampler", permanent=True) == [3, 4, 3, 4]


def test_poison_stays_with_its_data():
    assert struck([2, 3, 4, 5, 2, 3], kind="poisoned-batches", duration=2) == [3, 4, 3]
    assert Faults([FaultConfig(kind="poisoned-batches", step=3, duration=2)]).at(3, data_step=5) == Effects()


class Watcher:
    """Keeps each step's signals and does nothing about them."""

    def __init__(self):
        self.seen = []
        self._rest = Unguarded()

    def __getattr__(self, name):
        return getattr(self._rest, name)

    def merge(self, drained):
        self.seen.append(summarise(drained).values)


@pytest.mark.parametrize(
    "kind",
    ["stale-sampler", "partial-sync", "quantised-sampler", "wrong-temperature", "raw-logprobs", "shifted-logprobs"],
)
def test_sampler_faults_part_the_logprobs_for_as_long_as_they_last(make_config, kind):
    watcher = Watcher()
    train(
        make_config({"rollout.temperature": 0.7, "faults": [{"kind": kind, "step": 2, "duration": 2}]}), agent=watcher
    )
    gaps = [values[Signal.MISMATCH_ABS_MEAN][0] for values in watcher.seen]
    assert max(gaps[0], gaps[3]) < 1e-5
    assert min(gaps[1], gaps[2]) > 1e-3


def test_other_faults(make_config):
    def run(kind, **options):
        return train(make_config({"steps": 3, "faults": [{"kind": kind, "step": 2, **options}]})).history

    healthy = train(make_config({"steps": 3})).history
    assert [report.lr / healthy[0].lr for report in run("lr-spike", size=5)] == pytest.approx([1, 5, 5])
    assert [report.lr / healthy[0].lr for report in run("lr-ramp", size=2)] == pytest.approx([1, 2, 4])
    assert run("poisoned-batches")[1].reward == pytest.approx(1 - healthy[1].reward)
    assert [report.reward for report in run("dead-reward")] == [healthy[0].reward, 0, 0]
    assert math.isnan(run("nan-gradient")[1].grad_norms[0])


@pytest.mark.parametrize("kind", ["stale-sampler", "partial-sync"])
def test_the_checksum_catches_a_sync_that_did_not_take(make_config, kind):
    with pytest.raises(SyncError, match="weights of step 2"):
        train(make_config({"sampler.verify_every": 1, "faults": [{"kind": kind, "step": 3}]}))
