import math
import threading
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator

from tests.agent.training import Operator, Trainer
from tests.support import wait_for
from trainer_agent import Agent, RecoveryError


def guarded(trainer, folder, every=10, memory_gb=None, **options):
    agent = Agent("test", model=trainer.model, wait_for_verdict=True, **options)
    agent.checkpoints(folder, every=every, state=trainer.state, memory_gb=memory_gb)
    return agent


def stop_when_paused(collector, agent):
    """Returns a list that gets the run as it was while paused."""
    seen = []

    def watch():
        wait_for(lambda: collector.http.get(f"/api/v1/runs/{agent.run_id}").json().get("state") == "paused", 200)
        seen.append(collector.get(agent.run_id))
        collector.post(agent.run_id, "stop")

    threading.Thread(target=watch, daemon=True).start()
    return seen


@pytest.mark.parametrize("target", [0, 10, 14])
def test_a_rollback_with_no_remedy_replays_the_unguarded_run_bit_for_bit(collector, tmp_path, target):
    reference = Trainer()
    expected = reference.unguarded(30)
    trainer, ran = Trainer(), []
    with guarded(trainer, tmp_path / "ckpt", every=target or 10) as agent:
        operator = Operator(collector, agent)
        for step, batch in agent.batches(trainer.loader, 30):
            ran.append((step, trainer.step(agent, batch)))
            if step == 23:
                operator.at(23, "rollback", checkpoint_id=operator.checkpoint(target)["id"], remedies=[])

    assert [step for step, _ in ran] == [*range(1, 24), *range(target + 1, 31)]
    assert all(loss == expected[step - 1] for step, loss in ran)
    assert torch.equal(trainer.weights(), reference.weights())
    assert collector.series(agent.run_id, "loss") == {"steps": list(range(1, 31)), "values": expected}
    assert collector.series(agent.run_id, "loss", attempt=1)["steps"] == list(range(1, 24))
    # The clip window went back too.
    first, second = (collector.series(agent.run_id, "grad_clip_frequency", attempt=n)["values"] for n in (1, 2))
    assert second[:23] == first
    assert 0 < first[-1] < 1
    assert [each["state"] for each in collector.get(agent.run_id, "commands")] == ["done"]


def test_a_blow_up_is_rolled_back_by_rule_and_kept_for_a_post_mortem(collector, tmp_path):
    trainer, damage, resyncs = Trainer(), {"factor": 1.0}, []
    trainer.state["damage"] = damage
    with guarded(trainer, tmp_path / "ckpt") as agent:
        agent.remedies(resync=lambda: resyncs.append(agent.step))
        # One batch does lasting damage, and does it again unless it is skipped.
        for _, (index, batch) in agent.batches(list(enumerate(list(trainer.loader) * 20, 1)), 70):
            damage["factor"] *= 500 if index == 39 else 1
            trainer.step(agent, batch, damage["factor"])

    (first,) = agent.rollbacks
    assert first.to_step <= 30 < 39 <= first.from_step
    assert first.remedies.skip_data == first.from_step - first.to_step
    assert resyncs == [first.to_step]
    run = collector.get(agent.run_id)
    assert (run["state"], run["step"], run["severity"]) == ("finished", 70, None)
    assert max(collector.series(agent.run_id, "grad_norm")["values"]) < 50
    kept = collector.get(agent.run_id, "checkpoints", deleted=False)
    assert any(each["kind"] == "postmortem" and Path(each["path"]).is_dir() for each in kept)


