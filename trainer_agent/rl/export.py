"""Writes the trained model as a folder that transformers and vLLM load."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from trainer_agent.rl.config import ModelConfig
from trainer_agent.rl.weights import whole


def export_model(model: Any, config: ModelConfig, path: Path, write: bool) -> None:
    """Every rank calls this and one writes. The weights stay float32: bfloat16 would round small updates away."""
    weights = {}
    # Tied parameters share one gathered tensor, which is how transformers knows to write it once.
    gathered: dict[int, Any] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) not in gathered:
            tensor = whole(value.detach())
            gathered[id(value)] = tensor.cpu() if write else None
        weights[name] = gathered[id(value)]
    if not write:
        return
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    model.save_pretrained(partial, state_dict=weights)
    AutoTokenizer.from_pretrained(config.path, trust_remote_code=config.trust_remote_code).save_pretrained(partial)
    partial.rename(path)
