"""Turning what a step observed and logged into its record."""

import math
import re
import reprlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer_agent.delivery.tables import Scalars, Values
from trainer_agent.errors import warn
from trainer_agent.probe import summarise
from trainer_agent.protocol import MAX_NAME_LENGTH, MAX_SERIES, NAME_PATTERN, WORST_SEQUENCES, Signal

CLIP_WINDOW = 100
# Worst sequences are bulky. They are kept this often, and whenever the gap has doubled since the last ones.
WORST_EVERY = 25
PER_UPDATE = ("grad_", Signal.UPDATE_SKIPPED, Signal.LEARNING_RATE)

MAX_LAYOUTS = 256
BUILT_IN_NUMBERS = frozenset({float, int, bool})


class Recorder:
    def __init__(self, forward: Callable[[int, dict[str, float]], object] | None = None) -> None:
        self.forward = forward
        self._clipped: deque[float] = deque(maxlen=CLIP_WINDOW)
        self._worst = (-WORST_EVERY, 0.0)
        self._names: set[str] = set()
        # Rows of valid names whose values were all built-in numbers the last time. Each maps to its one copy.
        self._plain: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._complaints: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"clipped": list(self._clipped), "worst": self._worst}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._clipped = deque(state["clipped"], maxlen=CLIP_WINDOW)
        self._worst = tuple(state["worst"])

    def accept(self, scalars: Mapping[str, Any]) -> Scalars:
        """A copy of the scalars. Anything else costs one warning, since a stray value must not end a run."""
        names, values = self._plain.get(tuple(scalars)), tuple(scalars.values())
        try:
            # A sum is the quickest way to learn that they still are. A tensor among them costs a few additions, once.
            if names and type(sum(values, 0.0)) is float:
                return names, values
        except Exception:
            pass
        return self._sift(scalars)

    def _sift(self, scalars: Mapping[str, Any]) -> Scalars:
        accepted = {}
        for name, value in scalars.items():
            if name not in self._names and not self._admit(name):
                continue
            if type(value) is float or (value := self._scalar(name, value)) is not None:
                accepted[name] = value
        if len(self._plain) >= MAX_LAYOUTS:
            self._plain.clear()
        names = tuple(accepted)
        if len(names) == len(scalars) and BUILT_IN_NUMBERS.issuperset(map(type, scalars.values())):
            self._plain[names] = names
        else:
            self._plain.pop(tuple(scalars), None)
        return names, tuple(accepted.values())

    def record(
        self, step: int, time: float, parts: Sequence[Any], values: Values, *, whole: bool = True
    ) -> dict[str, Any]:
        """A `protocol.StepRecord` as plain data. It may wait for the device.

        When not `whole`, other ranks' parts are missing, and only what is the same on every rank is kept.
        """
        record: dict[str, Any] = {"type": "step", "step": step, "time": time, "values": values}
        if parts:
            self._add_signals(record, parts, whole)
        if self.forward:
            try:
                self.forward(step, {name: step_value(series) for name, series in record["values"].items() if series})
            except Exception as error:  # A tracker's outage must not end a run.
                self._complain(f"forwarding failed with {type(error).__name__}; training goes on", f" ({error})")
        return record

    def _add_signals(self, record: dict[str, Any], parts: Sequence[Any], whole: bool) -> None:
        step, summary = record["step"], summarise(parts)
        values = summary.values
        if whole:
            record["histograms"] = summary.histograms
            record["details"] = self._details(step, values, summary.details)
        else:
            values = {name: series for name, series in values.items() if name.startswith(PER_UPDATE)}
        if flags := values.get(Signal.GRAD_CLIPPED):
            values[Signal.GRAD_CLIP_FREQUENCY.value] = [self._clip_frequency(flag) for flag in flags]
        if versions := values.get(Signal.SAMPLER_VERSION):
            values[Signal.SAMPLER_LAG.value] = [step - 1 - version for version in versions]
        # A series answers to the name under which it was logged, so the user's values win.
        record["values"] = values | record["values"]

    def _clip_frequency(self, flag: float) -> float:
        self._clipped.append(flag)
        return sum(self._clipped) / len(self._clipped)

    def _details(self, step: int, values: Mapping[str, list[float]], details: dict[str, Any]) -> dict[str, Any]:
        if WORST_SEQUENCES in details:
            gap = max(values.get(Signal.MISMATCH_ABS_MAX, [0.0]))
            last_step, last_gap = self._worst
            if 0 <= step - last_step < WORST_EVERY and gap <= 2 * last_gap:
                del details[WORST_SEQUENCES]
            else:
                self._worst = (step, gap)
        return details

    def _admit(self, name: Any) -> bool:
        if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, name):
            self._complain(
                f"{reprlib.repr(name)} is not logged: a name is one line of 1 to {MAX_NAME_LENGTH} characters"
            )
        elif len(self._names) >= MAX_SERIES:
            self._complain(f"further names are not logged: a run has at most {MAX_SERIES} series")
        else:
            self._names.add(name)
        return name in self._names

    def _scalar(self, name: str, value: Any) -> Any:
        if hasattr(value, "detach"):
            if value.numel() == 1:
                # The copy guards against in-place changes before the value is fetched.
                return value.item() + 0.0 if value.device.type == "cpu" else value.detach().clone()
        elif not isinstance(value, str | bytes):
            try:
                return float(value)
            except (TypeError, ValueError, OverflowError):
                pass
        self._complain(f"{name!r} is not logged where it is a {type(value).__name__}: only single numbers are")
        return None

    def _complain(self, message: str, detail: str = "") -> None:
        if message not in self._complaints and len(self._complaints) < 100:
            self._complaints.add(message)
            warn(message + detail)


def step_value(values: Sequence[float]) -> float:
    """One number for a step's updates that hides no spike: the largest, or NaN if there is one."""
    return math.nan if any(map(math.isnan, values)) else max(values)
