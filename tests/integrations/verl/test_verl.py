"""verl's own task runner, trainer, queue, workers and FSDP2 engine, under the guard. See cpu.py for what stands in."""

import json
import re
import threading
from pathlib import Path

import pytest

from monitor.logs.entries import Reading
from monitor.logs.log import Log
from monitor.supervisor.vault import Vault, finished_saves
from tests.supervisor.running import until
from tests.support import wait_for
from trainer_agent.errors import SteadyrunError
from trainer_agent.protocol import Remedies

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

MANUAL = (Path(__file__).parents[3] / "docs/verl.md").read_text()
GUARD = re.search(r"trainer\.checkpoint_callback_class=\S+", MANUAL)[0]
SETTINGS = re.findall(r"^ +(\+trainer\.steadyrun\.\S+)", MANUAL, re.MULTILINE)
UPDATES = 2


@pytest.fixture
def train(shared, tmp_path):
    from tests.integrations.verl import training

    def run(steps, *overrides, folder="out", **hooks):
        config = training.configure(shared, tmp_path / folder, f"trainer.total_training_steps={steps}", *overrides)
        return training.train(config, **hooks)

    return run


def option(**values):
    return [f"++trainer.steadyrun.{name}={value}" for name, value in values.items()]


def command(collector, run_id, action, **body):
    """Returns once it is delivered. With `wait_for_verdict`, the trainer then acts at the end of the present step."""
    until(collector, run_id, lambda run: run["step"] > 0)
    sent = collector.post(run_id, action, **body).raise_for_status().json()["id"]
    wait_for(
        lambda: any(each["id"] == sent and each["state"] != "pending" for each in collector.get(run_id, "commands"))
    )


def test_on_two_ranks_it_measures_what_verl_does_and_changes_nothing(train, collector, tmp_path, caplog):
    common = ["trainer.n_gpus_per_node=2", "trainer.save_freq=3", "trainer.max_actor_ckpt_to_keep=2"]
    common += ["data.max_response_length=8", "trainer.val_before_train=true", "trainer.test_freq=4"]
    plain = train(8, *common, folder="plain")
    assert not collector.http.get("/api/v1/runs").json()["runs"]
    assert train(8, *common, GUARD, *SETTINGS, *option(run_id="r", every=2)) == plain
    assert "Not watching" not in caplog.text
    assert "no longer watching" not in caplog.text

    def values(name):
        return collector.series("r", name)["values"]

    norms = values("grad_norm")
    assert len(norms) == 8 * UPDATES
    assert [sum(norms[at : at + 2]) / 2 for at in range(0, 16, 2)] == pytest.approx(values("actor/grad_norm"))
    assert values("grad_clipped") == [float(norm > 0.9) for norm in norms]
    assert values("mismatch/k1") == pytest.approx(values("rollout_corr/kl"), rel=1e-3, abs=1e-7)
    assert values("mismatch/k3") == pytest.approx(values("rollout_corr/k3_kl"), rel=1e-2)
    assert values("reward") == pytest.approx(values("critic/score/mean"))
    assert values("truncated_fraction") == [6 / 16] * 8
    assert values("sampler/lag") == [0] * 8
    assert values("policy/kl") == pytest.approx(values("actor/ppo_kl"), abs=1e-3)
    histograms = {each["name"]: each["counts"] for each in collector.get("r", "histograms")}
    for name in ("policy/token", "mismatch/token"):
        assert [sum(row) for row in histograms[name]] == [16 * each for each in values("response_length/mean")]
    assert collector.series("r", "val-core/toy/reward/mean@1")["steps"] == [0, 4, 8]

    # verl's rotation neither counts our restore points nor takes them.
    kept = {
        name: sorted(path.parent.name for path in (tmp_path / name).glob("global*/actor")) for name in ("plain", "out")
    }
    assert kept["out"] == kept["plain"] == ["global_step_6", "global_step_8"]
    points = [each for each in collector.get("r", "checkpoints") if not each["gone"]]
    assert points
    assert all(len(list(Path(each["path"]).glob("actor/model_*"))) == 2 for each in points)


