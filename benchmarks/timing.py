"""Timing rivals in turn, so that a busy machine slows each alike."""

import time
from collections.abc import Callable, Mapping


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def interleave[T](rivals: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """What each rival returned in each round. Each round starts one rival further on."""
    names = list(rivals)
    answers: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            answers[name].append(rivals[name]())
    return answers
