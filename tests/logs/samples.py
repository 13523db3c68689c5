"""One small run, written as each framework would write it."""

import json
import math
import random
import struct

from monitor.logs.entries import Reading
from monitor.logs.log import Log
from monitor.logs.tensorboard import _checksum as checksum


def run(first=1, last=60, breaks_at=math.inf, seed=0):
    """Rows of a steady RL run whose reward collapses under exploding gradients from `breaks_at`."""
    rng = random.Random(seed)
    return [
        {
            "step": step,
            "grad_norm": round(rng.uniform(0.9, 1.1) * (200 if step >= breaks_at else 1), 4),
            "reward": round(rng.uniform(0.68, 0.72) * (0.02 if step >= breaks_at else 1), 4),
        }
        for step in range(first, last + 1)
    ]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def verl_console(rows):
    prefix = "\x1b[36m(TaskRunner pid=7)\x1b[0m "
    lines = [prefix + "{'lr': 1e-06, 'clip_ratio': 0.2}", prefix + "{'step': 900, 'reward': 1.0}"]
    for row in rows:
        lines.append(prefix + "[prompt] Think step: 1 - add; step by step, {'score': 1.0}")
        lines.append(
            f"{prefix}step:{row['step']} - actor/grad_norm:np.float64({row['grad_norm']}) - actor/lr(1e-4):0.010"
            f" - critic/score/mean:{row['reward']}\x1b[32m [repeated 2x across cluster]\x1b[0m"
        )
    return "\n".join(lines) + "\n"


def hf_console(rows, buffered=False, quote=""):
    """With tqdm's bar, which lags, and an evaluation after each dict. Buffered, the dicts all come at the end."""
    bars, dicts = [], []
    for row in rows:
        bar = f"\r 10%|█         | {row['step']}/1000 [00:05<17:00,  5.13s/it]"
        values = {"grad_norm": row["grad_norm"], "reward": row["reward"], "epoch": row["step"] / 1000}
        printed = "{" + ", ".join(f"'{key}': {quote}{value}{quote}" for key, value in values.items()) + "}\n"
        evaluated = f"{ {'eval_loss': 1.0, 'epoch': values['epoch']} }\n"
        blank, inner = f"\r{' ' * 60}\r", "\n\r 80%|████████  | 4/5 [00:00<00:00, 39.12it/s]\x1b[A"
        bars += [bar.replace(f" {row['step']}/", f" {row['step'] - 1}/"), blank, "" if buffered else printed, bar]
        bars += [inner, blank, "\n", blank, "\x1b[A", "" if buffered else evaluated, bar]
        bars += [inner, f"\n{blank[:-1]}\x1b[A"]
        dicts += [printed, evaluated] * buffered
    return '{\n  "lr": 0.1\n}\n' + "Map: 100%|██████████| 7/7 [00:00<00:00]\n" + "".join(bars + dicts)


def swift(rows):
    lines = [{"global_step/max_steps": f"{row['step']}/60", "elapsed_time": "1m 2s"} | without(row) for row in rows]
    return jsonl([*lines, {"best_metric": None, "global_step": rows[-1]["step"], "log_history": lines}])


def megatron(rows):
    return "".join(
        f" [2025-01-01 10:00:00] iteration {row['step']:8}/ 1000 | lm loss: {row['reward']:.6E} |"
        f" grad norm: {row['grad_norm']} | number of nan iterations:   0 |\ntime (ms) | optimizer: 77.43\n"
        for row in rows
    )


def nemo_console(rows):
    return "".join(
        f"===== Step {row['step']}/60 =====\n📊 Validation Results:\n  • Avg Reward: 9.0\n📊 Training Results:\n"
        f"  • Loss: {row['grad_norm']}\n  • Avg Reward: {row['reward']}\n  • Total step time: 35.70s\n"
        for row in rows
    )


def nemo_metrics(rows):
    return json.dumps({f"train/{key}": {row["step"]: row[key] for row in rows} for key in without(rows[0])}, indent=2)


def table(rows, header="step,grad_norm,reward", line="{step},{grad_norm},{reward}"):
    return header + "\n" + "".join(line.format(**row) + "\n" for row in rows)


