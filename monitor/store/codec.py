"""The bytes of a packed column. All of it is lossless, NaN and infinity included."""

from typing import Any

import msgpack
import numpy as np
import zstandard
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


def pack_words(*rows: NDArray[Any]) -> bytes:
    """Equally long rows of 8-byte numbers. Bytes of like significance go together, which is what compresses."""
    words = np.stack([row.view("<i8") for row in rows])
    planes = words.view(np.uint8).reshape(len(rows), -1, 8).transpose(0, 2, 1)
    return zstandard.compress(np.ascontiguousarray(planes).data, 1)


def unpack_words(data: bytes, rows: int) -> Ints:
    planes = np.frombuffer(zstandard.decompress(data), np.uint8).reshape(rows, 8, -1)
    return np.ascontiguousarray(planes.transpose(0, 2, 1)).view("<i8").reshape(rows, -1)


def pack_points(positions: Ints, steps: Ints, values: Floats) -> bytes:
    """`positions` says which of the block's records each value came in."""
    return pack_words(np.diff(positions, prepend=0), np.diff(steps, prepend=0), values)


def unpack_points(data: bytes) -> tuple[Ints, Ints, Floats]:
    positions, steps, values = unpack_words(data, 3)
    return positions.cumsum(), steps.cumsum(), values.view("<f8")


def pack_summary(steps: Ints, values: Floats) -> bytes:
    """Uncompressed pairs, so that many summaries can be joined and read at once."""
    return np.stack([steps, values.view("<i8")], axis=1).tobytes()


def unpack_summary(data: bytes) -> tuple[Ints, Floats]:
    pairs = np.frombuffer(data, "<i8").reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1].view("<f8")


def pack_counts(steps: Ints, counts: Ints) -> bytes:
    """A histogram for each step, in the narrowest integers that hold it."""
    narrow = counts.astype(np.min_scalar_type(counts.max()))
    return pack_object([steps.tobytes(), narrow.dtype.str, narrow.tobytes()])


def unpack_counts(data: bytes) -> tuple[Ints, Ints]:
    steps, dtype, counts = unpack_object(data)
    return np.frombuffer(steps, "<i8"), np.frombuffer(counts, dtype).reshape(len(steps) // 8, -1)


def pack_object(value: Any) -> bytes:
    return zstandard.compress(msgpack.packb(value), 1)


def unpack_object(data: bytes) -> Any:
    return msgpack.unpackb(zstandard.decompress(data), strict_map_key=False)
