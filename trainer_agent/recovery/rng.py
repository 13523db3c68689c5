"""Random generators, global and the trainer's own, as plain data. Libraries that it has not imported stay so."""

import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        name, keys, *rest = numpy.random.get_state()
        state["numpy"] = [name, keys.tolist(), *rest]
    if torch := sys.modules.get("torch"):
        state["torch"] = to_bytes(torch.get_rng_state())
        if torch.cuda.is_initialized():
            state["cuda"] = to_bytes(torch.cuda.get_rng_state())
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(tuple(state["numpy"]))
    if "torch" in state and (torch := sys.modules.get("torch")):
        torch.set_rng_state(from_bytes(state["torch"]))
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(from_bytes(state["cuda"]))


def reseed(seed: int) -> None:
    """Mix `seed` into each generator, so ranks that agreed still agree and ranks that differed still differ."""
    random.seed(random.getrandbits(31) ^ seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(int(numpy.random.randint(2**31)) ^ seed)
    if torch := sys.modules.get("torch"):
        reseed_generator(torch.default_generator, seed)
        if torch.cuda.is_initialized():
            reseed_generator(torch.cuda.default_generators[torch.cuda.current_device()], seed)


def accessors(item: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """How to get and set the state of Python's, NumPy's or torch's generator. None for anything else."""
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate, item.setstate
    if hasattr(item, "bit_generator"):
        return lambda: item.bit_generator.state, partial(setattr, item.bit_generator, "state")
    numpy = sys.modules.get("numpy")
    if isinstance(item, sys.modules["torch"].Generator) or (numpy and isinstance(item, numpy.random.RandomState)):
        return item.get_state, item.set_state
    return None


def reseed_generator(generator: Any, seed: int) -> None:
    if hasattr(generator, "manual_seed"):
        draw = sys.modules["torch"].randint(2**31, (), generator=generator, device=generator.device)
        generator.manual_seed(int(draw) ^ seed)
        return
    mixed = int(generator.random() * 2**31) ^ seed
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(mixed).state
    else:
        generator.seed(mixed)


def to_bytes(state: Any) -> bytes:
    return bytes(state.tolist())


def from_bytes(data: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
