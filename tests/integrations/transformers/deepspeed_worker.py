"""Guarded fine-tunes on a real DeepSpeed engine: `python -m ... DEVICE MODEL OUTPUT_DIRECTORY`."""

import json
import math
import sys
from pathlib import Path

import deepspeed
import torch

from tests.integrations.transformers.trainers import fine_tuner, guarded

STEP_COUNT = 14
DYNAMIC_FLOAT16 = {"enabled": True, "initial_scale_power": 26, "hysteresis": 1}
# For each run id: its DeepSpeed settings, and the step from which its gradients are NaN.
RUNS = {
    "zero2": ({"zero_optimization": {"stage": 2}, "fp16": DYNAMIC_FLOAT16}, None),
    "static-scale": ({"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "loss_scale": 128}}, 8),
    "bfloat16": ({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}, 8),
    "zero3": ({"zero_optimization": {"stage": 3}, "fp16": DYNAMIC_FLOAT16}, None),
}


def train(model_path, output_directory, run_id):
    """Return the Trainer's own log, and the number of updates that the engine skipped."""
    settings, nan_step = RUNS[run_id]
    batch_keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = settings | dict.fromkeys(batch_keys, "auto") | {"zero_allow_untested_optimizer": True}
    precision = {name: name in settings for name in ("fp16", "bf16")}
    arguments = {"deepspeed": config, "use_cpu": False, "max_steps": STEP_COUNT, "logging_steps": 1} | precision
    trainer = fine_tuner(model_path, output_directory / run_id, lr_scheduler_type="constant", **arguments)
    trainer.remove_callback(trainer.record)

    def corrupt_gradient(gradient):
        return gradient * math.nan if trainer.state.global_step + 1 >= nan_step else gradient

    if nan_step:
        trainer.model.lm_head.weight.register_hook(corrupt_gradient)
    guarded(trainer, run_id=run_id).train()
    return {"log": trainer.state.log_history[:-1], "skipped_count": trainer.model_wrapped.skipped_steps}


def enable_cpu_training():
    """DeepSpeed allows float16 only on CPUs with instructions for it, and would compile a shared-memory operator."""
    from transformers import training_args

    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    training_args.is_torch_bf16_gpu_available = lambda: True


if __name__ == "__main__":
    device, model_path, output_directory = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    if device == "cpu":
        enable_cpu_training()
    backend = "gloo" if device == "cpu" else "nccl"
    torch.distributed.init_process_group(
        backend, init_method=f"file://{output_directory}/rendezvous", rank=0, world_size=1
    )
    results = {run_id: train(model_path, output_directory, run_id) for run_id in RUNS}
    (output_directory / "results.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()
