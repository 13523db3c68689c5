"""TensorBoard event files. Scalars need so little of the protobuf format that it is read here directly."""

import struct
from collections.abc import Iterator
from typing import IO, Any

from google_crc32c import value as crc32c

from monitor.logs.entries import Entry, LogError, Reading
from trainer_agent.protocol import MAX_STEP

_HEADER = struct.Struct("<QI")
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
# Larger records hold images, audio or graphs.
_MAX_RECORD = 1 << 20
# A TensorProto's type -> how its numbers are packed, and the field that may hold them in place of its raw content.
_TENSOR_TYPES = {1: (_FLOAT, 5), 2: (_DOUBLE, 6)}


def is_event_file(head: bytes) -> bool:
    """A record's length fits 4 of its 8 bytes, and an event starts with its time."""
    return head[4:8] == bytes(4) and head[12:13] == b"\t"


def read_events(stream: IO[bytes], reading: Reading) -> Iterator[Entry]:
    """An entry for each run of scalars with one step."""
    reading.format = "TensorBoard events"
    step, time = -1, 0.0
    values: dict[str, float] = {}
    # PyTorch writes a record a scalar. From step to step only its first and last bytes change.
    tags: dict[bytes, str] = {}
    step_bytes = b"?"
    for count, record in enumerate(_records(stream, reading), 1):
        tag = tags.get(record[9 + len(step_bytes) : -4]) if record.startswith(step_bytes, 9) else None
        if tag is not None and tag not in values:
            values[tag] = _FLOAT.unpack(record[-4:])[0]
            continue
        try:
            event = dict(_fields(record))
            scalars = dict(_scalars(event.get(5, b"")))
            event_step, event_time = event.get(2, 0), _DOUBLE.unpack(event.get(1, bytes(8)))[0]
            if not scalars or event_step > MAX_STEP:
                continue
        except (IndexError, TypeError, ValueError, struct.error):
            raise LogError(f"record {count} of the event file is damaged") from None
        if event_step != step or not values.keys().isdisjoint(scalars):
            if values:
                yield Entry(step, values, time)
            step, time, values = event_step, event_time, {}
        values |= scalars
        step_bytes = b"?"
        if 5 in event and record.endswith(event[5]) and len(scalars) == 1 and record[-5] == 0x15:
            start = len(record) - len(event[5]) - 2
            if record[start] == 0x2A and event[5][2] == 0x0A and len(event[5]) == event[5][3] + 9:
                step_bytes, tags[record[start:-4]] = record[9:start], next(iter(scalars))
    if values:
        yield Entry(step, values, time)


def _records(stream: IO[bytes], reading: Reading) -> Iterator[bytes]:
    """Those that their checksums vouch for. After a damaged length, reading goes on at the next sound one."""
    sizes: dict[bytes, int] = {}
    at, header = 0, stream.read(_HEADER.size)
    while len(header) == _HEADER.size:
        if (size := sizes.get(header)) is None:
            size, checksum = _HEADER.unpack(header)
            if checksum != _checksum(header[:8]):
                _note_damage(reading, at)
                at, header = at + 1, header[1:] + stream.read(1)
                continue
            if size < 1000:  # A scalar's; the same few come again and again.
                sizes[header] = size
        left = size + 4  # with its checksum
        while left > _MAX_RECORD and stream.read(_MAX_RECORD):
            left -= _MAX_RECORD
        record = stream.read(min(left, _MAX_RECORD))
        if len(record) < left:
            break
        if size == left - 4:
            if int.from_bytes(record[-4:], "little") == _checksum(content := record[:-4]):
                yield content
            else:
                _note_damage(reading, at)
        at, header = at + _HEADER.size + size + 4, stream.read(_HEADER.size)
    if header:
        reading.notes["cut"] = "The event file ends inside a record."


def _checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _note_damage(reading: Reading, at: int) -> None:
    if "damaged" not in reading.notes:
        reading.notes["damaged"] = f"Records that fail their checksum are left out, the first at byte {at:,}."


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        value: Any
        if key & 7 == 0:
            value, at = _varint(message, at)
        else:
            size, at = _varint(message, at) if key & 7 == 2 else ({1: 8, 5: 4}.get(key & 7, len(message)), at)
            value, at = message[at : at + size], at + size
            if at > len(message):
                raise ValueError("a field runs past its message")
        yield key >> 3, value


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = message[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise ValueError("a varint is too long")


def _scalars(summary: bytes) -> Iterator[tuple[str, float]]:
    for number, message in _fields(summary):
        value = dict(_fields(message)) if number == 1 else {}
        tag = str(value.get(1, b""), "utf-8", "replace")
        if 2 in value:
            yield tag, _FLOAT.unpack(value[2])[0]
        elif 8 in value and (tensor := dict(_fields(value[8]))).get(1) in _TENSOR_TYPES:
            packing, field = _TENSOR_TYPES[tensor[1]]
            if len(content := tensor.get(4) or tensor.get(field, b"")) == packing.size:
                yield tag, packing.unpack(content)[0]
