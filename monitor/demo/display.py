"""What the demo shows in the terminal."""

import logging
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table

from monitor.demo.arms import ARMS, Arm, Ended, News, Stepped, WarmUp

LABELS: dict[Arm, str] = {"guarded": "with Steadyrun", "twin": "unguarded twin"}
BARS = "▁▂▃▄▅▆▇█"
# Where there is no terminal for progress bars, a line is printed this often.
LINE_EVERY = 20


class Display:
    def __init__(self, console: Console) -> None:
        self._console = console
        columns = (TextColumn("{task.description}"), BarColumn(24), TextColumn("{task.fields[status]}"))
        self.progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._tasks = {arm: self.progress.add_task(LABELS[arm], total=None, status="loading torch") for arm in ARMS}
        # The steps that led to each run's present weights.
        self._lineage: dict[Arm, list[Stepped]] = {arm: [] for arm in ARMS}
        self.scores: dict[Arm, float] = {}

    def show(self, news: News) -> None:
        match news:
            case WarmUp():
                for arm in ARMS:
                    if not self._lineage[arm]:
                        self.progress.update(
                            self._tasks[arm], status=f"supervised warm-up, accuracy {news.accuracy:.2f}"
                        )
            case Stepped():
                self._stepped(news)
            case Ended():
                self.scores[news.arm] = news.score
            case logging.LogRecord():
                self._console.print(news.getMessage(), style="yellow")

    def summary(self) -> Table:
        table = Table("", "logged reward", "", "accuracy on unseen sums", "", box=None, pad_edge=False)
        for arm, steps in self._lineage.items():
            rewards = [fmean(each.reward for each in steps[at : at + 10]) for at in range(0, len(steps), 10)]
            scores = [each.score for each in steps if each.score is not None]
            last_reward = f"{rewards[-1]:.2f}" if rewards else ""
            table.add_row(LABELS[arm], _bars(rewards), last_reward, _bars(scores), f"{self.scores[arm]:.2f}")
        return table

    def _stepped(self, news: Stepped) -> None:
        steps = self._lineage[news.arm] = [*(each for each in self._lineage[news.arm] if each.step < news.step), news]
        score = next((each.score for each in reversed(steps) if each.score is not None), None)
        status = f"step {news.step:3}/{news.total}  reward {news.reward:.2f}"
        status += "" if score is None else f"  accuracy {score:.2f}"
        self.progress.update(self._tasks[news.arm], completed=news.step, total=news.total, status=status)
        if self.progress.disable and news.step % LINE_EVERY == 0:
            self._console.print(f"{LABELS[news.arm]}  {status}")


def _bars(shares: list[float]) -> str:
    """On one scale, from 0 to 1, so that the two runs can be compared."""
    return "".join(BARS[min(int(share * len(BARS)), len(BARS) - 1)] if share >= 0 else " " for share in shares)
