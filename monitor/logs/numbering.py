"""Gives a step to entries that name none, and a running one to those that count afresh in each epoch."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from monitor.logs.entries import Entry, Reading

# A few entries without a step at the top of a file may be its header.
_PREAMBLE = 3


def numbered(entries: Iterable[Entry], reading: Reading) -> Iterator[Entry]:
    counter = _Counter(reading)
    preamble: list[Entry] = []
    stepped = counting = training = False
    offset, last_step, last_epoch = 0, 0, None
    for entry in entries:
        if entry.step is None:
            if not stepped:
                if not (counting or training) and (training := reading.is_training(entry.values)):
                    preamble.clear()  # printed configs
                preamble.append(entry)
                if counting := counting or len(preamble) > _PREAMBLE:
                    yield from map(counter.place, preamble)
                    preamble.clear()
            continue
        if counting and not any(map(reading.signal, entry.values)):
            continue
        stepped = True
        epoch = entry.values.get("epoch")
        if epoch is not None and last_epoch is not None and epoch != last_epoch:
            if epoch > last_epoch and entry.step + offset < last_step:
                offset = last_step + (entry.step == 0)
                reading.notes["steps"] = "The log counts steps afresh in each epoch; here they run on."
            elif epoch < last_epoch and entry.step <= 1:
                offset = 0
        last_step, last_epoch = entry.step + offset, epoch if epoch is not None else last_epoch
        yield entry._replace(step=last_step) if offset else entry
    if not stepped:
        yield from map(counter.place, preamble)


class _Counter:
    """Steps from the progress bar if the log has one, else from counting.

    An epoch that goes back is a restart, and so is training that follows a run's closing summary.
    """

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._epochs: list[float] = []
        self._steps: list[int] = []
        self._last = 0
        self._stride = 1
        self._by_bar: bool | None = None
        self._ended = False

    def place(self, entry: Entry) -> Entry:
        values = entry.values
        self._ended = self._ended or "train_runtime" in values
        if "train_runtime" in values or all(key.startswith("eval_") or key == "epoch" for key in values):
            return entry._replace(step=self._last)
        if self._by_bar is None:
            self._by_bar = entry.progress is not None
            source = "are read off its progress bar" if self._by_bar else "count its rows from 1"
            self._reading.notes["steps"] = f"The log names no steps, so they {source}."

        if self._ended and self._reading.is_training(values):
            self._epochs, self._steps, self._last, self._ended = [], [], 0, False
        epoch = values.get("epoch", 0.0)
        if self._epochs and epoch < self._epochs[-1]:
            kept = bisect_left(self._epochs, epoch)
            del self._epochs[kept:], self._steps[kept:]
            self._last = self._steps[-1] if self._steps else 0
        if self._by_bar and entry.progress is not None and entry.progress > self._last:
            self._stride = entry.progress - self._last if self._steps else 1
            self._last = entry.progress
        else:
            self._last += self._stride
        self._epochs.append(epoch)
        self._steps.append(self._last)
        return entry._replace(step=self._last)
