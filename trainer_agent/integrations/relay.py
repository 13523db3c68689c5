"""How a guard inside a trainer talks to the `steadyrun run` that started it, through a private folder."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

from trainer_agent.delivery.client import pack
from trainer_agent.files import write_atomically

FOLDER_VARIABLE = "STEADYRUN_RELAY"
SKIP_VARIABLE = "STEADYRUN_SKIP_DATA"
RESUME_VARIABLE = "STEADYRUN_RESUME_FROM"
POLL_SECONDS = 0.2


class Relay:
    """The guard sends the wire protocol's setup and step records, and waits between steps while it is held."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._records, self._hold = folder / "records", folder / "hold"
        self._position = 0
        self._unpacker = msgpack.Unpacker()

    @classmethod
    def from_environment(cls) -> "Relay | None":
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder)) if folder and os.path.isdir(folder) else None

    def send(self, record: dict[str, Any]) -> None:
        with self._records.open("ab") as file:
            file.write(pack(record))

    def wait_while_held(self) -> None:
        # Until the file is gone, or the supervisor is.
        with suppress(OSError):
            while True:
                os.kill(int(self._hold.read_text()), 0)
                time.sleep(POLL_SECONDS)

    def receive(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self._records.open("rb") as file:
            file.seek(self._position)
            self._unpacker.feed(file.read())
            self._position = file.tell()
        yield from self._unpacker

    def hold(self, held: bool) -> None:
        if held:
            write_atomically(self._hold, str(os.getpid()).encode(), sync=False)
        else:
            self._hold.unlink(missing_ok=True)
