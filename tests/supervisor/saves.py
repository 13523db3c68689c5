"""Checkpoints in each framework's layout, with a word for weights."""

import json


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save_hf(root, step, weights="sound"):
    files = {"model.safetensors": weights, "optimizer.pt": "moments", "scheduler.pt": "schedule"}
    return write(root / f"checkpoint-{step}", files | {"trainer_state.json": json.dumps({"global_step": step})})


def save_verl(root, step, weights="sound"):
    parts = {"model": weights, "optim": "moments", "extra_state": "schedule"}
    files = {f"actor/{part}_world_size_2_rank_{rank}.pt": text for part, text in parts.items() for rank in range(2)}
    folder = write(root / f"global_step_{step}", files | {"data.pt": "position"})
    write(root, {"latest_checkpointed_iteration.txt": str(step)})
    return folder


def save_nemo(root, step, weights="sound"):
    files = {"training_info.json": "{}", "policy/weights/model": weights, "policy/optimizer/state": "moments"}
    return write(root / f"tmp_step_{step}", files | {"train_dataloader.pt": "position"}).rename(root / f"step_{step}")
