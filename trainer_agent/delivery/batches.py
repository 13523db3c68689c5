"""Batches whose records are packed once, and are then joined, stored and sent as bytes."""

import io
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import msgpack

from trainer_agent.delivery.client import pack

# How a stored batch begins. After damage, reading goes on at the next one.
_OPENING = b"\x83\xa6origin"
_CRC_BYTES = 4


@dataclass(slots=True)
class PackedBatch:
    """A `protocol.Batch`."""

    origin: dict[str, Any]
    first: int
    records: list[bytes]

    @property
    def end(self) -> int:
        return self.first + len(self.records)

    def body(self, **extras: Any) -> bytes:
        fields, packer = {"origin": self.origin, "first": self.first, **extras}, msgpack.Packer()
        head = packer.pack_map_header(len(fields) + 1) + b"".join(
            pack(key) + pack(item) for key, item in fields.items()
        )
        return b"".join([head, pack("records"), packer.pack_array_header(len(self.records)), *self.records])

    def frame(self) -> bytes:
        """As it is stored: a CRC-32, then the MessagePack."""
        body = self.body()
        return zlib.crc32(body).to_bytes(_CRC_BYTES) + body

    def halves(self) -> list["PackedBatch"]:
        half = len(self.records) // 2
        return [
            PackedBatch(self.origin, self.first, self.records[:half]),
            PackedBatch(self.origin, self.first + half, self.records[half:]),
        ]


def join(batches: list[PackedBatch], later: PackedBatch) -> None:
    """Add `later` to the list, as a part of the last batch if it follows that."""
    if batches and (batches[-1].origin, batches[-1].end) == (later.origin, later.first):
        batches[-1].records += later.records
    else:
        batches.append(later)


def read_frames(data: bytes) -> tuple[list[PackedBatch], bool]:
    """The intact batches, and whether nothing else is there."""
    batches: list[PackedBatch] = []
    intact, start = 0, data.find(_OPENING, _CRC_BYTES)
    while start >= 0:
        size = 1
        if found := _read_frame(data, start):
            batch, size = found
            join(batches, batch)
            intact += _CRC_BYTES + size
        start = data.find(_OPENING, start + size)
    return batches, 0 < intact == len(data)


def _read_frame(data: bytes, start: int) -> tuple[PackedBatch, int] | None:
    file = io.BytesIO(data)
    file.seek(start)
    reader = msgpack.Unpacker(file, max_buffer_size=len(data))
    try:
        reader.read_map_header()
        _, origin, _, first, _ = islice(reader, 5)
        ends = list(_record_ends(reader))
    except (ValueError, TypeError, msgpack.UnpackException):
        return None
    if zlib.crc32(data[start : start + ends[-1]]).to_bytes(_CRC_BYTES) != data[start - _CRC_BYTES : start]:
        return None
    return PackedBatch(origin, first, [data[start + a : start + b] for a, b in pairwise(ends)]), ends[-1]


def _record_ends(reader: msgpack.Unpacker) -> Iterator[int]:
    count = reader.read_array_header()
    yield reader.tell()
    for _ in range(count):
        reader.skip()
        yield reader.tell()
