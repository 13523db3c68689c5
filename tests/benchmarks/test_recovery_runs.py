import pytest

from benchmarks.recovery.arms import run_arm
from benchmarks.recovery.cases import ARMS, Case, Setting
from benchmarks.recovery.trials import run_trials

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_the_arms_on_a_stale_sampler_and_that_reusing_steps_changes_nothing(tmp_path):
    setting = Setting(seed=1, steps=54, model=tmp_path / "warm-up")
    passing, permanent = Case("stale-sampler", permanent=False), Case("stale-sampler", permanent=True)
    trials = run_trials(setting, ["stale-sampler"], ARMS, tmp_path / "results")
    outcomes = {(trial.case, trial.arm): trial.outcome for trial in trials}

    (fault_free,) = {outcomes[None, arm].checksum for arm in ARMS}
    assert outcomes[passing, "unguarded"].checksum != fault_free
    assert outcomes[passing, "practice"].restores == 1
    assert outcomes[passing, "no-remedy"].ending == "paused"
    assert outcomes[passing, "steadyrun"].checksum == fault_free
    assert outcomes[permanent, "practice"].ending != "finished"
    assert (outcomes[permanent, "steadyrun"].ending, outcomes[permanent, "steadyrun"].cause) == (
        "paused",
        "sampler_stale",
    )
    assert run_arm("steadyrun", setting.config(passing, tmp_path / "computed")) == outcomes[passing, "steadyrun"]
