"""The last few values of a run's main signals, for lists and metrics that cover many runs."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from monitor.rules import signal_for
from monitor.store.rows import Piece, each_row
from trainer_agent.protocol import Signal
from trainer_agent.recording import step_value

RECENT_STEPS = 60
# A step and its value. Packed, since every step of every run reads and writes all of them.
POINT = struct.Struct("<qd")
MAIN_SIGNALS = {
    Signal.GRAD_NORM,
    Signal.GRAD_CLIP_FREQUENCY,
    Signal.POLICY_CLIP_FRACTION,
    Signal.MULT_PROB_ERROR,
    Signal.MISMATCH_ABS_MEAN,
    Signal.REWARD,
    Signal.LOSS,
    Signal.ENTROPY,
}


def remember(recent: dict[str, bytes], rows: Sequence[Piece]) -> dict[str, bytes]:
    """Each signal's points. Of a step's updates, the largest or a NaN stands for them all."""
    updated = dict(recent)
    for row in each_row(rows[-RECENT_STEPS:], last=RECENT_STEPS):
        for signal, name in main_signals(tuple(row.values)).items():
            point = POINT.pack(row.step, step_value(row.values[name]))
            updated[signal] = (updated.get(signal, b"") + point)[-RECENT_STEPS * POINT.size :]
    return updated


def rewind(recent: dict[str, bytes], last_step: int) -> dict[str, bytes]:
    return {
        signal: b"".join(POINT.pack(step, value) for step, value in POINT.iter_unpack(points) if step <= last_step)
        for signal, points in recent.items()
    }


@lru_cache(maxsize=1024)
def main_signals(names: tuple[str, ...]) -> dict[str, str]:
    """Each main signal among the names, and the name that it was logged under."""
    found: dict[str, str] = {}
    for name in sorted(names):
        if (signal := signal_for(name)) in MAIN_SIGNALS and signal and (name == signal or signal not in found):
            found[signal.value] = name
    return found
