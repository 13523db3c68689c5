"""The sequences with the largest mismatch, each as a window around its worst token."""

from typing import Any

from trainer_agent.signals.arrays import Array, TorchOps
from trainer_agent.signals.observations import WORST_COUNT
from trainer_agent.signals.tokens import Download

WINDOW = 64


def cut(ops: TorchOps, gap: Array, first_column: int, shown: list[Array | None]) -> Download:
    """Of one chunk. `shown` is both logprobs, the mask and the ids; `gap` lacks the columns before `first_column`."""
    whole: Array = shown[0]
    sequences, length = whole.shape
    width = min(WINDOW, length)
    rows, peaks = ops.range(sequences, gap), gap.argmax(1)
    gaps = gap[rows, peaks]
    if sequences > WORST_COUNT:
        rows = (-gaps).argsort()[:WORST_COUNT]
        gaps, peaks = gaps[rows], peaks[rows]
    starts = ops.clamp(peaks + (first_column - width // 2), 0, length - width)
    places = (rows * length + starts)[:, None] + ops.range(width, gap)
    return Download(gaps, starts, *[None if part is None else part.take(places) for part in shown])


def read(downloads: list[Download]) -> list[dict[str, Any]]:
    chunks = [download.wait() for download in downloads]
    found = [(gap, chunk, row) for chunk in chunks for row, gap in enumerate(chunk[0].tolist()) if gap > 0]
    found.sort(key=lambda item: -item[0])
    return [
        _window(*[None if part is None else part[row].tolist() for part in chunk])
        for _, chunk, row in found[:WORST_COUNT]
    ]


def _window(gap: Any, start: Any, sampler: Any, old: Any, inside: Any, ids: Any) -> dict[str, Any]:
    if inside and not all(inside):
        first, end = inside.index(True), len(inside) - inside[::-1].index(True)
        sampler, old = ([side[i] if inside[i] else None for i in range(first, end)] for side in (sampler, old))
        start, ids = start + first, ids and ids[first:end]
    return {"gap": gap, "start": start, "token_ids": ids, "sampler_logprobs": sampler, "trainer_logprobs": old}
