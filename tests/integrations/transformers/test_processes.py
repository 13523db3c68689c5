from pathlib import Path

import pytest

from tests.integrations.transformers.worker import launch


@pytest.mark.slow
@pytest.mark.timeout(420)
def test_two_ranks(collector, model_path, tmp_path):
    for seen in launch("data_parallel", model_path, tmp_path, 2, 400):
        for name, at, to in (("tuner", 15, 5), ("grpo", 11, 2)):
            plain = seen[name]["plain"]
            assert seen[name]["guarded"] == plain[:at] + plain[to:]
            assert seen[name]["logs"][0] == seen[name]["logs"][1]
        assert seen["relaunched"] == seen["tuner"]["plain"][8:]
        sums = [total for *_, total in seen["poisoned"]]
        assert sums[0] == sums[1] != sums[2]

    same = [("tuner", "loss", "loss"), ("tuner", "grad_norm", "grad_norm")]
    for run, ours, theirs in [*same, ("grpo", "policy/clip_fraction", "clip_ratio/region_mean")]:
        expected = [row[theirs] for row in seen[run]["logs"][0][:-1]]
        assert collector.series(run, ours)["values"] == pytest.approx(expected)
        assert any(expected)
    assert (tmp_path / "tuner" / "_abandoned" / "checkpoint-14").is_dir()


@pytest.mark.slow
@pytest.mark.timeout(420)
@pytest.mark.parametrize("scenario", ["sharded", "sharded_at_load"])
def test_fsdp2(collector, model_path, tmp_path, scenario):
    for seen in launch(scenario, model_path, tmp_path, 2, 400):
        for run in (seen["full"], seen["peft"]):
            assert run["sharded"]
            assert run["guarded"] == run["plain"][:11] + run["plain"][5:]
            assert run["logs"][0] == run["logs"][1]


@pytest.mark.vllm
@pytest.mark.timeout(420)
@pytest.mark.parametrize("peft", [False, True])
def test_grpo_with_vllm(collector, model_path, tmp_path, peft):
    settings = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}
    settings |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "RAY_USAGE_STATS_ENABLED": "0"}
    settings |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "PEFT": str(peft)}
    [ran] = launch("vllm", model_path, tmp_path, 1, 400, **settings)

    assert [step for step, *_ in ran] == [*range(1, 10), *range(3, 13)]
    # vLLM agrees with the trainer after the rollback, and stops agreeing when its last sync is left out.
    *synced, stale = collector.series("vllm", "mismatch/abs_mean")["values"]
    assert len(synced) == 11
    assert max(synced) < 1e-4 < 1e-3 < stale
    assert len(collector.get("vllm", "histograms")) == 4
    assert [each["state"] for each in collector.get("vllm", "commands")] == ["done"]
    model_size = (Path(model_path) / "model.safetensors").stat().st_size
    assert (collector.get("vllm", "checkpoints")[0]["size"] < model_size) == peft
