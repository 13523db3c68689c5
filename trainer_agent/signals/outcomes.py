"""Numbers that come one to a sequence or to an update, as tensors, arrays or plain Python. Needs no torch."""

import sys
from collections.abc import Callable
from numbers import Integral
from typing import Any

from trainer_agent.signals.observations import Tally


class Column:
    """A private copy of a scalar or a vector. Only `read` may wait for the device."""

    def __init__(self, value: Any, name: str, *, numeric: bool = True) -> None:
        self.name = name
        self._download = None
        torch = sys.modules.get("torch")
        if hasattr(value, "shape") and tuple(value.shape[1:]) not in ((), (1,)):
            raise ValueError(f"{name} must have one value a sequence, but its shape is {list(value.shape)}")
        if torch and isinstance(value, torch.Tensor):
            from trainer_agent.signals.tokens import Download, local

            flat = local(value, name).reshape(-1).clone()
            self._download, self.size = Download(flat), len(flat)
            return
        if hasattr(value, "ravel"):
            value = value.ravel().tolist()
        values = list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]
        try:
            self._values = [float(item) for item in values] if numeric else [_group_id(item) for item in values]
        except (TypeError, ValueError):
            kind = "numbers" if numeric else "numbers or strings"
            raise ValueError(f"{name} must be a flat list of {kind}, not {value!r:.80}") from None
        self.size = len(values)

    def read(self) -> list[Any]:
        return self._values if self._download is None else self._download.wait()[0].tolist()


def _group_id(item: Any) -> Any:
    item = item.item() if hasattr(item, "item") else item
    hash(item)
    return item


def scalar(value: Any, name: str) -> Callable[[], float]:
    column = Column(value, name)
    if column.size != 1:
        raise ValueError(f"{name} must be one number, not {column.size}")
    return lambda: float(column.read()[0])


def observe(
    sequences: int | None, rewards: Any, groups: Any, truncated: Any, sampler_version: Any
) -> dict[str, Callable[[], Tally]]:
    """Readers by kind. `sequences` is the batch size of the call's per-token inputs, if it had any."""
    readers: dict[str, Callable[[], Tally]] = {}
    columns = []
    if rewards is not None:
        scores = Column(rewards, "rewards")
        columns.append(scores)
        size = int(groups) if isinstance(groups, Integral) else None
        if size is not None and size < 1:
            raise ValueError(f"groups must be a group size of 1 or more, or an id for each sequence, not {size}")
        ids = Column(groups, "groups", numeric=False) if groups is not None and size is None else None
        columns += [ids] if ids else []
        readers["rewards"] = lambda: Tally(scores.size, items=[(scores.read(), ids.read() if ids else size)])
    if truncated is not None:
        cut = Column(truncated, "truncated")
        columns.append(cut)
        readers["truncated"] = lambda: Tally(cut.size, {"truncated": sum(map(bool, cut.read()))})
    if sampler_version is not None:
        versions = Column(sampler_version, "sampler_version")
        columns += [versions] if versions.size != 1 else []
        readers["version"] = lambda: Tally(versions.size, items=sorted(versions.read())[:1])

    for column in columns:
        sequences = column.size if sequences is None else sequences
        if column.size != sequences:
            raise ValueError(f"{column.name} has {column.size} values for {sequences} sequences")
    return readers
