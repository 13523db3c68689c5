"""The trainer with a real agent and collector."""

import pytest
import torch
import typer
from typer.testing import CliRunner

from monitor.cli.train import train as train_command
from tests.rl.steering import train_through_rollback
from trainer_agent.errors import logger
from trainer_agent.rl.errors import InputError
from trainer_agent.rl.loop import build_agent, train

SHORT = {"steps": 6, "guard.checkpoint_every": 2}


def test_a_guarded_run_is_bit_identical_and_reports_its_signals(make_config, collector):
    config = make_config(SHORT | {"optimizer.max_norm": 3, "faults": [{"kind": "lr-spike", "step": 99}]})
    with build_agent(config) as agent:
        guarded = train(config, agent=agent)
    assert guarded == train(config)

    def series(name):
        return collector.series(agent.run_id, name)["values"]

    assert series("reward") == pytest.approx([report.reward for report in guarded.history])
    assert series("grad_norm") == pytest.approx([norm for report in guarded.history for norm in report.grad_norms])
    assert 0 < series("grad_clip_frequency")[-1] < 1
    assert series("token_mult_prob_error") == pytest.approx([1] * 6, abs=1e-4)
    assert series("sampler/lag") == [0] * 6
    assert series("eval/score") == pytest.approx([guarded.score])
    assert "lr-spike" not in str(collector.get(agent.run_id))


@pytest.mark.parametrize(("to", "source"), [(0, "disk"), (2, "memory")])
def test_a_rollback_with_no_remedy_replays_bit_for_bit(make_config, collector, caplog, to, source):
    caplog.set_level("INFO", logger.name)
    budget = {"guard.memory_gb": 0} if source == "disk" else {}
    config = make_config(SHORT | {"algorithm.name": "dapo", "algorithm.kl_coefficient": 0.1} | budget)
    result, _ = train_through_rollback(config, collector, at=5, to=to)
    assert f"comes from {source}" in caplog.text
    plain = train(config)
    assert result.history == plain.history[:5] + plain.history[to:]
    assert result.checksum == plain.checksum


@pytest.mark.parametrize("remedies", [{"skip_data": 2}, {"reseed": 7}, {"scale_lr": 0.5}, {"cap_lr": 1e-5}])
def test_each_remedy_changes_the_replay(make_config, collector, remedies):
    result, _ = train_through_rollback(make_config(SHORT), collector, at=5, to=2, remedies=remedies)
    first, replayed = result.history[2], result.history[5]
    assert first.step == replayed.step == 3
    assert (first.entropy == replayed.entropy) == ("scale_lr" in remedies or "cap_lr" in remedies)
    assert result.history[-1].lr == remedies.get("cap_lr", first.lr * remedies.get("scale_lr", 1))


def test_a_resync_mends_a_stale_sampler(make_config, collector):
    config = make_config(SHORT | {"guard.on_critical": "alert", "faults": [{"kind": "stale-sampler", "step": 4}]})
    result, _ = train_through_rollback(config, collector, at=5, to=2, remedies={"resync": True})
    assert result.checksum == train(make_config(SHORT)).checksum != train(config).checksum


def test_a_crashed_run_continues_to_the_same_end(make_config, collector):
    config = make_config({"steps": 16, "guard.checkpoint_every": 2})

    def crash(report):
        if report.step == 15:
            raise RuntimeError("crash")

    with pytest.raises(RuntimeError, match="crash"), build_agent(config) as first:
        train(config, agent=first, on_step=crash)
    with build_agent(config) as second:
        result = train(config, agent=second)
    assert second.run_id == first.run_id
    assert result.history[0].step > 1
    assert result.checksum == train(config).checksum


def test_a_continued_run_takes_new_settings_but_not_another_model(make_config, collector):
    def run(settings):
        config = make_config(settings)
        with build_agent(config) as agent:
            return train(config, agent=agent)

    first = run({"steps": 1, "export": True})
    assert run({"steps": 2, "optimizer.eps": 1e-3}).checksum != train(make_config({"steps": 2})).checksum
    with pytest.raises(InputError, match="began from another model"):
        run({"model.path": str(first.exported)})


def test_the_command(tiny_model, tmp_path, collector):
    app = typer.Typer()
    app.command()(train_command)
    (tmp_path / "run.toml").write_text("steps = 2\n[model]\ntiny = true\n[data]\nmax_prompt_tokens = 8\n")
    arguments = [str(tmp_path / "run.toml"), f"output={tmp_path}", f"model.path={tiny_model}"]

    refused = CliRunner().invoke(app, arguments)
    assert (refused.exit_code, "the model allows 128" in refused.output) == (2, True)
    done = CliRunner().invoke(app, [*arguments, "rollout.max_new_tokens=5"])
    assert done.exit_code == 0, done.output
    assert "step 2/2" in done.output
    assert (tmp_path / "model-2" / "model.safetensors").exists()
    assert [(run["state"], run["step"]) for run in collector.get("")["runs"]] == [("finished", 2)]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("memory_gb", [None, 0], ids=["memory", "disk"])
def test_fsdp_on_nccl_in_bfloat16_through_a_rollback(make_config, collector, monkeypatch, memory_gb):
    launched = {"TORCHELASTIC_RUN_ID": "test", "RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    for name, value in (launched | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0, "NCCL_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, str(value))
    settings = {"cluster.device": "cuda", "guard.wait_for_verdict": True, "guard.memory_gb": memory_gb}
    try:
        result, run_id = train_through_rollback(make_config(SHORT | settings), collector, at=5, to=2)
        assert "nccl" in torch.distributed.get_backend()
    finally:
        torch.distributed.destroy_process_group()
    assert [report.step for report in result.history] == [1, 2, 3, 4, 5, 3, 4, 5, 6]
    assert result.history[5:8] == result.history[2:5]
    assert all(norm > 0 for report in result.history for norm in report.grad_norms)
    assert max(collector.series(run_id, "token_mult_prob_error")["values"]) < 1.1