def without(row):
    return {key: value for key, value in row.items() if key != "step"}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def event(step, body):
    record = b"\t" + struct.pack("<d", 1.7e9 + step) + (b"\x10" + varint(step) if step else b"") + body
    return b"".join(part + struct.pack("<I", checksum(part)) for part in (struct.pack("<Q", len(record)), record))


def events(rows, as_tensors=False):
    records = [event(0, field(3, b"brain.Event:2"))]
    for row in rows:
        for key, value in without(row).items():
            packed = struct.pack("<f", value)
            scalar = field(8, b"\x08\x01" + field(2, b"") + field(5, packed)) if as_tensors else b"\x15" + packed
            records.append(event(row["step"], field(5, field(1, field(1, f"train/{key}".encode()) + scalar))))
    return b"".join(records)


# File name -> writer, and the keys under which the two numbers appear.
FORMATS = {
    "plain.jsonl": (jsonl, "grad_norm", "reward"),
    "verl.jsonl": (lambda rows: jsonl({"step": r["step"], "data": without(r)} for r in rows), "grad_norm", "reward"),
    "nested.jsonl": (
        lambda rows: jsonl([{"config": {"lr": 1}}, *({"iter": r["step"], "train": without(r)} for r in rows)]),
        "train/grad_norm",
        "train/reward",
    ),
    "logging.jsonl": (swift, "grad_norm", "reward"),
    "trainer_state.json": (lambda rows: json.dumps({"epoch": 1, "log_history": rows}, indent=2), "grad_norm", "reward"),
    "state.txt": (lambda rows: json.dumps({"global_step": 60, "log_history": rows}, indent=2), "grad_norm", "reward"),
    "list.json": (json.dumps, "grad_norm", "reward"),
    "columns.json": (lambda rows: json.dumps({k: [r[k] for r in rows] for k in rows[0]}), "grad_norm", "reward"),
    "metrics.json": (nemo_metrics, "train/grad_norm", "train/reward"),
    "verl.log": (verl_console, "actor/grad_norm", "critic/score/mean"),
    "hf.log": (hf_console, "grad_norm", "reward"),
    "hf-buffered.log": (lambda rows: hf_console(rows, buffered=True, quote="'"), "grad_norm", "reward"),
    "openrlhf.log": (
        lambda rows: "".join(f"INFO ✨ Global step {row['step']}: {without(row)}\n" for row in rows),
        "grad_norm",
        "reward",
    ),
    "megatron.out": (megatron, "grad norm", "lm loss"),
    "nemo.log": (nemo_console, "Loss", "Avg Reward"),
    "wide.csv": (table, "grad_norm", "reward"),
    "newest-first.csv": (lambda rows: table(rows[::-1]), "grad_norm", "reward"),
    "excel.csv": (
        lambda rows: "\ufeffMy run\r\n\r\n" + table(rows).replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "grad_norm",
        "reward",
    ),
    "long.csv": (
        lambda rows: (
            table(rows, "step,tag,value", "{step},grad_norm,{grad_norm}")
            + table(rows, "step,tag,value", "{step},reward,{reward}")
        ),
        "grad_norm",
        "reward",
    ),
    "wandb.csv": (
        lambda rows: table(
            rows,
            '"Step","notes","a - b - train/global_step","a - b - grad_norm","a - b - grad_norm__MIN","a - b - reward"',
            '"7{step}","","{step}","{grad_norm}","0","{reward}"',
        ),
        "grad_norm",
        "reward",
    ),
    "events.out.tfevents.1": (events, "train/grad_norm", "train/reward"),
    "events.out.tfevents.2": (lambda rows: events(rows, as_tensors=True), "train/grad_norm", "train/reward"),
}


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def write(folder, name, content):
    (folder / name).write_bytes(as_bytes(content))
    return folder / name


def load(path, **options):
    return Log(Reading(**options)).read(path)


def lineage(log):
    """Step -> key -> values, for the last attempt and what it inherited."""
    return {step: values for attempt, upto in log.attempts[-1].lineage() for step, values in attempt.steps(upto)}
