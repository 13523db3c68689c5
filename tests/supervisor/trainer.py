"""A small trainer that prints, saves, rotates and resumes the way verl or NeMo-RL does.

Its sampler goes stale at step --fault, unless the process started from a checkpoint.
"""

import argparse
import json
import random
import shutil
import sys
import time
from pathlib import Path

from tests.supervisor.saves import save_nemo, save_verl

parser = argparse.ArgumentParser()
parser.add_argument("style", choices=["verl", "nemo"])
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--fault", type=int, default=10**9)
parser.add_argument("--crash", type=int, default=10**9, help="exit with 3 after this step")
parser.add_argument("--wait", type=int, default=10**9, help="on the first launch, hang after this step")
parser.add_argument("--keep", type=int, default=1)
parser.add_argument("--forget", action="store_true", help="never resume")
parser.add_argument("--log", type=Path)
parser.add_argument("--unjudged", action="store_true", help="there is no collector to wait for")
args = parser.parse_args()


def is_kept(step):
    ledger = args.folder / "_steadyrun/steadyrun.json"
    entries = json.loads(ledger.read_text())["committed"].values() if ledger.exists() else []
    return any(
        each["record"]["step"] == step and not each.get("abandoned") and (each.get("health") or args.unjudged)
        for each in entries
    )


prefix = {"verl": "global_step_", "nemo": "step_"}[args.style]
tracker = args.folder / "latest_checkpointed_iteration.txt"
if args.style == "verl":
    start = int(tracker.read_text()) if tracker.exists() else 0
else:
    start = max((int(path.name.removeprefix(prefix)) for path in args.folder.glob("step_*")), default=0)
start = 0 if args.forget else start
weights = next((args.folder / f"{prefix}{start}").rglob("model*")).read_text() if start else "sound"
print(f"resumed from {start} with {weights} weights", file=sys.stderr)
log = args.log.open("w", buffering=1) if args.log else None

saved = []
for step in range(start + 1, args.steps + 1):
    noise = random.Random(step)
    broken = step >= args.fault and not start
    weights = "broken" if broken else weights
    gap = noise.uniform(4e-4, 5e-4) + (0.3 * (step - args.fault + 1) if broken else 0)
    reward = noise.gauss(0.6, 0.01) * (0.2 if broken else 1)
    if step % 10 == 0:
        saved.append({"verl": save_verl, "nemo": save_nemo}[args.style](args.folder, step, weights))
        if len(saved) > args.keep:
            shutil.rmtree(saved.pop(0) / ("actor" if args.style == "verl" else ""))
    metrics = {"actor/grad_norm": noise.gauss(0.2, 0.01), "rollout_corr/k3_kl": gap, "critic/score/mean": reward}
    if log:
        print(json.dumps({"step": step, "data": metrics}), file=log)
    elif args.style == "verl":
        print(f"(TaskRunnerV1 pid=7) step:{step} - " + " - ".join(f"{key}:{value}" for key, value in metrics.items()))
    else:
        print(f"\n===== Step {(step - 1) % 25 + 1}/25 =====\nLogged data to logs/train_data_step{step}.jsonl")
        print(f"\n📊 Training Results:\n  • Generation KL Error: {gap:.4f}\n  • Avg Reward: {reward:.4f}")
    if step == args.crash and not start:
        sys.exit(3)
    time.sleep(60 if step == args.wait and not start else 0.005)
    # A real trainer's saves are far enough apart for each to be kept and judged before the next rotates it away.
    while step % 10 == 0 and not is_kept(step):
        time.sleep(0.02)
