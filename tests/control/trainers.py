"""A model of trainers: what each attempt really did, and how much of it has reached the collector."""

import itertools
from dataclasses import dataclass, field

from tests.support import step_record

EVERY = 3
# Rules whose verdict the model can tell at a glance: a step is clean, odd (a warning) or bad (critical).
RULES = {
    "odd": {"series": "odd", "above": 0.5, "severity": "warning"},
    "bad": {"series": "bad", "above": 0.5, "severity": "critical", "cause": "optimization"},
}

_clock = itertools.count(1)


@dataclass(eq=False)
class Step:
    step: int
    kind: str
    # Tells this step from the same step of any other attempt.
    mark: float = field(default_factory=lambda: float(next(_clock)))
    arrived: bool = False


@dataclass(eq=False)
class Saved:
    id: str
    attempt: "Attempt"
    step: int
    kind: str
    finite: bool
    damaged: bool = False
    deleted: bool = False

    @property
    def bad(self):
        return any(each.step == self.step and each.kind == "bad" and each.arrived for each in self.attempt.steps)

    def record(self):
        place = {"attempt_id": self.attempt.id, "step": self.step, "time": 1e9 + self.step, "path": "/c", "size": 1}
        return {"type": "checkpoint", "id": self.id, "kind": self.kind, "finite": self.finite} | place


class Attempt:
    """It begins at `source`, or afresh. `order` is the rollback that began it."""

    def __init__(self, run_id, source=None, order=None):
        self.began = next(_clock)
        self.id, self.source, self.order = f"{run_id}-{self.began}", source, order
        self.origin = {"run_id": run_id, "run_name": "run", "attempt_id": self.id, "started_at": 1e9 + self.began}
        self.origin |= {"branch_step": source.step if source else -1, "command_id": order and order.id}
        self.origin |= {"follows": order and order.attempt_id}
        self.origin |= {"parent_id": source and source.attempt.id, "checkpoint_id": source and source.id}
        self.steps, self.written, self.heard, self.known = [], 0, 0, False

    def line(self):
        """The attempts that lead here and the last step that counts of each, as far as the collector can know."""
        yield self, float("inf")
        if self.source and self.source.attempt.known:
            yield from ((each, min(last, self.source.step)) for each, last in self.source.attempt.line())

    def history(self):
        steps = (step for each, last in self.line() for step in each.steps if step.arrived and step.step <= last)
        return sorted(steps, key=lambda each: each.step)

    def inherits(self, saved):
        return any(each is saved.attempt and saved.step <= last for each, last in self.line())


class Trainer:
    """One process. `folder` holds the run's checkpoints, and `spool` each record that waits with its number."""

    def __init__(self, run_id, setup, folder, source=None):
        self.run_id, self.setup, self.folder = run_id, setup, folder
        self.spool, self.orders, self.seen = [], [], set()
        self.alive, self.paused, self.fenced = True, False, False
        self.begin(source)
        if source is None:
            self.save("start")
        for saved in folder.values() if source else ():
            if not saved.deleted:
                self.put(saved.record())

    def begin(self, source, order=None):
        self.attempt, self.step = Attempt(self.run_id, source, order), source.step if source else 0
        self.put(self.setup)

    def put(self, record, step=None):
        self.spool.append((self.attempt, self.attempt.written, record, step))
        self.attempt.written += 1

    def save(self, kind, finite=True):
        saved = Saved(f"{self.attempt.id}-{kind}-{self.step}", self.attempt, self.step, kind, finite)
        if not self.fenced and saved.id not in self.folder:
            self.folder[saved.id] = saved
            self.put(saved.record())

    def train(self, kind, finite=True):
        self.step += 1
        step = Step(self.step, kind)
        self.attempt.steps.append(step)
        self.put(step_record(self.step, {"mark": step.mark} | {name: float(kind == name) for name in RULES}), step)
        if self.step % EVERY == 0:
            self.save("periodic", finite)

    def receive(self, reply):
        self.fenced = self.fenced or reply.fenced
        self.orders += [order for order in reply.orders if order.id not in self.seen]
        self.seen |= {order.id for order in reply.orders}
        for name, verdict in reply.verdicts.items():
            if not verdict.keep and not self.folder[name].deleted:
                self.folder[name].deleted = True
                self.put({"type": "checkpoint_gone", "id": name, "reason": "deleted"})

    def obey(self):
        """Take the next order, and return it if it was carried out."""
        order = self.orders.pop(0)
        target = self.folder.get(order.checkpoint_id)
        done = order.attempt_id == self.attempt.id
        if done and target and (target.damaged or target.deleted):
            done = False
            self.put({"type": "checkpoint_gone", "id": target.id, "reason": "damaged"})
        if done and self.paused != (order.action == "pause"):
            self.paused = not self.paused
            self.put({"type": "state", "state": "paused" if self.paused else "running"})
        if done and target:
            self.save("postmortem")
            self.begin(target, order)
        self.put({"type": "command", "id": order.id, "outcome": "applied" if done else "failed"})
        if done and order.action == "stop":
            self.alive = False
            self.put({"type": "state", "state": "stopped"})
        return order if done else None
