"""The user's rules file, read again whenever it changes."""

import logging
from pathlib import Path

from monitor.rules import RulesError, RuleSet, load_rules

logger = logging.getLogger("steadyrun")


class RulesFile:
    """A bad file is an error at start. Later, it leaves the rules as they were."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.problem: str | None = None
        self._seen = self._contents()
        self.rules = load_rules(path) if path else RuleSet()

    def refresh(self, *, force: bool = False) -> None:
        contents = self._contents()
        if self.path is None or (contents == self._seen and not force):
            return
        self._seen = contents
        try:
            # An editor that is halfway through saving leaves an empty file, which would drop every rule.
            if contents == b"":
                raise RulesError(f"{self.path} is empty; leave a comment in it to have no rules of your own")
            rules, self.problem = load_rules(self.path), None
        except RulesError as error:
            self.problem = str(error)
            logger.error("The earlier rules stay in force: %s", error)
            return
        if rules != self.rules:
            self.rules = rules
            logger.warning("Reloaded the rules from %s", self.path)

    def _contents(self) -> bytes | None:
        try:
            return self.path.read_bytes() if self.path else None
        except OSError:
            return None
