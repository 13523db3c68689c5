"""Reward functions: `reward(response, problem)` gives a number, or None for a response that it cannot score."""

import importlib
import inspect
import math
import sys
from collections.abc import Callable
from copy import deepcopy
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from trainer_agent.rl.errors import InputError

type Reward = Callable[[str, dict[str, Any]], float | None]


def exact_match(response: str, problem: dict[str, Any]) -> float:
    answer = problem["answer"]
    # A table's column turns 42 into 42.0 as soon as one answer has a fraction.
    spellings = [answer, int(answer)] if isinstance(answer, float) and answer.is_integer() else [answer]
    return float(response.strip() in (str(spelling).strip() for spelling in spellings))


def require_answers(problems: list[dict[str, Any]]) -> None:
    for problem in problems:
        answer = problem.get("answer")
        if not isinstance(answer, str | int | float) or (isinstance(answer, float) and math.isnan(answer)):
            raise InputError(f"{problem!r:.200} has no 'answer' to match; give it one, or set data.reward")


def load_reward(name: str | None) -> Reward:
    if name is None:
        return exact_match
    source, _, function = name.rpartition(":")
    if not source:
        raise InputError(f"data.reward is FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"cannot load data.reward {name!r}: {error}") from None
    reward = getattr(module, function, None)
    if not callable(reward):
        raise InputError(f"{source} has no function {function!r}")
    try:
        inspect.signature(reward).bind("response", {})
    except TypeError:
        raise InputError(f"{name} must take (response, problem)") from None
    return reward


def score(reward: Reward, response: str, problem: dict[str, Any]) -> float:
    """NaN stands for "not scored"."""
    # A function that appends the response to the prompt's messages, for a judge, must not change the training data.
    value = reward(response, deepcopy(problem))
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError):
        raise InputError(f"the reward function must return a number or None, not {value!r:.200}") from None
    return number if math.isfinite(number) else math.nan


def _import_file(path: Path) -> Any:
    spec = spec_from_file_location(f"steadyrun_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = module_from_spec(spec)
    # As for a script, the files beside it can be imported.
    sys.path.append(str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module
