"""Ray, vLLM and two FSDP2 ranks, all real."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.rl.steering import train_through_rollback
from tests.support import wait_for
from trainer_agent.rl.cluster import start_cluster
from trainer_agent.rl.config_file import load_config
from trainer_agent.rl.environment import environment, ray_session
from trainer_agent.rl.errors import SyncError, WorkerError
from trainer_agent.rl.loop import build_agent, train
from trainer_agent.rl.restarts import train_with_restarts

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "tiny-vllm.toml"
TWO_RANKS = {"cluster.ray": "local", "cluster.ranks": 2}
VLLM = {"sampler.engine": "vllm", "sampler.vllm": {"kv_cache_memory_bytes": 64 << 20}}


def test_the_example_through_a_pause_and_a_rollback(tiny_model, tmp_path, collector):
    config = load_config(EXAMPLE, [f"output={tmp_path}", f"model.path={tiny_model}", "guard.wait_for_verdict=true"])
    result, run_id = train_through_rollback(config, collector, at=18, to=10)
    assert [report.step for report in result.history] == [*range(1, 19), *range(11, 31)]
    assert result.history[18:26] == result.history[10:18]
    assert collector.series(run_id, "token_mult_prob_error")["values"] == pytest.approx([1] * 30, abs=1e-4)
    assert collector.series(run_id, "sampler/version")["values"] == list(range(30))
    assert {command["state"] for command in collector.get(run_id, "commands")} == {"done"}
    assert result.score > 0.3
    assert (result.exported / "model.safetensors").exists()


def test_faults_reach_both_colocated_vllm_engines_and_the_checksum_sees_a_partial_sync(make_config, collector):
    kinds = ["stale-sampler", "partial-sync", "quantised-sampler", "wrong-temperature", "raw-logprobs"]
    faults = [{"kind": kind, "step": 2 * number, "duration": 1} for number, kind in enumerate(kinds, 1)]
    faults += [{"kind": "nan-gradient", "step": 11, "rank": 1}, {"kind": "partial-sync", "step": 13}]
    settings = {"steps": 13, "faults": faults, "rollout.temperature": 0.7, "guard.on_critical": "alert"}
    settings |= {"cluster.engines": 2, "cluster.colocate": True, "sampler.verify_every": 13}
    # Small buckets, so that a fused layer's parts arrive in different calls.
    config = make_config(TWO_RANKS | VLLM | settings | {"sampler.bucket_megabytes": 0.02})
    with pytest.raises(SyncError, match="weights of step 12"), build_agent(config) as agent:
        train(config, agent=agent)
    gaps = collector.series(agent.run_id, "mismatch/abs_mean")["values"]
    assert [step for step, gap in enumerate(gaps, 1) if gap > 1e-4] == [2, 4, 6, 8, 10]
    assert sum(collector.series(agent.run_id, "update_skipped")["values"]) == 1


def test_a_hung_rank_ends_in_a_restart_from_a_checkpoint(make_config, collector):
    settings = {"steps": 16, "guard.checkpoint_every": 2, "cluster.timeout": 20}
    config = make_config(TWO_RANKS | settings | {"faults": [{"kind": "hung-actor", "step": 15, "rank": 1}]})
    reports = []
    result = train_with_restarts(config, on_step=reports.append)
    resumed = result.history[0].step
    assert resumed > 1
    assert [report.step for report in reports] == [*range(1, 15), *range(resumed, 17)]
    assert reports[resumed - 1 : 14] == result.history[: 15 - resumed]
    assert len(collector.get("")["runs"]) == 1


def test_a_killed_actor_is_a_clear_error(make_config, collector):
    def kill_an_actor(report):
        import ray._private.state

        os.kill(min(actor["Pid"] for actor in ray._private.state.actors().values()), signal.SIGKILL)

    with pytest.raises(WorkerError, match=r"(rank|sampler) \d (died|failed) during"):
        train_with_restarts(make_config(TWO_RANKS | {"cluster.restarts": 0}), on_step=kill_an_actor)
    assert [run["state"] for run in collector.get("")["runs"]] == ["failed"]


def test_actors_on_a_running_cluster_get_the_network_settings_and_the_hub_token(make_config):
    def read_environment(_):
        import ray

        return dict(os.environ), str(ray.get_runtime_context().runtime_env)

    forwarded = {"NCCL_DEBUG": "WARN", "GLOO_DEVICE_TRANSPORT": "TCP", "HF_TOKEN": "hf_test_token"}
    with ray_session("local", 2), environment(forwarded | {"GLOO_SOCKET_IFNAME": "driver0", "OTHER_SECRET": "x"}):
        import ray

        with start_cluster(make_config({"cluster.ray": "auto"}), guarded=False) as cluster:
            results = ray.get([actor.__ray_call__.remote(read_environment) for actor in cluster._names])
    assert len(results) == 2
    for variables, runtime_env in results:
        assert variables.items() >= (forwarded | {"GLOO_SOCKET_IFNAME": "lo"}).items()
        assert "OTHER_SECRET" not in variables
        assert "hf_test_token" not in runtime_env


def steadyrun_train(*arguments):
    command = [Path(sys.executable).with_name("steadyrun"), "train", EXAMPLE, "steps=3", "sampler.verify_every=1"]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


def mismatch(collector):
    (run,) = collector.get("")["runs"]
    return collector.series(run["id"], "token_mult_prob_error")["values"]


def test_a_cluster_that_is_already_running_is_left_free(tiny_model, tmp_path, collector):
    with ray_session("local", 3):
        import ray

        address = ray.get_runtime_context().gcs_address
        steadyrun_train(
            f"output={tmp_path}", f"model.path={tiny_model}", f"cluster.ray={address}", "sampler.engine=transformers"
        )
        wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
    assert mismatch(collector) == pytest.approx([1] * 3, abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("qwen2", {"tie_word_embeddings": True, "intermediate_size": 64, "num_key_value_heads": 1}), ("gpt2", {})],
)
def test_vllm_without_ray_on_other_architectures(tiny_model, tmp_path, collector, architecture, options):
    sizes = {"vocab_size": 14, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = AutoConfig.for_model(architecture, **sizes, **options, bos_token_id=12, eos_token_id=12)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    AutoModelForCausalLM.from_config(settings).save_pretrained(model)
    # An untrained model earns no reward, so it is weight decay that moves its weights.
    moving = ["optimizer.lr=0.01", "optimizer.weight_decay=5"]
    steadyrun_train(f"output={tmp_path}/run", f"model.path={model}", "cluster={device='cpu'}", *moving)
    assert mismatch(collector) == pytest.approx([1] * 3, abs=1e-4)
