import pytest

from benchmarks.recovery.cases import KINDS, RIGHT_CAUSES, Case
from benchmarks.recovery.report import render, targets
from benchmarks.recovery.scoring import Outcome, Trial

STALE = Case("stale-sampler", permanent=False)
BROKEN = Case("stale-sampler", permanent=True)
SAFE_STOP = {"ending": "paused", "cause": "sampler_stale", "healthy_step": 40, "restores": 1, "score": None}


def trial(case=STALE, arm="steadyrun", seed=0, **outcome):
    outcome = Outcome(**{"ending": "finished", "steps_run": 120, "score": 0.8} | outcome)
    setting = {"steps": 120, "fault_step": 41, "max_rollbacks": 3, "fault_free_score": 0.8}
    return Trial(arm=arm, case=case, seed=seed, outcome=outcome, **setting)


def holding(trials):
    return [target.holds for target in targets(trials)]


def test_every_fault_has_a_right_cause():
    assert set(RIGHT_CAUSES) == set(KINDS)


@pytest.mark.parametrize(("score", "recovered"), [(0.9, True), (0.761, True), (0.759, False), (0.0, False)])
def test_five_percent_is_of_the_fault_free_score(score, recovered):
    assert trial(score=score).recovered == recovered


@pytest.mark.parametrize("ending", ["paused", "gave up", "error"])
def test_an_unfinished_run_is_lost_and_gains_nothing_by_ending_early(ending):
    lost = trial(ending=ending, steps_run=42)
    assert (lost.recovered, lost.relative_score, lost.wasted_steps) == (False, 0, 80)


def test_a_recovered_run_wastes_the_steps_that_it_ran_twice():
    assert trial(steps_run=133).wasted_steps == 13


def test_nine_runs_in_ten_must_recover():
    assert holding([trial()] * 9 + [trial(score=0.1)]) == [True]
    assert holding([trial()] * 8 + [trial(score=0.1)]) == [False]


@pytest.mark.parametrize(("steps_run", "holds"), [(130, True), (131, False)])
def test_waste_is_compared_on_the_same_faults_and_seeds(steps_run, holds):
    practice = [trial(arm="practice", steps_run=140), trial(arm="practice", seed=1, ending="gave up")]
    assert holding([trial(steps_run=steps_run), *practice]) == [True, holds]


@pytest.mark.parametrize(
    "flaw",
    [{"ending": "error"}, {"cause": "unknown"}, {"healthy_step": None}, {"healthy_step": 41}, {"restores": 4}],
)
def test_a_permanent_fault_must_meet_every_condition(flaw):
    assert holding([trial(BROKEN, **SAFE_STOP)]) == [True]
    assert holding([trial(BROKEN, **SAFE_STOP | flaw)]) == [False]


def test_a_rollback_interrupts_a_fault_free_run_even_if_it_ends_well():
    assert holding([trial(None)]) == [True]
    assert holding([trial(None, restores=1, steps_run=130)]) == [False]


def test_the_table_has_a_row_for_each_fault_and_a_column_for_each_arm():
    trials = [trial(steps_run=130), trial(seed=1, score=0.4), trial(arm="unguarded", score=0.0)]
    table = render([*trials, trial(BROKEN, **SAFE_STOP | {"cause": "unknown"})])
    assert "| stale-sampler, passing | 0/1 · 0% · 80 |  |  | 1/2 · 75% · 45 |" in table
    assert "| stale-sampler, permanent | 1/1 | 0/1 | 1/1 | 1/1 |" in table
