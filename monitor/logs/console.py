"""Metrics among all else that a trainer prints: verl, Megatron, NeMo-RL, and the dicts of HF, TRL and ms-swift."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from monitor.logs.entries import Entry, Reading, as_step, number
from monitor.logs.objects import entry_of, numbers_of, parse_json
from monitor.logs.progress import Progress
from trainer_agent.protocol import Signal

_ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_VERL = re.compile(r"(?<![\w/])step:(\d{1,16}) - ")
# What Ray or a progress bar leaves on the end of a line.
_TRAILER = re.compile(r"\s+(?:\[repeated |\d+%\|).*|Training Progress.*")
_MEGATRON = re.compile(r"iteration +(\d{1,16})/ *\d+ \|")
_NEMO_EPOCH = re.compile(r"= Epoch ([1-9]\d{0,5})/\d+ =")
_NEMO_STEP = re.compile(r"= Step (\d{1,16})(?:/(\d{1,16}))? =")
# The banner counts afresh in each epoch. In RL this line, which comes before the results, has the run's step.
_NEMO_TOTAL = re.compile(r"train_data_step(\d{1,16})\.jsonl")
_NEMO_BULLET = re.compile(r"• ([^:•]{1,80}): (\S+?)s?(?: |$)")
_DICT = re.compile(r"\{['\"][^{}]*\}")
_PAIR = re.compile(r"""['"]([^'"]{1,200})['"]: *('[^']*'|"[^"]*"|\w[\w.]{0,20}\([^()]{0,200}\)|\[[^\[\]]*\]|[^,}]*)""")
_STEP_BEFORE = re.compile(r"\bstep[ :=]+(\d{1,16})\W{0,12}$", re.IGNORECASE)
# Lines in a framework's format that are believed even though none of them has a signal.
_MOST_DOUBTED = 100


