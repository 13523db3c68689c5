"""The commands that read logs, on a long run in each format."""

import json
import struct
import tempfile
from collections.abc import Callable, Iterator

from benchmarks.scale.commands import run_command
from benchmarks.scale.population import Site
from benchmarks.workload import Row, rows
from tests.logs.samples import event, field

SIGNALS = {
    "actor/grad_norm": 1.0,
    "actor/entropy": 0.4,
    "actor/pg_loss": 0.01,
    "actor/pg_clipfrac": 0.002,
    "actor/ppo_kl": 0.0005,
    "critic/score/mean": 0.6,
    "response_length/mean": 900.0,
    "training/rollout_probs_diff_mean": 0.004,
}
LEVELS = SIGNALS | {f"timing_s/phase_{index}": 10.0 for index in range(30 - len(SIGNALS))}


def verl_line(step: int, row: Row) -> bytes:
    pairs = " - ".join(f"{key}:{value}" for key, value in row.items())
    return f"\x1b[36m(TaskRunner pid=1)\x1b[0m step:{step} - {pairs}\nINFO engine is idle\n".encode()


def csv_line(step: int, row: Row) -> bytes:
    header = f"step,{','.join(row)}\n" if step == 1 else ""
    return f"{header}{step},{','.join(map(str, row.values()))}\n".encode()


def event_records(step: int, row: Row) -> bytes:
    """A record a scalar, as PyTorch writes them."""
    scalars = (field(1, key.encode()) + b"\x15" + struct.pack("<f", value) for key, value in row.items())
    return b"".join(event(step, field(5, field(1, scalar))) for scalar in scalars)


WRITERS: dict[str, Callable[[int, Row], bytes]] = {
    "JSON Lines": lambda step, row: f"{json.dumps({'step': step} | row)}\n".encode(),
    "CSV": csv_line,
    "verl console": verl_line,
    "HF console": lambda step, row: f"{row | {'epoch': step / 1e5}}\n".encode(),
    "TensorBoard": event_records,
}


def measure(site: Site) -> Iterator[tuple[str, float, str]]:
    peak = 0.0
    for name, writer in WRITERS.items():
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(writer(step, row) for step, row in enumerate(rows(site.size.steps, LEVELS), 1))
            file.flush()
            for verb in ("analyze", "read", "import") if name == "JSON Lines" else ("analyze",):
                took, megabytes = run_command(site, verb, file.name)
                peak = max(peak, megabytes)
                yield f"`steadyrun {verb}`, {name}", took, "s"
    yield "The most memory that one of these took", peak, "MB"
