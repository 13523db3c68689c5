import json
import struct
from collections.abc import Iterator
from pathlib import Path

import wandb
from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
LAST_PIECES = (1, 4)


class Driver:
    """Offline, to a local file. Its system monitor is off, since it may ask a cloud's metadata service."""

    def __init__(self, folder: Path) -> None:
        off = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info", "x_disable_viewer"), True)
        self._folder, self._run = folder, wandb.init(dir=folder, mode="offline", settings=wandb.Settings(**off))
        self.log = self._run.log

    def finish(self) -> None:
        self._run.finish()

    def read(self) -> Iterator[tuple[str, int, float]]:
        for record in _records(next(self._folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()):
            history = Record.FromString(record).history
            for item in history.item:
                yield item.key or "/".join(item.nested_key), history.step.num, json.loads(item.value_json)


def _records(data: bytes) -> Iterator[bytes]:
    """It has no reader for offline runs. The file is a LevelDB log: records in pieces that cross no block's end."""
    at, record = HEADER, b""
    while at + HEADER <= len(data):
        length, kind = struct.unpack_from("<4xHB", data, at)
        record += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if -at % BLOCK < HEADER:
            at += -at % BLOCK
        if kind in LAST_PIECES:
            yield record
            record = b""
