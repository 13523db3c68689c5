"""The engine: routes each sample to the rules, and saves and restores all that they remember."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

from pydantic import TypeAdapter

from monitor.rules import sampler, shifts, updates
from monitor.rules.config import RuleSet
from monitor.rules.coverage import Coverage, missing_inputs
from monitor.rules.custom import PREFIX, UserCheck, UserState
from monitor.rules.evaluation import Evaluations
from monitor.rules.keys import OVERRIDING_KEYS, get_misleading_keys, lookup
from monitor.rules.run import Readings, Run
from monitor.rules.stall import Pace
from monitor.rules.types import Event, Incident, Sample
from monitor.rules.wording import framework_of
from trainer_agent.protocol import GRAD_NORM_BY_LAYER, MISMATCH_BY_POSITION, Signal

# Raise it with any change to the state's layout or to what the rules conclude: stored states are then replayed.
VERSION = 10
# Samples that carry only another key for a signal, after which that key takes over.
_TAKEOVER = 20
_MAX_LAYOUTS = 256
_MAX_POSITIONS = 16
_POSITION = re.compile(re.escape(MISMATCH_BY_POSITION) + r"[0-9]{1,9}-\w+")


@dataclass(slots=True)
class _State:
    run: Run = field(default_factory=Run)
    non_finite: updates.NonFinite = field(default_factory=updates.NonFinite)
    learning_rate: updates.LearningRate = field(default_factory=updates.LearningRate)
    lag: sampler.Lag = field(default_factory=sampler.Lag)
    evaluations: Evaluations = field(default_factory=Evaluations)
    pace: Pace = field(default_factory=Pace)
    users: dict[str, UserState] = field(default_factory=dict)
    # The row on which each signal's key was chosen, and for how many samples only other keys have carried it.
    chosen: dict[str, int] = field(default_factory=dict)
    strays: dict[str, int] = field(default_factory=dict)
    framework: str | None = None


@dataclass(slots=True)
class _Layout:
    """What a sample with a given set of keys holds. A run has few such sets, so each is worked out once."""

    # For each signal, its keys, best first.
    signals: list[tuple[str, list[str]]]
    layers: list[tuple[str, str]]
    positions: list[str]
    framework: str | None


_STATE = TypeAdapter(_State)


class Engine:
    """The rules of one run. The same samples give the same events, wherever the state was saved and restored."""

    def __init__(self, rules: RuleSet | None = None) -> None:
        self.rules = rules or RuleSet()
        self._modes = {str(rule): str(mode) for rule, mode in self.rules.builtin.items()}
        self._checks = [UserCheck(name, rule) for name, rule in self.rules.rules.items() if rule.enabled]
        self._layouts: dict[tuple[str, ...], _Layout] = {}
        self._state = _State(users={check.name: UserState(check.rule) for check in self._checks})
        self._state.run.board.modes = self._modes

    def feed(self, sample: Sample) -> list[Event]:
        state = self._state
        run, board = state.run, state.run.board
        if sample.values:
            if sample.step > run.step:
                run.step, run.rows = sample.step, run.rows + 1
                state.pace.stepped(sample.time)
                board.clear("stall")
            self._observe(sample.values)
        elif sample.heartbeat is None:
            return []
        if sample.heartbeat is not None and self._modes.get("stall") != "off":
            state.pace.hear(board, sample, run.step, self.rules.stall)
        return board.events(max(sample.step, run.step), state.framework) if board.changed else []

    def reads(self, keys: Iterable[str]) -> list[str]:
        """Enough of the keys for samples to have the same effect as with all of them."""
        names = tuple(keys)
        layout = self._layout(names)
        if layout.framework and not self._state.framework:
            return list(names)
        # Any one key, since a sample without values is not a step.
        read = {*names[:1], *OVERRIDING_KEYS.values(), *layout.positions, *(key for key, _ in layout.layers)}
        read.update((check.rule.series for check in self._checks), *(found for _, found in layout.signals))
        return [name for name in names if name in read]

    @property
    def open_incidents(self) -> list[Incident]:
        return [incident.model_copy(deep=True) for incident in self._state.run.board.incidents.values()]

    def coverage(self) -> Coverage:
        """Which logged keys feed which signals, and which rules have had no input."""
        state = self._state
        lacking = missing_inputs(state.run.keys, state.pace.last_time is not None)
        lacking = {rule: signals for rule, signals in lacking.items() if self._modes.get(rule) != "off"}
        lacking |= {name: [user.rule.series] for name, user in state.users.items() if not user.fed}
        return Coverage({key: signal for signal, key in state.run.keys.items()}, lacking, state.framework)

    def state_dict(self) -> dict[str, Any]:
        """All that the engine remembers, in plain types."""
        return {"version": VERSION, **_STATE.dump_python(self._state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from `state`, which may have been built under other rules. Raises ValueError if it is unusable."""
        if state.get("version") != VERSION:
            raise ValueError(f"the state is from rule engine version {state.get('version')}, not {VERSION}")
        loaded = _STATE.validate_python(state)
        run, users = loaded.run, {}
        for check in self._checks:
            known = loaded.users.get(check.name)
            users[check.name] = known if known and known.rule == check.rule else UserState(check.rule)
        for rule in list(run.board.symptoms):
            if rule.startswith(PREFIX) and (rule not in users or users[rule] is not loaded.users.get(rule)):
                run.board.clear(rule)
        run.keys = {signal: key for signal, key in run.keys.items() if (self._lookup(key) or ("",))[0] == signal}
        run.board.changed |= run.board.modes != self._modes and bool(run.board.symptoms)
        run.board.modes, loaded.users = self._modes, users
        self._state = loaded

    def _observe(self, values: Mapping[str, Sequence[float]]) -> None:
        state = self._state
        run = state.run
        layout = self._layout(tuple(values))
        state.framework = state.framework or layout.framework
        readings: Readings = {}
        for signal, keys in layout.signals:
            key = keys[0]
            if key != run.keys.get(signal) or state.strays:
                key = self._choose(signal, keys)
            if series := values.get(key):
                readings[signal] = series
        if layout.layers:
            run.note_layers(layout.layers, values)
        if layout.positions:
            run.positions = {
                key: values[key][-1] for key in layout.positions if values[key] and isfinite(values[key][-1])
            }
        if readings:
            self._apply_builtin(readings)
        for check in self._checks:
            key = check.rule.series if check.rule.series in values else run.keys.get(check.rule.series, "")
            if series := values.get(key):
                check.observe(run, state.users[check.name], key, series)

    def _apply_builtin(self, readings: Readings) -> None:
        state = self._state
        run = state.run
        run.note_clues(readings)
        state.non_finite.observe(run, readings)
        if norms := readings.get(Signal.GRAD_NORM):
            updates.check_grad_spike(run, norms)
        if rates := readings.get(Signal.LEARNING_RATE):
            state.learning_rate.observe(run, max(rates))
        if lags := readings.get(Signal.SAMPLER_LAG):
            state.lag.observe(run, max(lags))
        sampler.check_alignment(run, readings)
        shifts.observe(run, readings)
        sampler.check_first_steps(run)
        sampler.check_passing_spike(run)
        updates.check_learning_signal(run, readings)
        if (scores := readings.get(Signal.EVAL_SCORE)) and Signal.REWARD in run.keys:
            state.evaluations.observe(run, scores[-1])

    def _lookup(self, key: str) -> tuple[str, int] | None:
        if key in self.rules.keys:
            return self.rules.keys[key].value, -1
        found = lookup(key)
        return (found[0].value, found[1]) if found else None

    def _layout(self, names: tuple[str, ...]) -> _Layout:
        if known := self._layouts.get(names):
            return known
        signals: dict[str, list[str]] = {}
        usable_keys = set(names) - (get_misleading_keys(names) - self.rules.keys.keys())
        for (signal, _), key in sorted((found, key) for key in usable_keys if (found := self._lookup(key))):
            signals.setdefault(signal, []).append(key)
        layers = [(key, key.removeprefix(GRAD_NORM_BY_LAYER)) for key in names if key.startswith(GRAD_NORM_BY_LAYER)]
        positions = sorted(filter(_POSITION.fullmatch, names))[:_MAX_POSITIONS]
        if len(self._layouts) >= _MAX_LAYOUTS:
            self._layouts.clear()
        layout = self._layouts[names] = _Layout(list(signals.items()), sorted(layers), positions, framework_of(names))
        return layout

    def _choose(self, signal: str, keys: list[str]) -> str:
        """The key to follow for `signal`. Changing it costs the baseline, so the one in use stays while it lives."""
        state = self._state
        run, best = state.run, keys[0]
        current = run.keys.get(signal)
        if current is not None:
            rank, current_rank = (found[1] if (found := self._lookup(key)) else 0 for key in (best, current))
            better = rank < current_rank and (rank < 0 or run.rows - state.chosen[signal] < 3)
            strays = state.strays.pop(signal, 0) + 1
            if not better and current in keys:
                return current
            if not better and strays < _TAKEOVER:
                state.strays[signal] = strays
                return current
        run.keys[signal], state.chosen[signal] = best, run.rows
        return best
