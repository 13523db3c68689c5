"""The collector's parts, put together. The REST API and the dashboard are two faces of this one object."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

from monitor.controls import Controls
from monitor.ingest.grouping import Grouping
from monitor.ingest.intake import Intake
from monitor.queries import Queries
from monitor.rules_file import RulesFile
from monitor.store.database import Database
from monitor.tokens import Tokens

logger = logging.getLogger("steadyrun")


class Collector:
    def __init__(self, token: str, database_url: str | None = None, rules_path: Path | None = None) -> None:
        self.rules = RulesFile(rules_path)
        self.database = Database(database_url)
        self.tokens = Tokens(self.database, token)
        self.intake = Intake(self.database, lambda: self.rules.rules)
        self.grouping = Grouping(self.intake)
        self.queries = Queries(self.database)
        self.controls = Controls(self.database)
        self._closing = threading.Event()
        self._chores: list[threading.Thread] = []
        self.every(1, self.rules.refresh)
        self.every(5, self.intake.check_silence)
        self.every(30, self.intake.pack_leftovers)
        self.every(2, self.intake.pace_polls)

    def every(self, seconds: float, chore: Callable[[], object]) -> None:
        """Run `chore` on a thread of its own until the collector closes. A failure is logged and tried again."""

        def repeat() -> None:
            while not self._closing.wait(seconds):
                try:
                    chore()
                except Exception:
                    logger.exception("A background task failed")

        self._chores.append(threading.Thread(target=repeat, name="steadyrun-chore", daemon=True))
        self._chores[-1].start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._chores:
            thread.join(5)
        self.database.close()
