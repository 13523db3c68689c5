"""Each attempt's rule engine, kept in memory or rebuilt from the store."""

import logging
import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from monitor.rules import Engine, Event, RulesError, RuleSet, Sample
from monitor.store import codec
from monitor.store.reading import read_rows
from monitor.store.runs import Stretch, attempts_of, lineage
from monitor.store.tables import Attempt, Block, Run

logger = logging.getLogger("steadyrun")

CACHED = 1000
FAILED = "the rules failed on a step, which is stored but not judged; the collector's log has the traceback"


@dataclass
class Evaluator:
    engine: Engine
    # What the engine was made from, and how far the attempt had got when it was last fed.
    source: tuple[RuleSet, dict[str, Any]]
    position: tuple[int, int]
    problem: str | None
    # The stored incidents may differ from the engine's, or the stored state was made under other rules.
    rebuilt: bool = False
    reloaded: bool = False
    series: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The run has been told that it has too many series.
    crowded: bool = False

    def feed(self, sample: Sample) -> list[Event]:
        """A fault in a rule would come again with every resend, and so cost the run all its later steps."""
        try:
            return self.engine.feed(sample)
        except Exception:
            if self.problem != FAILED:
                logger.exception("The rules failed on step %d", sample.step)
            self.problem = FAILED
            return []


class Engines:
    """An engine is taken out while it is fed, and comes back only after a commit, so it never runs ahead."""

    def __init__(self) -> None:
        self._cache: OrderedDict[tuple[str, float], Evaluator] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, db: Session, run: Run, attempt: Attempt, rules: RuleSet) -> Evaluator:
        with self._lock:
            cached = self._cache.pop((attempt.id, run.created_at), None)
        # Another collector may have moved the attempt on.
        if cached and cached.position != _position(attempt):
            cached = None
        if cached and cached.source[0] is rules and cached.source[1] == run.rule_overrides:
            cached.rebuilt = cached.reloaded = False
            return cached
        try:
            engine, problem = Engine(rules.for_run(run.name, run.rule_overrides)), None
        except RulesError as error:
            engine, problem = Engine(rules.for_run(run.name)), f"the run's own rules are ignored: {error}"
        source = (rules, run.rule_overrides)
        evaluator = Evaluator(engine, source, _position(attempt), problem, rebuilt=not cached, reloaded=bool(cached))
        if cached:
            engine.load_state_dict(cached.engine.state_dict())
        else:
            replay(db, evaluator, lineage(attempts_of(db, run.id), attempt.id))
        return evaluator

    def give_back(self, run: Run, attempt: Attempt, evaluator: Evaluator) -> None:
        evaluator.position = _position(attempt)
        with self._lock:
            self._cache[attempt.id, run.created_at] = evaluator
            if len(self._cache) > CACHED:
                self._cache.popitem(last=False)


def replay(db: Session, evaluator: Evaluator, line: list[Stretch]) -> None:
    """Bring a new engine to the end of the lineage, from the last stored state that lies on it."""
    first_stretch, first_block, step = 0, 0, -1
    for index, (attempt, last_step) in reversed(list(enumerate(line))):
        on_line = select(Block).where(Block.attempt_id == attempt.id, Block.step <= last_step)
        if block := db.scalar(on_line.order_by(Block.number.desc()).limit(1)):
            try:
                evaluator.engine.load_state_dict(codec.unpack_object(block.engine))
                first_stretch, first_block, step = index, block.number + 1, block.step
            except ValueError:
                pass  # It is from another version of the rules, so everything is replayed.
            break
    for attempt, last_step in line[first_stretch:]:
        step = max(step, attempt.branch_step)
        for row in read_rows(db, attempt, first_block) if step <= last_step else ():
            if row.step > last_step:
                break
            if row.step >= step:
                step = row.step
                evaluator.feed(Sample(row.step, row.values, row.time))
        first_block, step = 0, -1


def _position(attempt: Attempt) -> tuple[int, int]:
    return attempt.samples, attempt.blocks
