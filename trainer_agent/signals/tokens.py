"""What the per-token signals share: input checks, masking, chunking, histograms and the trip to the host."""

import math
import struct
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainer_agent.protocol import HISTOGRAM_SIZE
from trainer_agent.signals.arrays import RAW_BINS, Array, TorchOps, host_ops
from trainer_agent.signals.observations import ZERO_BIN, Tally, histogram_bin

# Exponents stop here, so that a chunk's sum of squared ratios fits a float32.
MAX_EXPONENT = 35.0
# Below this, expm1(x) - x is mostly rounding, and x^2 / 2 is the better value of k3.
SMALL = 6e-4
TAIL = math.log(2)

_CPU_CHUNK = 1 << 16  # a chunk's temporaries stay in cache
_DEVICE_CHUNK = 1 << 22  # few kernel launches, and a few hundred MB at most


def local(value: Any, name: str) -> Tensor:
    """The caller's data as a plain tensor outside autograd."""
    if not isinstance(value, Tensor):
        try:
            return torch.as_tensor(value, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} must be a tensor, an array or a rectangular list of numbers: {error}") from None
    value = value.detach() if value.requires_grad else value
    if hasattr(value, "placements"):
        if any(placement.is_partial() for placement in value.placements):
            raise ValueError(f"{name} is a DTensor that is not reduced yet: pass {name}.full_tensor()")
        return value.to_local()
    return value


def matrices(**given: Any) -> list[Any]:
    """[sequences, tokens] tensors of one shape on one device. None stays None, and a vector is one sequence."""
    found: dict[str, Tensor] = {}
    shapes, device = set(), None
    for name, value in given.items():
        if value is None:
            continue
        tensor = local(value, name)
        if tensor.ndim != 2:
            if tensor.ndim != 1:
                raise ValueError(f"{name} must be [sequences, tokens], but its shape is {list(tensor.shape)}")
            tensor = tensor[None]
        if device is None and not tensor.is_cpu:
            device = tensor.device
        found[name] = tensor
        shapes.add(tensor.shape)
    if len(shapes) > 1:
        listed = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in found.items())
        raise ValueError(f"per-token inputs must have one shape, but {listed}")
    if device is not None:
        found = {name: tensor.to(device, non_blocking=True) for name, tensor in found.items()}
    return list(map(found.get, given))


def chunks(ops: TorchOps, *tensors: Tensor | None) -> list[list[Array]]:
    """The same whole rows of each tensor, a bounded number of tokens at a time."""
    first = tensors[0]
    assert first is not None
    sequences, width = first.shape
    rows = max(1, (_CPU_CHUNK if first.is_cpu else _DEVICE_CHUNK) // width)
    arrays = [None if tensor is None else ops.of(tensor) for tensor in tensors]
    if rows >= sequences:
        return [arrays]
    starts = range(0, sequences, rows)
    return [[None if each is None else each[start : start + rows] for each in arrays] for start in starts]


def difference(ops: TorchOps, left: Array, right: Array) -> Array:
    """left - right as new float32s, subtracted in no less precision than either has."""
    if left.dtype == right.dtype == ops.lib.float32:
        return left - right
    wide = ops.lib.float64 if ops.lib.float64 in (left.dtype, right.dtype) else ops.lib.float32
    return ops.floats(ops.cast(left, wide) - ops.cast(right, wide))


def k3_sums(ops: TorchOps, size: Array, *terms: Array) -> list[Array]:
    """The sum of each array of e^x - x - 1, where |x| is `size`."""
    if ops.within(ops.total(size) * SMALL * 10, ops.dot(size, size)):
        return [ops.total(each) for each in terms]  # Most of the sum comes from values far above the rounding.
    large = ops.floats(size >= SMALL)
    small = size - size * large
    half_squares = ops.dot(small, small) / 2
    return [ops.dot(each, large) + half_squares for each in terms]


@cache
def _bin_of_raw(ops: TorchOps) -> Array:
    edges = (struct.unpack("<f", struct.pack("<I", raw << 21))[0] for raw in range(RAW_BINS))
    return ops.of(torch.tensor([histogram_bin(edge) for edge in edges], device="cpu"))


class Download:
    """Tensors or arrays of our own on their way to the host. Only `wait` blocks."""

    def __init__(self, *arrays: Array) -> None:
        self._arrays = arrays
        self._arrived = None
        if getattr(arrays[0], "is_cuda", False):
            self._arrays = tuple(None if each is None else each.to("cpu", non_blocking=True) for each in arrays)
            self._arrived = torch.cuda.current_stream(arrays[0].device).record_event()

    def wait(self) -> tuple[Array, ...]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._arrays


class Statistics:
    """One chunk's named totals, its named values for each sequence, and its raw histogram."""

    def __init__(self, ops: TorchOps, totals: dict[str, Array], rows: dict[str, Array], histogram: Array) -> None:
        self._total_names, self._row_names = list(totals), list(rows)
        self._download = Download(ops.stack(list(totals.values())), ops.stack(list(rows.values())), histogram)

    def rows(self) -> dict[str, list[float]]:
        return dict(zip(self._row_names, self._download.wait()[1].tolist(), strict=True))

    def tally(self, size: int, histogram_name: str) -> Tally:
        """`size` tokens count. The others were zeroed, and are taken out of that bin."""
        totals, _, raw = self._download.wait()
        ops = host_ops()
        raw = ops.of(raw) if isinstance(raw, Tensor) else raw
        counts = ops.cast(ops.lib.bincount(_bin_of_raw(ops), raw, HISTOGRAM_SIZE), int).tolist()
        counts[ZERO_BIN] -= sum(counts) - size
        sums = defaultdict(float, zip(self._total_names, totals.tolist(), strict=True))
        return Tally(size, sums, {}, {histogram_name: counts})
