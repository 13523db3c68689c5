"""Runs to look at, and a look at them without a browser."""

import json
import math
import random

from dashboard.live import Watcher, Wish
from dashboard.pacing import Pacer
from tests.support import TOKEN, Sender, setup_record, step_record

ONSET = 61


def steady(step):
    noise = random.Random(step)
    return {"grad_norm": 0.2 * math.exp(noise.gauss(0, 0.05)), "reward": 0.5 + noise.gauss(0, 0.01)}


def train(sender, first, last, values=steady):
    for start in range(first, last + 1, 10):
        steps = range(start, min(start + 9, last) + 1)
        saved = [sender.checkpoint(step) for step in steps if step % 10 == 0]
        reply = sender.send(*(step_record(step, values(step)) for step in steps), *saved)
    return reply


def healthy_run(live, run_id="run", name=None, **setup):
    sender = Sender(live, run_id, run_name=name or run_id)
    sender.send(setup_record(**{"on_critical": "alert"} | setup))
    train(sender, 1, ONSET - 1)
    return sender


def break_run(sender):
    def exploding(step):
        return {"grad_norm": 40.0 + step, "reward": 0.01}

    return train(sender, ONSET, ONSET + 19, exploding)


def obey_rollback(live, sender, order):
    """The next attempt, as a trainer would begin it."""
    step = int(order.checkpoint_id.rpartition("-")[2])
    origin = {"parent_id": sender.attempt_id, "checkpoint_id": order.checkpoint_id, "command_id": order.id}
    after = Sender(live, sender.run_id, step, **origin)
    after.send({"type": "command", "id": order.id, "outcome": "applied"})
    train(after, step + 1, step + 20)
    return after


class Look:
    """What a new tab at `path` is sent."""

    def __init__(self, live, path, charts=None, token=TOKEN):
        wish = Wish(url=f"/ui/{path}", turn=1, charts=charts)
        messages = [json.loads(each) for each in Watcher(live.core, "/ui/", token, Pacer()).updates(wish)]
        self.slots = messages[0]["slots"]
        self.figures = {each["key"]: each["figure"] for each in messages if "figure" in each}

    def text(self, slot):
        return " ".join(each for each in walk(self.slots[slot]) if isinstance(each, str))

    def props(self, slot, name):
        return [each[name] for each in walk(self.slots[slot]) if isinstance(each, dict) and name in each]

    def traces(self, key, kind):
        return [trace for trace in self.figures[key]["data"] if kind in (trace.get("meta"), trace.get("type"))]


def walk(node):
    """Each component's props, and each piece of text."""
    if isinstance(node, list | tuple):
        for child in node:
            yield from walk(child)
    elif isinstance(node, dict):
        yield node["props"]
        yield from walk(node["props"].get("children"))
    elif node is not None:
        yield str(node)
