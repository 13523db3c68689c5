"""A trainer with no agent, for `steadyrun run`: it prints its steps, and saves and resumes as Transformers does."""

import itertools
import json
import sys
import time
from pathlib import Path

from tests.supervisor.saves import save_hf

folder = Path(sys.argv[1])
start = max((int(path.parent.name.split("-")[1]) for path in folder.glob("checkpoint-*/trainer_state.json")), default=0)
for step in itertools.count(start + 1):
    print(json.dumps({"step": step, "loss": 1 + step % 3 / 100}))
    if step % 10 == 0:
        save_hf(folder, step)
    time.sleep(0.02)
