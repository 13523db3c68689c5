"""One real rank, in a process of its own: `python -m ... SCENARIO MODEL FOLDER`. It saves what it saw as JSON."""

import json
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import httpx

from tests.support import TOKEN, Live

ROOT = Path(__file__).parents[3]


def launch(scenario, model_path, folder, ranks, timeout, **environment):
    environment |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    environment |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.transformers.worker", scenario, model_path, folder],
            env=os.environ | environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=ROOT,
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(ranks)]


def remote_collector():
    collector = Live(None)
    headers = {"Authorization": f"Bearer {TOKEN}"}
    collector.http = httpx.Client(base_url=os.environ["STEADYRUN_URL"], headers=headers, trust_env=False, timeout=30)
    return collector


def replay(name, build, folder, at, to):
    """An unguarded run, then a guarded one that is rolled back."""
    from tests.integrations.transformers.trainers import guarded, history, roll_back

    plain = build(folder / f"{name}-plain")
    plain.train()
    trainer = guarded(build(folder / name), every=to, run_id=name)
    if trainer.is_world_process_zero():
        roll_back(trainer, remote_collector(), at, to)
    trainer.train()
    seen = {"plain": plain.record.ran, "guarded": trainer.record.ran, "logs": [history(plain), history(trainer)]}
    return seen | {"sharded": any(hasattr(each, "full_tensor") for each in trainer.model.parameters())}


def data_parallel(model_path, folder):
    from tests.integrations.transformers.trainers import At, Killed, fine_tuner, grpo, guarded, kill

    tuner = partial(fine_tuner, model_path, logging_steps=1, save_strategy="steps", save_steps=7)
    seen = {"tuner": replay("tuner", tuner, folder, 15, 5)}
    policy = partial(grpo, model_path, per_device_train_batch_size=4, num_iterations=2, epsilon=0.02, logging_steps=1)
    seen["grpo"] = replay("grpo", partial(policy, peft=True, learning_rate=0.02), folder, 11, 2)

    first = guarded(tuner(folder / "relaunched"))
    first.add_callback(At(15, kill))
    try:
        first.train()
    except Killed:
        second = guarded(tuner(folder / "relaunched"))
        second.train(resume_from_checkpoint=True)
        seen["relaunched"] = second.record.ran

    poisoned = guarded(tuner(folder / "poisoned", max_steps=3))
    if poisoned.args.process_index == 1:
        poisoned.model.lm_head.weight.register_hook(lambda g: g * math.nan if poisoned.state.global_step == 1 else g)
    poisoned.train()
    return seen | {"poisoned": poisoned.record.ran}


def sharded(model_path, folder):
    from accelerate.state import AcceleratorState
    from accelerate.utils import DistributedType

    from tests.integrations.transformers.trainers import fine_tuner

    def also_on_a_cpu(self, *args, fsdp_plugin=None, **kwargs):
        """Accelerate turns FSDP on only for accelerators, though it runs over gloo."""
        set_up(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    set_up, AcceleratorState.__init__ = AcceleratorState.__init__, also_on_a_cpu
    settings = {"fsdp": True, "fsdp_config": {"version": 2}, "eval_strategy": "steps", "eval_steps": 5}
    tuner = partial(fine_tuner, model_path, logging_steps=1, max_steps=12, **settings)
    return {name: replay(name, partial(tuner, peft=name == "peft"), folder, 11, 5) for name in ("full", "peft")}


def sharded_at_load(model_path, folder):
    from transformers.distributed import DistributedConfig

    from tests.integrations.transformers.trainers import fine_tuner

    def build_trainer(output_directory, peft):
        load_options = {"distributed_config": DistributedConfig(fsdp_size=2)}
        return fine_tuner(model_path, output_directory, peft=peft, max_steps=12, load_options=load_options)

    return {name: replay(name, partial(build_trainer, peft=name == "peft"), folder, 11, 5) for name in ("full", "peft")}


def vllm(model_path, folder):
    from trl.generation import vllm_generation

    from tests.integrations.transformers.trainers import At, grpo, guarded, roll_back

    # TRL has no options for what vLLM needs on a CPU.
    cpu = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 64 << 20}
    vllm_generation.LLM = partial(vllm_generation.LLM, **cpu)
    settings = {"vllm_mode": "colocate", "vllm_max_model_length": 128, "vllm_gpu_memory_utilization": 0.2}
    peft = os.environ["PEFT"] == "True"
    trainer = grpo(model_path, folder / "out", use_vllm=True, peft=peft, learning_rate=0.005, max_steps=12, **settings)
    for layer in trainer.model.modules():
        # vLLM has no dropout, and TRL's `disable_dropout` does not reach this one.
        if hasattr(layer, "attention_dropout"):
            layer.attention_dropout = 0.0
    collector, sampler = remote_collector(), trainer.vllm_generation
    guarded(trainer, every=2, run_id="vllm", on_critical="alert")

    # The worst case: TRL believes that vLLM has the weights of the restored step already.
    trainer.add_callback(At(9, lambda: setattr(trainer, "_last_loaded_step", 2)))
    roll_back(trainer, collector, 9, 2)
    trainer.add_callback(At(11, lambda: setattr(sampler, "sync_weights", lambda: None)))
    trainer.train()
    return trainer.record.ran


if __name__ == "__main__":
    import torch.distributed as dist

    scenario, model_path, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=size)
    seen = globals()[scenario](model_path, folder)
    (folder / f"seen-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    if scenario != "vllm":  # vLLM does so itself, at exit.
        dist.destroy_process_group()