def test_a_drifting_sampler_is_rolled_back_then_people_steer_and_a_requeue_continues(
    train, collector, tmp_path, monkeypatch
):
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "log.jsonl"))
    settings = [GUARD, "trainer.save_freq=5", "trainer.max_actor_ckpt_to_keep=1", "trainer.logger=[file]"]
    settings += ["actor_rollout_ref.actor.optim.lr=1e-4", *option(run_id="r", wait_for_verdict=True)]
    seen = []

    def resume_once_paused():
        until(collector, "r", lambda run: run["state"] == "paused")
        steps = len(seen)
        for _ in range(3):
            last_seen_at = collector.get("r")["seen_at"]
            until(collector, "r", lambda run, previous=last_seen_at: run["seen_at"] > previous)
        collector.post("r", "resume" if len(seen) == steps else "stop")

    def before_step(step, model):
        seen.append(step)
        if step >= 28 and seen == sorted(set(seen)):
            model.lm_head.weight.data *= 1 + 2 * (step - 27)
        if step == 3:
            command(collector, "r", "pause")
            threading.Thread(target=resume_once_paused, daemon=True).start()
        if step == 40 and seen.count(40) == 1:
            command(collector, "r", "rollback", remedies={"scale_lr": 0.5, "cap_lr": 8e-5, "skip_data": 2})
        if step == 38 and seen.count(38) == 2:
            command(collector, "r", "stop")

    batches = train(40, *settings, before_step=before_step)
    commands = collector.get("r", "commands")
    assert sorted(each["action"] for each in commands) == ["pause", "resume", "rollback", "rollback", "stop"]
    assert {each["state"] for each in commands} == {"done"}
    automatic, manual = sorted(
        (each for each in commands if each["action"] == "rollback"), key=lambda each: each["to_step"]
    )
    assert automatic["to_step"] in (20, 25)
    assert automatic["remedies"]["resync"]
    assert "sampler agrees" in automatic["detail"]

    def passes(step):
        return [batch for batch in batches if batch[0] == step]

    # The weights, the optimizer and the data position came back: the sound steps replay exactly.
    for step in range(automatic["to_step"] + 1, 29):
        assert passes(step)[0] == passes(step)[1]
    # A rollback after verl's last step still takes, with its remedies.
    after = manual["to_step"] + 1
    assert passes(after)[-1][1] == passes(after + 2)[-2][1]
    assert collector.series("r", "actor/lr")["values"][-1] == pytest.approx(4e-5)
    assert (batches[-1][0], collector.get("r")["state"]) == (38, "stopped")
    logged = [json.loads(line)["step"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert logged == seen
    assert list((tmp_path / "out/_steadyrun/abandoned").glob("*/global_step_40/actor"))

    requeued = train(40, *(each for each in settings if "run_id" not in each))
    assert requeued[0] in batches
    assert collector.series("r", "actor/lr")["steps"] == list(range(1, 41))
    assert collector.series("r", "actor/lr")["values"][-1] == pytest.approx(4e-5)
    assert collector.get("r")["state"] == "finished"

    # What `steadyrun run` does to this folder before a relaunch, verl takes up.
    vault, saved = Vault(tmp_path / "out", "r"), finished_saves(tmp_path / "out")[-1]
    record = vault.protect(saved, "attempt", "periodic")
    assert (record.step, vault.can_scale(record)) == (40, True)
    vault.ledger.go_back(record.id, Remedies(scale_lr=0.1))
    vault.restore(record)
    train(41, *settings[1:])
    assert json.loads((tmp_path / "log.jsonl").read_text())["data"]["actor/lr"] == pytest.approx(5e-6)


def test_an_asynchronous_run_is_watched_and_told_what_is_missing(train, collector, caplog, tmp_path, monkeypatch):
    from tests.integrations.verl.training import Callback

    monkeypatch.setenv("TENSORBOARD_DIR", str(tmp_path / "events"))
    modes = ["trainer.v1.trainer_mode=colocate_async", "actor_rollout_ref.rollout.calculate_log_probs=false"]
    own = option(run_id="r", forward=True, callback="tests.integrations.verl.training.Callback")
    train(3, GUARD, *modes, *own, "trainer.logger=[tensorboard]", "trainer.save_freq=2")
    assert Callback.steps == [2, 3]
    assert {"actor/grad_norm", "steadyrun/grad_clip_frequency"} <= set(Log(Reading()).read(tmp_path / "events").keys)
    (message,) = [each for each in caplog.messages if "watching" in each]
    assert "Not watching the sampler mismatch (set actor_rollout_ref.rollout.calculate_log_probs=true)" in message
    assert "cannot roll back (trainer_mode is colocate_async" in message
    assert len(collector.series("r", "grad_norm")["values"]) == 3 * UPDATES


def select_loader(name, batch_count):
    target = f"tests.integrations.verl.training.{name}"
    return f"++data.custom_dataloader={{_target_:{target},batch_count:{batch_count}}}"


def test_a_custom_dataloader_is_rewound_by_a_rollback_in_the_last_step(train, collector, monkeypatch):
    from tests.integrations.verl.training import Loader

    def roll_back_once(step, _):
        if step == 4 and not collector.get("r", "commands"):
            first_checkpoint = min(collector.get("r", "checkpoints"), key=lambda checkpoint: checkpoint["step"])
            command(collector, "r", "rollback", checkpoint_id=first_checkpoint["id"], remedies={"skip_data": 1})

    monkeypatch.setattr(Loader, "closed_count", 0)
    settings = [GUARD, select_loader("StatefulLoader", 4), *option(run_id="r", every=2, wait_for_verdict=True)]
    batches = train(4, *settings, before_step=roll_back_once)
    # After the skip, the loader ends one step early.
    first_prompts = [(step, indices[0]) for step, indices, _ in batches]
    assert first_prompts == [(1, 0), (2, 4), (3, 8), (4, 12), (1, 4), (2, 8), (3, 12)]
    assert (collector.get("r")["state"], Loader.closed_count) == ("finished", 1)


def test_a_custom_dataloader_without_state_is_watched_with_true_truncation(train, collector, caplog):
    train(2, GUARD, select_loader("Loader", 9), *option(run_id="r"))
    assert "cannot roll back (the dataloader Loader has no state_dict" in caplog.text
    assert collector.series("r", "response_length/clip_ratio")["values"] == [6 / 16] * 2
    assert collector.series("r", "truncated_fraction")["values"] == [0] * 2


def test_a_mistyped_setting_is_refused_before_anything_is_loaded(train):
    with pytest.raises(SteadyrunError, match=r"trainer\.steadyrun\.evry"):
        train(3, GUARD, *option(evry=5))
