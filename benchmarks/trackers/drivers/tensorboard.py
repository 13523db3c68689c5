import time
from collections.abc import Iterator
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter


class Driver:
    """The writer under PyTorch's SummaryWriter, with one event for a step: far cheaper than one for each scalar."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._writer = folder, EventFileWriter(str(folder))

    def log(self, row: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def finish(self) -> None:
        self._writer.close()

    def read(self) -> Iterator[tuple[str, int, float]]:
        for event in LegacyEventFileLoader(str(next(self._folder.glob("events.*")))).Load():
            yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)
