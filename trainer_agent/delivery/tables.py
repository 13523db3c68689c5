"""Steps that hold nothing but logged numbers. Those with the same names travel as the rows of one table."""

import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

# One call's names and values: numbers, or one-element tensors that are still on their device.
type Scalars = tuple[tuple[str, ...], Sequence[Any]]
# The step, its time and its calls. A plain tuple, since the training thread makes it.
type LoggedStep = tuple[int, float, list[Scalars]]
type Values = dict[str, list[float]]


def fetch(logged: Sequence[Scalars]) -> Values:
    """Each name's values, in the order of the calls. It may wait for the device."""
    values: Values = {}
    for names, numbers in logged:
        for name, number in zip(names, numbers, strict=True):
            values.setdefault(name, []).append(float(number))
    return values


class Table:
    """A `protocol.TableRecord` in the making."""

    def __init__(self, logged: list[Scalars]) -> None:
        self._calls = [names for names, _ in logged]
        self._steps: list[int] = []
        self._times: list[float] = []
        self._numbers = bytearray()

    @property
    def size(self) -> int:
        """About how many bytes it takes."""
        return len(self._numbers) + 14 * len(self._steps)

    def fits(self, logged: list[Scalars]) -> bool:
        return self._calls == [names for names, _ in logged]

    def add(self, step: int, time: float, logged: list[Scalars]) -> None:
        """It may wait for the device. If that fails, the table is as it was."""
        self._numbers += b"".join([struct.pack(f"<{len(numbers)}d", *numbers) for _, numbers in logged])
        self._steps.append(step)
        self._times.append(time)

    def record(self) -> dict[str, Any]:
        names = list(chain.from_iterable(self._calls))
        numbers = bytes(self._numbers)
        return {"type": "table", "names": names, "steps": self._steps, "times": self._times, "numbers": numbers}
