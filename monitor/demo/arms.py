"""The two runs, each in a process of its own."""

import logging
import multiprocessing
import os
import queue
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from pathlib import Path
from typing import Any, Literal

from trainer_agent.errors import SteadyrunError, logger

type Arm = Literal["guarded", "twin"]
ARMS: tuple[Arm, ...] = ("guarded", "twin")
EVALUATE_EVERY = 10


@dataclass(frozen=True)
class Plan:
    fault: str | None
    seed: int
    steps: int
    folder: Path
    run_id: str
    url: str
    token: str


@dataclass(frozen=True)
class WarmUp:
    accuracy: float


@dataclass(frozen=True)
class Stepped:
    arm: Arm
    step: int
    total: int
    reward: float
    score: float | None


@dataclass(frozen=True)
class Ended:
    arm: Arm
    score: float


type News = WarmUp | Stepped | Ended | logging.LogRecord | None


def run_both(plan: Plan) -> Iterator[News]:
    """What the runs report, with a None whenever they are quiet."""
    context = multiprocessing.get_context("spawn")
    news = context.Queue()
    processes = {arm: context.Process(target=_run, args=(arm, plan, news), daemon=True) for arm in ARMS}
    for process in processes.values():
        process.start()
    running = set(ARMS)
    try:
        while running:
            dead = [arm for arm in running if not processes[arm].is_alive()]
            try:
                item = news.get(timeout=0.5)
            except queue.Empty:
                if dead:
                    raise SteadyrunError(f"the {dead[0]} run died; see the error above") from None
                item = None
            if isinstance(item, Ended):
                running.remove(item.arm)
            yield item
    finally:
        for process in processes.values():
            process.join(5)
            process.kill()


def _run(arm: Arm, plan: Plan, news: Any) -> None:
    with suppress(KeyboardInterrupt):
        # One thread each: quicker for so small a model, and the same numbers on any number of cores.
        os.environ["OMP_NUM_THREADS"] = "1"
        from transformers.utils.logging import disable_progress_bar

        from trainer_agent.rl.loop import StepReport, build_agent, train
        from trainer_agent.rl.presets import demo_config
        from trainer_agent.rl.tiny import ensure_tiny_model

        logger.addHandler(QueueHandler(news))
        logger.propagate = False
        config = demo_config(plan.fault, plan.seed, plan.folder / arm, plan.folder / "warm-up")
        config.steps, config.evaluation.every = plan.steps, EVALUATE_EVERY

        def report(step: StepReport) -> None:
            news.put(Stepped(arm, step.step, config.steps, step.reward, step.score))

        disable_progress_bar()
        ensure_tiny_model(config.model.path, plan.seed, lambda _, accuracy: news.put(WarmUp(accuracy)))
        options = {"url": plan.url, "token": plan.token, "run_id": plan.run_id}
        with build_agent(config, **options) if arm == "guarded" else nullcontext() as agent:
            result = train(config, agent=agent, on_step=report)
        news.put(Ended(arm, result.score))