def test_a_lower_learning_rate_survives_the_scheduler_a_second_rollback_and_a_restart(collector, tmp_path):
    def run(total, commands):
        weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = torch.optim.SGD([weight], lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        factors = []
        with Agent("lr", wait_for_verdict=True) as agent:
            agent.checkpoints(tmp_path, every=5, state={"weight": weight, "optimizer": optimizer, "lr": scheduler})
            operator = Operator(collector, agent)
            for step in agent.steps(total):
                before, weight.grad = weight.item(), torch.ones_like(weight)
                agent.optimizer_step(optimizer)
                scheduler.step()
                factors.append(round((before - weight.item()) / 0.99 ** (step - 1), 9))
                if step in commands:
                    operator.at(step, "rollback", remedies=commands[step])
        return factors

    assert run(20, {12: {"scale_lr": 0.5}, 13: []}) == [1.0] * 12 + [0.5] * (8 + 15)
    assert set(run(25, {})) == {0.5}


def test_a_cap_holds_the_rate_only_while_it_is_too_high_and_a_later_factor_lowers_both(collector, tmp_path):
    weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
    optimizer, moves = torch.optim.SGD([weight], lr=1.0), {}
    with Agent("lr", wait_for_verdict=True) as agent:
        agent.checkpoints(tmp_path / "ckpt", every=5, state={"weight": weight, "optimizer": optimizer})
        operator = Operator(collector, agent)
        for step in agent.steps(15):
            optimizer.param_groups[0]["lr"] = {8: 4.0, 9: 0.25}.get(step, 1.0)
            before, weight.grad = weight.item(), torch.ones_like(weight)
            agent.optimizer_step(optimizer)
            moves[len(agent.rollbacks), step] = before - weight.item()
            if remedy := {12: "cap_lr", 13: "scale_lr"}.get(step):
                operator.at(step, "rollback", remedies=[remedy], checkpoint_id=operator.checkpoint(0)["id"])
    rates = [[moves[attempt, step] for step in (7, 8, 9)] for attempt in range(3)]
    assert rates == [[1, 4, 0.25], [1, 1, 0.25], [0.5, 0.5, 0.125]]
    assert collector.series(agent.run_id, "learning_rate", start=7, end=9)["values"] == rates[2]


def test_objects_inside_dicts_and_accelerates_optimizer_are_restored_in_place_and_remedied(collector, tmp_path):
    model, bonus = torch.nn.Linear(1, 1, bias=False), torch.zeros(1, requires_grad=True)
    torch.nn.init.zeros_(model.weight)
    optimizer = Accelerator(device_placement=False).prepare(torch.optim.SGD([model.weight, bonus], lr=1.0))
    parts = {"models": {"actor": model}, "optimizer": optimizer, "bonus": bonus, "updates": 0}
    with Agent("test", wait_for_verdict=True) as agent:
        agent.checkpoints(tmp_path / "ckpt", every=2, state={"parts": parts})
        operator = Operator(collector, agent)
        for step in agent.steps(8):
            (model.weight + bonus).sum().backward()
            agent.optimizer_step(optimizer)
            optimizer.zero_grad()
            parts["updates"] += 1
            if step == 4:
                operator.at(4, "rollback", checkpoint_id=operator.checkpoint(2)["id"], remedies={"scale_lr": 0.5})
    assert (model.weight.item(), bonus.item(), parts["updates"]) == (-5, -5, 8)
    assert parts["models"]["actor"] is model
    assert collector.series(agent.run_id, "learning_rate")["values"] == [1] * 2 + [0.5] * 6


def test_with_no_healthy_checkpoint_it_pauses_and_says_so(collector, tmp_path):
    trainer = Trainer()
    with guarded(trainer, tmp_path / "ckpt") as agent:
        paused = stop_when_paused(collector, agent)
        for _ in agent.steps(50):
            agent.observe_gradients(math.nan)
    assert "no healthy checkpoint" in paused[0]["state_detail"]
    assert not agent.rollbacks
    assert collector.get(agent.run_id)["state"] == "stopped"


def test_a_permanent_fault_spends_the_budget_and_pauses_with_a_healthy_checkpoint_intact(collector, tmp_path):
    trainer = Trainer()
    with guarded(trainer, tmp_path / "ckpt", max_rollbacks=2) as agent:
        paused = stop_when_paused(collector, agent)
        for step, batch in agent.batches(trainer.loader, 100):
            trainer.step(agent, batch, math.nan if step >= 28 else 1)
    assert [each.to_step for each in agent.rollbacks] == [20, 20]
    assert "budget" in paused[0]["state_detail"]
    target = Operator(collector, agent).checkpoint(20)
    assert (target["health"], Path(target["path"]).is_dir()) == ("healthy", True)
    assert trainer.weights().isfinite().all()


def test_one_non_finite_update_is_skipped_and_only_warned_about(collector, tmp_path):
    trainer = Trainer()
    with guarded(trainer, tmp_path / "ckpt") as agent:
        for step, batch in agent.batches(trainer.loader, 30):
            (trainer.model(batch).square().mean() * (math.nan if step == 22 else 1)).backward()
            assert agent.optimizer_step(trainer.optimizer, max_norm=1.0).skipped == (step == 22)
            trainer.optimizer.zero_grad()
    assert [(each["severity"], each["cause"]) for each in collector.get(agent.run_id, "incidents")] == [
        ("warning", "non_finite")
    ]
    assert collector.get(agent.run_id, "commands") == []
    assert collector.series(agent.run_id, "grad_norm")["values"][21] == "NaN"


def test_a_damaged_checkpoint_is_never_loaded_and_an_older_one_is_taken(collector, tmp_path):
    trainer = Trainer()
    with guarded(trainer, tmp_path / "ckpt", memory_gb=0) as agent:
        for step, batch in agent.batches(trainer.loader, 35):
            if step == 27 and not agent.rollbacks:
                damaged = next(Path(Operator(collector, agent).checkpoint(20)["path"]).glob("*.distcp"))
                data = bytearray(damaged.read_bytes())
                data[len(data) // 2] ^= 1
                damaged.write_bytes(data)
            trainer.step(agent, batch, math.nan if step >= 28 and not agent.rollbacks else 1)
    assert [each.to_step for each in agent.rollbacks] == [10]
    assert [each["state"] for each in collector.get(agent.run_id, "commands")] == ["failed", "done"]


def test_a_failed_load_ends_training(collector, tmp_path):
    def load(path):
        raise OSError("unreadable")

    with pytest.raises(RecoveryError, match="unreadable"), Agent("test", wait_for_verdict=True) as agent:
        agent.checkpoints(tmp_path / "ckpt", save=lambda path: None, load=load)
        operator = Operator(collector, agent)
        for _ in agent.steps(30):
            operator.at(8, "rollback")
    assert agent.step == 8
    assert collector.get(agent.run_id)["state"] == "failed"
    assert collector.get(agent.run_id, "commands")[0]["state"] == "failed"


def test_a_checkpoint_with_non_finite_weights_is_tainted(collector, tmp_path):
    trainer = Trainer()
    with guarded(trainer, tmp_path / "ckpt") as agent:
        for step in agent.steps(18):
            if step == 10:
                trainer.model[0].bias.data[0] = math.inf
    checkpoint = Operator(collector, agent).checkpoint(10)
    assert (checkpoint["finite"], checkpoint["health"]) == (False, "tainted")


def test_pause_holds_the_loop_until_resume(collector):
    calls = []

    def resume():
        wait_for(lambda: calls and collector.get(agent.run_id)["state"] == "paused")
        calls.append(agent.step)
        collector.post(agent.run_id, "resume")

    with Agent("test", on_pause=calls.append, wait_for_verdict=True) as agent:
        threading.Thread(target=resume, daemon=True).start()
        operator = Operator(collector, agent)
        for _ in agent.steps(100):
            operator.at(3, "pause")
            operator.at(6, "stop")
    assert calls == [True, 3, False]
    assert (agent.step, agent.stopped) == (6, True)
    assert [each["state"] for each in collector.get(agent.run_id, "commands")] == ["done"] * 3


def test_without_checkpoints_a_critical_incident_only_alerts(collector, caplog):
    with Agent("test", wait_for_verdict=True) as agent:
        for step in agent.steps(30):
            agent.observe_gradients(math.nan if step > 20 else 1.0)
    assert agent.step == 30
    assert collector.get(agent.run_id)["severity"] == "critical"
    assert collector.get(agent.run_id, "commands") == []
    assert "critical at step" in caplog.text
