"""Against NeMo-RL's own code, from a checkout on the path. Skipped without one."""

import importlib.util
import json
import re
import sys
import threading
from unittest.mock import patch

import pytest

from tests.supervisor.running import supervised, until
from trainer_agent.protocol import Histogram

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("nemo_rl"), reason="needs NeMo-RL")]


@pytest.fixture
def nemo():
    from tests.integrations.nemo_rl import training

    return training


def the_run(collector):
    (run,) = collector.http.get("/api/v1/runs").json()["runs"]
    return run["id"]


def values(collector, name):
    return collector.series(the_run(collector), name)["values"]


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["loss_fn.force_on_policy_ratio=true"],
        ["loss_fn.sequence_level_importance_ratios=true", "loss_fn.token_level_loss=false"],
    ],
    ids=["grpo", "on policy", "gspo"],
)
def test_it_measures_what_nemo_does_and_changes_nothing(nemo, tmp_path, collector, overrides):
    plain = nemo.train(nemo.setup(tmp_path / "plain", 6, *overrides), guarded=False)
    guarded = nemo.train(nemo.setup(tmp_path / "guarded", 6, *overrides))
    assert guarded.policy.logits.any()
    assert guarded.policy.logits.equal(plain.policy.logits)
    assert "train" not in vars(guarded.policy)
    assert not guarded.logger.loggers

    pairs = {"token_mult_prob_error": "token_mult_prob_error", "mismatch/k3": "gen_kl_error", "grad_norm": "grad_norm"}
    for ours, theirs in pairs.items():
        assert len(values(collector, ours)) == 6
        assert values(collector, ours) == pytest.approx(values(collector, f"train/{theirs}"), rel=1e-3)
    if not overrides:
        highest = [2.718281828**each for each in values(collector, "policy/log_ratio_max")]
        assert highest == pytest.approx(values(collector, "train/probs_ratio_max"), rel=1e-4)
        assert values(collector, "tokens") == [16 * nemo.LENGTH] * 6
        counts = collector.get(the_run(collector), "histograms", name=Histogram.POLICY_TOKEN.value)[0]["counts"]
        assert [sum(row) for row in counts] == [16 * nemo.LENGTH] * 6


def test_workers_without_steadyrun_cost_only_the_policy_ratio(nemo, tmp_path, collector, caplog):
    with patch.dict(sys.modules):
        import trainer_agent.integrations.nemo_rl  # noqa: F401

        loads = nemo.cloudpickle.loads

        def loads_elsewhere(data):
            with patch.dict(sys.modules, {name: None for name in sys.modules if name.startswith("trainer_agent")}):
                return loads(data)

        with patch.object(nemo.cloudpickle, "loads", loads_elsewhere):
            nemo.train(nemo.setup(tmp_path, 4))
    assert caplog.text.count("not watching the policy ratio") == 1
    assert len(values(collector, "mismatch/k3")) == 4


def test_alone_it_pauses_stops_and_continues_its_run(nemo, tmp_path, collector):
    def stop_once_paused(run_id):
        until(collector, run_id, lambda run: run["state"] == "paused")
        collector.post(run_id, "stop")

    def before_step(sampler):
        if sampler.step == 12:
            from tests.support import wait_for

            wait_for(lambda: collector.http.get("/api/v1/runs").json()["runs"], 20)
            collector.post(the_run(collector), "pause").raise_for_status()
            wait_for(lambda: collector.get(the_run(collector), "commands")[0]["state"] == "delivered", 20)
            threading.Thread(target=stop_once_paused, args=[the_run(collector)], daemon=True).start()

    stopped = nemo.train(nemo.setup(tmp_path, 20, before_step=before_step))
    assert stopped.policy_generation.step < 15
    assert collector.get(the_run(collector))["state"] == "stopped"
    resumed = nemo.train(nemo.setup(tmp_path, 20))
    assert min(resumed.policy_generation.prompts) == 11
    assert collector.series(the_run(collector), "train/reward")["steps"] == list(range(1, 21))


@pytest.mark.timeout(600)
def test_under_the_supervisor_a_stale_sampler_is_rolled_back(tmp_path, collector):
    command = [sys.executable, "-m", "tests.integrations.nemo_rl.training", tmp_path, 38]
    with supervised(tmp_path, "--checkpoints", tmp_path / "saves", "--", *command) as job:
        assert job.wait(500) == 0
    (rollback,) = collector.get(job.run_id, "commands")
    assert (rollback["action"], rollback["state"], rollback["to_step"]) == ("rollback", "done", 30)
    assert "sampler agrees" in rollback["detail"]
    assert re.search(r"resumed from (\d+)", job.out)[1] == "30"
    errors = collector.series(job.run_id, "token_mult_prob_error")
    assert errors["steps"] == list(range(1, 61))
    assert max(errors["values"]) < 1.05
    assert json.loads((tmp_path / "saves/step_60/training_info.json").read_text())["total_steps"] == 60


def test_a_relaunch_skips_data_and_a_supervisor_s_hold_pauses(nemo, tmp_path, monkeypatch):
    from trainer_agent.integrations.relay import FOLDER_VARIABLE, SKIP_VARIABLE, Relay

    plain = nemo.train(nemo.setup(tmp_path / "plain", 16), guarded=False).policy_generation.prompts
    nemo.train(nemo.setup(tmp_path, 10), guarded=False)
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    monkeypatch.setenv(SKIP_VARIABLE, "3")
    relay, job = Relay(tmp_path), nemo.setup(tmp_path, 13)
    relay.hold(True)
    training = threading.Thread(target=nemo.train, args=[job], daemon=True)
    training.start()
    training.join(5)
    assert list(job.policy_generation.prompts) == [11]
    relay.hold(False)
    training.join(30)
    assert job.policy_generation.prompts == {step: plain[step + 3] for step in (11, 12, 13)}
    assert [record.get("step") for record in relay.receive()] == [None, 11, 12, 13]
