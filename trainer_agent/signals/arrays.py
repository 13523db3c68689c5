"""The few operations that the token formulas are written in, for torch and for NumPy.

A micro-batch costs little more than starting each operation. On the CPU, NumPy starts one several times faster than
torch, on the tensors' own memory.
"""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack

# A tensor or an array, whichever the operations work on.
Array = Any

# A float32's sign, exponent and top two mantissa bits. The host folds these into the protocol's bins.
RAW_BINS = 2048


class TorchOps:
    """For any device. Nothing here reads the data, so nothing waits for it. `lib` has what both spell alike."""

    lib: Any = torch

    def quiet(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def of(self, tensor: Tensor) -> Array:
        return tensor

    def cast(self, values: Array, dtype: Any) -> Array:
        # On the CPU, bytes convert several times faster than booleans.
        return (values.view(torch.uint8) if values.dtype == torch.bool and dtype is not bool else values).to(dtype)

    def floats(self, values: Array) -> Array:
        return self.cast(values, torch.float32)

    def within(self, size: Array, limit: float) -> bool:
        """Whether `size` is known to be below the limit, so that the care for larger values would change nothing."""
        return False

    def extent(self, flags: Array) -> tuple[slice, bool]:
        """Columns that hold all the set flags, and whether every flag in them is known to be set."""
        return slice(0, None), False

    def number(self, value: float, like: Array, rows: int | None = None) -> Array:
        """A value that is known on the host, once or for each row, in a form that `stack` takes."""
        return like.new_full(() if rows is None else (rows,), value, dtype=torch.float32)

    def total(self, values: Array) -> Array:
        return values.sum()

    def count(self, flags: Array) -> Array:
        return flags.sum(dtype=torch.float32)

    def count_and_sum(self, flags: Array, values: Array) -> tuple[Array, Array]:
        return self.count(flags), self.dot(self.floats(flags), values)

    def dot(self, left: Array, right: Array) -> Array:
        return left.ravel().dot(right.ravel())

    def largest(self, values: Array) -> Array:
        return values.max()

    def range(self, size: int, like: Array) -> Array:
        return torch.arange(size, device=like.device)

    def clamp(self, values: Array, low: float, high: float) -> Array:
        return values.clamp(low, high)

    def stack(self, parts: list[Array]) -> Array:
        return torch.stack(parts)

    def histogram(self, values: Array) -> Array:
        return scattered_counts((values.view(torch.int32) >> 21).bitwise_and_(RAW_BINS - 1))


def scattered_counts(index: Tensor) -> Tensor:
    """bincount without its look at the data, which would wait for the device. Lanes spread the atomic adds."""
    lanes = index.reshape(math.gcd(index.numel(), 256), -1).long()
    counts = index.new_zeros(len(lanes), RAW_BINS)
    return counts.scatter_add_(1, lanes, index.new_ones(()).expand_as(lanes)).sum(0)


class NumpyOps(TorchOps):
    def __init__(self, numpy: Any) -> None:
        self.lib = numpy
        self.count, self.stack = numpy.count_nonzero, numpy.array  # type: ignore[method-assign]
        self._ones = numpy.ones(0, numpy.float32)

    def quiet(self) -> AbstractContextManager[Any]:
        return self.lib.errstate(all="ignore")

    def of(self, tensor: Tensor) -> Array:
        # Through an alias, since `numpy` would forbid the trainer ever to resize or free its tensor's storage.
        return from_dlpack(to_dlpack(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)).numpy()

    def cast(self, values: Array, dtype: Any) -> Array:
        return values.astype(dtype, "C", copy=False)

    def floats(self, values: Array) -> Array:
        return values.astype(self.lib.float32, "C", copy=False)

    def within(self, size: Array, limit: float) -> bool:
        return bool(size < limit)

    def extent(self, flags: Array) -> tuple[slice, bool]:
        used = (flags if len(flags) == 1 else flags.any(0)).tobytes()
        if (first := used.find(1)) < 0:
            return slice(0, 1), False
        end = used.rfind(1) + 1
        return slice(first, end), self.count(flags) == len(flags) * (end - first)

    def number(self, value: float, like: Array, rows: int | None = None) -> Array:
        return value if rows is None else [value] * rows

    def total(self, values: Array) -> Array:
        # BLAS takes a dot product with ones faster than NumPy takes a sum.
        if len(ones := self._ones) < values.size:
            ones = self._ones = self.lib.ones(values.size, self.lib.float32)
        return values.ravel().dot(ones[: values.size])

    def largest(self, values: Array) -> Array:
        return values.item(values.argmax())

    def range(self, size: int, like: Array) -> Array:
        return self.lib.arange(size)

    def clamp(self, values: Array, low: float, high: float) -> Array:
        return self.lib.minimum(self.lib.maximum(values, low), high)

    def histogram(self, values: Array) -> Array:
        return self.lib.bincount((values.view(self.lib.uint32) >> 21).ravel(), minlength=RAW_BINS)


def ops_for(tensor: Tensor) -> TorchOps:
    return host_ops() if tensor.is_cpu and type(tensor) is Tensor else TorchOps()


@cache
def host_ops() -> TorchOps:
    # The agent does not require NumPy. If there is one, torch has imported it.
    numpy = sys.modules.get("numpy")
    return NumpyOps(numpy) if numpy else TorchOps()
