"""What a part of the benchmark reports, and the table that shows it."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

COMPARISONS = {"<": operator.lt, "≤": operator.le, "≥": operator.ge}


@dataclass(frozen=True)
class Target:
    """A bound on our figure. With `of`, it is a multiple of that peer's: `Target("≤", 0.1, of="Trackio")`."""

    comparison: Literal["<", "≤", "≥"]
    bound: float
    of: str | None = None


@dataclass(frozen=True)
class Result:
    """One row. `peers` are in the same `unit`, and "s" is shown as µs, ms or s. `raw` goes only into the JSON."""

    work: str
    ours: float
    unit: str
    peers: dict[str, float] = field(default_factory=dict)
    target: Target | None = None
    raw: dict[str, Any] = field(default_factory=dict)

    @property
    def limit(self) -> float | None:
        """None without a target, or without the peer that it names."""
        if self.target is None or (self.target.of and self.target.of not in self.peers):
            return None
        return self.target.bound * (self.peers[self.target.of] if self.target.of else 1)

    @property
    def holds(self) -> bool | None:
        if self.target is None or self.limit is None:
            return None
        return bool(COMPARISONS[self.target.comparison](self.ours, self.limit))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"holds": self.holds}


def figure(value: float, unit: str) -> str:
    if unit == "s" and 0 < abs(value) < 1:
        value, unit = (value * 1e6, "µs") if abs(value) < 1e-3 else (value * 1e3, "ms")
    rounded = float(f"{value:.3g}")
    number = f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"
    return f"{number}%" if unit == "%" else f"{number} {unit}".rstrip()


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def table(results: Iterable[Result]) -> str:
    return markdown(["Work", "Steadyrun", "Beside", "Target", "Holds"], map(_cells, results))


def _cells(result: Result) -> list[str]:
    peers = "; ".join(f"{name} {figure(value, result.unit)}" for name, value in result.peers.items())
    target, holds = "", ""
    if wanted := result.target:
        bound = f"{wanted.bound:.3g} × {wanted.of}" if wanted.of else figure(wanted.bound, result.unit)  # noqa: RUF001
        target = f"{wanted.comparison} {bound}"
        holds = {True: "yes", False: "**no**", None: "not measured"}[result.holds]
        if wanted.of and result.peers.get(wanted.of):
            holds += f" ({figure(result.ours / result.peers[wanted.of], '')})"
    return [result.work, figure(result.ours, result.unit), peers, target, holds]
