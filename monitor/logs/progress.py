"""Finds the steps of HF Trainer's printed dicts, which name none, from its progress bar."""

import re
from collections import deque

from monitor.logs.entries import Entry

_BAR = re.compile(r" *\d+%\|[^|]*\| *(\d{1,15})/\d+ \[")
_CURSOR_UP = "\x1b[A"
_MOST_WAITING = 1000


class Progress:
    """To print, tqdm blanks its bars and then draws them again, with the current step.

    The dict comes between the two, or much later if stdout is buffered, so steps and dicts are paired in order.
    """

    def __init__(self) -> None:
        self._count = 0
        self._steps: deque[int] = deque(maxlen=_MOST_WAITING)
        self._waiting: list[Entry] = []
        # Since the bar was last drawn. During evaluation there are two bars to blank.
        self._blanks = 0
        self._printed_other = False

    def watch(self, line: str, entry: Entry | None) -> list[Entry]:
        """Take each line with the entry that it holds, and give back the entries whose step is now settled."""
        if line.isspace():
            self._blanks += len(line) > 20 and self._count > 0
            return []
        # An inner bar ends by moving the cursor back up.
        if "%|" in line and (bar := _BAR.match(line)) and _CURSOR_UP not in line:
            if int(bar[1]) < self._count:  # a new start: the dicts of the old one died in its buffer
                self._steps.clear()
            self._count = max(int(bar[1]), 1)
            if self._blanks == 1 and (not self._printed_other or any(map(_is_training, self._waiting))):
                self._steps.append(self._count)
            self._blanks, self._printed_other = 0, False
        elif self._blanks:
            self._printed_other = True
        if entry:
            self._waiting.append(entry)
        return self.flush() if self._waiting and (not self._blanks or len(self._waiting) > _MOST_WAITING) else []

    def flush(self) -> list[Entry]:
        waiting, self._waiting = self._waiting, []
        return [
            entry._replace(progress=self._steps.popleft()) if self._steps and _is_training(entry) else entry
            for entry in waiting
        ]


def _is_training(entry: Entry) -> bool:
    return entry.step is None and not any(key.startswith("eval_") for key in entry.values)
