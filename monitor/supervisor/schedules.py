"""Lowering the learning rate inside a saved schedule, since a resume overrides the rate on the command line.

The pickle is read as opcodes and its numbers are replaced in place, so this needs no torch and runs no code.
"""

import io
import pickletools
import struct
import zipfile
from pathlib import Path

from trainer_agent.files import write_atomically


def can_scale(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(_rates(archive.read(name)) for name in archive.namelist() if name.endswith("/data.pkl"))
    except (OSError, ValueError, zipfile.BadZipFile):
        return False


def scale(path: Path, factor: float) -> None:
    """Replace the file, which leaves its other hard links as they were."""
    result = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(result, "w") as scaled:
        for name in archive.namelist():
            data = bytearray(archive.read(name))
            if name.endswith("/data.pkl"):
                for offset, rate in _rates(bytes(data)):
                    struct.pack_into(">d", data, offset, rate * factor)
            scaled.writestr(name, data)
    write_atomically(path, result.getvalue())


def _rates(pickled: bytes) -> list[tuple[int, float]]:
    """Where the base rates are. Only a LambdaLR derives every rate from them; other schedulers give none."""
    rates, keys, key = [], set(), None
    for opcode, value, offset in pickletools.genops(pickled):
        if isinstance(value, str):
            keys.add(key := value)
        elif opcode.name in ("APPEND", "APPENDS"):
            key = None
        elif isinstance(value, float) and key == "base_lrs" and opcode.name == "BINFLOAT" and offset is not None:
            rates.append((offset + 1, value))
    return rates if "lr_lambdas" in keys and "_schedulers" not in keys else []