class Console:
    """Reads a line at a time. Once a framework's own line format has shown, stray dicts no longer count."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self.framework_seen = False
        # Lines in its format but without a signal: its first validation, or a model's answer that looks alike.
        self._doubted: list[Entry] = []
        self._framework: str | None = None
        self._progress = Progress()
        self._last_key: str | None = None
        self._nemo_epoch = 1
        self._nemo_step: int | None = None
        self._in_nemo_results = False

    def read(self, line: str) -> list[Entry]:
        line = line.replace("\N{NO-BREAK SPACE}", " ")  # as copied from a web page
        plain = _ANSI.sub("", line) if "\x1b" in line else line
        if entry := self._framework_line(plain):
            if self.framework_seen or any(map(self._reading.signal, entry.values)):
                return [*self._believe(), entry]
            if self._reading.format is None:
                self._doubted.append(entry)
            return self._believe() if len(self._doubted) > _MOST_DOUBTED else []
        if self.framework_seen:
            return []
        return self._progress.watch(line, self._dict(plain) if "{'" in plain or '{"' in plain else None)

    def finish(self) -> list[Entry]:
        return self._believe() if self._doubted and self._reading.format is None else self._progress.flush()

    def _believe(self) -> list[Entry]:
        doubted, self._doubted = self._doubted, []
        self._reading.format, self.framework_seen = self._framework, True
        return doubted

    def _framework_line(self, line: str) -> Entry | None:
        if (at := line.find("step:")) >= 0 and (found := _VERL.search(line, at)):
            return self._verl(found, line)
        if "iteration " in line and (found := _MEGATRON.search(line)):
            return self._megatron(found, line)
        if "= Epoch " in line and (found := _NEMO_EPOCH.search(line)):
            self._nemo_epoch = int(found[1])
        if "= Step " in line and (found := _NEMO_STEP.search(line)):
            earlier = (self._nemo_epoch - 1) * int(found[2] or 0)
            self._nemo_step, self._in_nemo_results = as_step(earlier + int(found[1])), False
        return None if self._nemo_step is None else self._nemo(line)

    def _own(self, name: str, step: int, values: dict[str, float]) -> Entry | None:
        if not values:
            return None
        self._framework = name
        return Entry(step, values)

    def _megatron(self, found: re.Match[str], line: str) -> Entry | None:
        values = _pairs(line[found.end() :].split("|")[:-1])
        # It prints no NaN for an update that it skipped. This count, unlike that of skips, leaves out loss scaling.
        if values.get("number of nan iterations") and "grad norm" not in values:
            values[Signal.UPDATE_SKIPPED.value] = 1.0
        return self._own("Megatron console", as_step(found[1]), values)

    def _verl(self, found: re.Match[str], line: str) -> Entry | None:
        whole, _, last = line[found.end() :].rstrip().rpartition(" - ")
        last = _TRAILER.sub("", last[:400])
        last_key = last.rpartition(":")[0]
        if not line.endswith("\n") and self._last_key not in (None, last_key):
            last = ""  # the file ends inside this line, perhaps inside a number
        self._last_key = last_key
        # All at once where every value is a plain number, which halves the time for a long log.
        texts = f"{whole} - ".replace(":np.float64(", ":").replace(") - ", ":").replace(" - ", ":").split(":")
        try:
            values = dict(zip(texts[:-1:2], map(float, texts[1::2]), strict=True))
        except ValueError:
            values = _pairs(whole.split(" - "))
        values.update(_pairs([last]))
        return self._own("verl console", as_step(found[1]), values)

    def _nemo(self, line: str) -> Entry | None:
        if "Logged data to " in line and (found := _NEMO_TOTAL.search(line)):
            self._nemo_step = as_step(found[1])
        elif "Results:" in line or "Performance Metrics" in line:
            self._in_nemo_results = "Training Results:" in line
        elif self._in_nemo_results and (found := _NEMO_BULLET.search(line)):
            assert self._nemo_step is not None
            return self._own("NeMo-RL console", self._nemo_step, _pairs([f"{found[1]}:{found[2]}"]))
        return None

    def _dict(self, line: str) -> Entry | None:
        for start, row, keys in _rows(line):
            if self.is_metrics(keys):
                entry = entry_of(row)
                if entry.step is None and (before := _STEP_BEFORE.search(line[:start][-60:])):
                    entry = entry._replace(step=as_step(before[1]))
                if entry.values:
                    self._reading.format = self._reading.format or "console dicts"
                    return entry
        return None

    def is_metrics(self, keys: Iterable[str]) -> bool:
        """Whether a printed dict is the trainer's log, and not a config or one sample's score."""
        for key in keys:
            if key in ("eval_runtime", "eval_loss", "train_runtime") or key in self._reading.mapped:
                return True
            if self._reading.signal(key) in (Signal.LOSS, Signal.GRAD_NORM):
                return True
        return "epoch" in keys and any(self._reading.signal(key) == Signal.REWARD for key in keys)


def _rows(line: str) -> Iterator[tuple[int, dict[str, Any], Iterable[str]]]:
    """Each dict in the line, with where it starts and its keys. One that holds others comes before them."""
    start = line.find("{")
    if line.find("{", start + 1) > 0 and (row := parse_json(line[start : line.rfind("}") + 1].replace("'", '"'))):
        yield start, row, numbers_of(row)
    for found in _DICT.finditer(line):
        row = parse_json(found[0].replace("'", '"')) or {
            key: value.strip("'\"") for key, value in _PAIR.findall(found[0]) if value != "None"
        }
        yield found.start(), row, row


def _pairs(fields: list[str]) -> dict[str, float]:
    values = {}
    for field in fields:
        key, _, text = field.rpartition(":")
        if text[-1:] != ")":
            try:
                values[key.strip()] = float(text)
                continue
            except ValueError:
                pass
        if "device=" in key:  # tensor(0.5, device='cuda:0')
            key, _, text = field.partition(":")
        if (value := number(text)) is not None:
            values[key.strip()] = value
    values.pop("", None)
    return values
