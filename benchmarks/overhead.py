"""What the whole agent adds to a training step of SmolLM2-135M, with a real collector."""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import torch

from benchmarks.results import Result, Target
from benchmarks.serving import Served, serve, wait_for
from benchmarks.smollm import Training
from benchmarks.timing import interleave, seconds
from trainer_agent import Agent

# Always exceeded. On other steps the agent skips a pass over the gradients, which would hide its costs.
MAX_NORM = 1e-3


class Steps:
    """The same step with and without the agent. `spent` has the seconds of each part of every step."""

    def __init__(self, training: Training, agent: Agent) -> None:
        self._training, self._agent = training, agent
        self._steps = agent.steps(10**6)
        self.spent: dict[str, list[float]] = defaultdict(list)
        # Timed by hooks, so that it can be taken out of the agent's call.
        training.optimizer.register_step_pre_hook(lambda *_: self._mark("update begins"))
        training.optimizer.register_step_post_hook(lambda *_: self._mark("update ends"))
        self._marks: dict[str, float] = {}

    def plain(self) -> None:
        training = self._training
        training.backward()
        with self._part("clip_grad_norm_"):
            torch.nn.utils.clip_grad_norm_(training.model.parameters(), MAX_NORM)
        training.optimizer.step()

    def guarded(self) -> None:
        # The last step ends here and not after its update, so that its record is sent while the threads are timed.
        agent, threads = self._agent, background_seconds()
        with self._part("end of step"):
            next(self._steps)
        batch = self._training.backward()
        shared = {"old_logprobs": batch["old"], "mask": batch["mask"]}
        with self._part("observe"):
            agent.observe_rollout(
                sampler_logprobs=batch["sampler"], token_ids=batch["ids"], rewards=batch["rewards"], groups=2, **shared
            )
            agent.observe_update(logprobs=batch["logprobs"], advantages=batch["advantages"], clip=(0.8, 1.28), **shared)
        with self._part("optimizer_step"):
            agent.optimizer_step(self._training.optimizer, max_norm=MAX_NORM)
        self.spent["optimizer_step"][-1] -= self._marks["update ends"] - self._marks["update begins"]
        with self._part("log"):
            agent.log({"loss": batch["loss"]})
        self.spent["threads"].append(background_seconds() - threads)

    def _mark(self, name: str) -> None:
        self._training.finish()
        self._marks[name] = time.perf_counter()

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        self._mark("part begins")
        yield
        self._mark("part ends")
        self.spent[name].append(self._marks["part ends"] - self._marks["part begins"])


def background_seconds() -> float:
    """CPU time of the agent's threads."""
    threads = [each for each in threading.enumerate() if each.name.startswith("steadyrun") and each.ident]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threads)


def time_steps(training: Training, served: Served, rounds: int) -> list[Result]:
    with Agent("overhead", model=training.model) as agent:
        steps = Steps(training, agent)
        steps.guarded()
        steps.spent.clear()
        times = interleave({name: partial(seconds, getattr(steps, name)) for name in ("plain", "guarded")}, rounds)
    assert served.get(f"runs/{agent.run_id}/series", name="grad_clipped")["values"] == [1] * (rounds + 1)

    step, parts = median(times["plain"]), {name: median(taken) for name, taken in steps.spent.items()}
    assert parts["threads"] > 0
    clipping = max(0, parts["optimizer_step"] - parts["clip_grad_norm_"])
    own = clipping + sum(parts[name] for name in ("observe", "log", "end of step", "threads"))
    differences = [100 * (ours / plain - 1) for ours, plain in zip(times["guarded"], times["plain"], strict=True)]
    noise = median(abs(each - median(differences)) for each in differences)
    raw = {"step": step, "differences": differences} | parts
    return [
        Result("Whole agent, share of a SmolLM2-135M step", 100 * own / step, "%", target=Target("<", 0.5), raw=raw),
        Result("The same, as the difference of whole steps", median(differences), "%", {"noise": noise}),
        Result("Whole agent, time a step", own, "s", {"the step": step}),
    ]


def time_saves(training: Training, served: Served, rounds: int) -> Result:
    held, committed = [], []
    with Agent("saves") as agent:
        agent.checkpoints(served.home / "checkpoints", every=1, state=training.state)
        steps = agent.steps(10**6)
        for number in range(1, rounds + 1):
            held.append(seconds(partial(next, steps)))
            committed.append(held[-1] + seconds(partial(wait_for_checkpoints, served, agent, number)))
    work = "Saving its weights and Adam state, time in the training thread"
    return Result(work, median(held), "s", {"until committed in the background": median(committed)})


def wait_for_checkpoints(served: Served, agent: Agent, number: int) -> None:
    agent.flush(60)
    wait_for(lambda: len(served.get(f"runs/{agent.run_id}/checkpoints")["checkpoints"]) >= number, "a save", pause=0.1)


def measure(quick: bool) -> list[Result]:
    training = Training()
    with serve() as served:
        os.environ.update(served.env)
        return [*time_steps(training, served, 3 if quick else 9), time_saves(training, served, 1 if quick else 3)]
