"""What a page is given and what it gives back. All of a view's state is in its address."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from monitor.queries import Queries
from trainer_agent.protocol import MAX_STEP

# The parts of a page, from top to bottom. Each is sent only when it has changed.
SLOTS = ("heading", "buttons", "verdict", "progress", "tabs", "search", "tools", "body", "charts", "rest")

type Figure = dict[str, Any]
Figures = Iterator[tuple[str, Figure]]


@dataclass(frozen=True)
class Address:
    home: str
    path: str
    params: dict[str, str]

    @classmethod
    def parse(cls, home: str, url: str) -> "Address":
        parts = urlsplit(url)
        return cls(home, parts.path.removeprefix(home).strip("/"), dict(parse_qsl(parts.query)))

    def text(self, name: str) -> str:
        return self.params.get(name, "")

    def number(self, name: str) -> int | None:
        text = self.text(name)
        return min(int(text), MAX_STEP) if text.isdecimal() and len(text) < 20 else None

    def to(self, path: str = "", **params: object) -> str:
        """A link to another page."""
        query = urlencode({name: value for name, value in params.items() if value not in (None, "")}, safe=",@")
        return f"{self.home}{path}{'?' if query else ''}{query}"

    def changed(self, **params: object) -> str:
        """A link to this page with some parameters set or, by None, removed."""
        return self.to(self.path) + self.to("", **(self.params | params)).removeprefix(self.home)


@dataclass(frozen=True)
class Visit:
    queries: Queries
    address: Address
    operator: bool


@dataclass
class Page:
    title: str
    slots: dict[str, Any]
    # Builds the figures that have these keys, the quick ones first.
    draw: Callable[[Collection[str]], Figures] = lambda keys: iter(())
    # Keys of the charts, from the top.
    charts: list[str] = field(default_factory=list)
