"""Which tokens of a chunk count, and the operations that leave the others out."""

from functools import cached_property

from trainer_agent.signals.arrays import Array, TorchOps


class Everything:
    """Every token counts, so there is nothing to do."""

    def __init__(self, ops: TorchOps, like: Array) -> None:
        self._ops, self._like = ops, like

    def lengths(self) -> Array:
        return self._ops.number(self._like.shape[1], self._like, len(self._like))

    def zeroed(self, values: Array) -> Array:
        """`values`, changed in place to 0 where a token does not count."""
        return values

    def sunk(self, values: Array) -> Array:
        """Finite values, with minus infinity where a token does not count."""
        return values

    def among(self, flags: Array) -> Array:
        """`flags`, which may have a single column, for the tokens that count."""
        return flags if flags.shape == self._like.shape else self._ops.lib.broadcast_to(flags, self._like.shape)

    def neighbours(self) -> "Everything":
        """The tokens that count, as does the next one."""
        return Everything(self._ops, self._like[:, 1:])

    def count(self) -> Array:
        return self._ops.number(len(self._like) * self._like.shape[1], self._like)

    def after(self, edge: int, values: Array) -> tuple[Array, Array]:
        """The number and the sum of the values that lie more than `edge` tokens into their response."""
        later = values[:, edge:]
        return self._ops.number(len(later) * later.shape[1], later), self._ops.total(later)

    def narrowed(self, flags: Array) -> "Some":
        """Those that are flagged too. They keep their places in the response."""
        return Some(self._ops, flags, self._ops.lib.ones_like(flags))


class Some(Everything):
    def __init__(self, ops: TorchOps, flags: Array, response: Array) -> None:
        super().__init__(ops, flags)
        self._flags, self._response = flags, response
        self._bits = ops.cast(flags, ops.lib.int32)

    def lengths(self) -> Array:
        return self._weights.sum(1)

    def zeroed(self, values: Array) -> Array:
        # Unlike a float product this clears NaN, and unlike `where` it vectorises.
        whole = values.view(self._bits.dtype)
        whole *= self._bits
        return values

    def sunk(self, values: Array) -> Array:
        return values + self._holes

    def among(self, flags: Array) -> Array:
        return flags & self._flags

    def neighbours(self) -> "Some":
        both = self._flags[:, 1:] & self._flags[:, :-1]
        return Some(self._ops, both, both)

    def count(self) -> Array:
        return self._ops.count(self._flags)

    def after(self, edge: int, values: Array) -> tuple[Array, Array]:
        return self._ops.count_and_sum(self._places > edge, values)

    def narrowed(self, flags: Array) -> "Some":
        return Some(self._ops, flags & self._flags, self._response)

    @cached_property
    def _weights(self) -> Array:
        return self._ops.floats(self._flags)

    @cached_property
    def _holes(self) -> Array:
        return 1 - 1 / self._weights

    @cached_property
    def _places(self) -> Array:
        """Counted from 1 along the response, so neither a prompt nor padding moves them."""
        int32 = self._bits.dtype
        return self._ops.cast(self._response, int32).cumsum(1, dtype=int32) * self._bits


def counted(ops: TorchOps, flags: Array | None, like: Array) -> tuple[slice, Everything]:
    """The columns that are worth a look, and the tokens that count in them."""
    if flags is None:
        return slice(0, None), Everything(ops, like)
    columns, full = ops.extent(flags)
    flags = flags[:, columns]
    return columns, Everything(ops, flags) if full else Some(ops, flags, flags)
