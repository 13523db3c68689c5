"""The push channel: a browser says what it is looking at, and is sent whatever changes there.

Dash's own websocket is shared by a browser's tabs, queues clicks while offline and gives up reconnecting. So this one
only reads, and commands go through ordinary callbacks, which fail at once when the collector cannot be reached.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json
from starlette.concurrency import iterate_in_threadpool

from dashboard import routes
from dashboard.pacing import Pacer, Work
from dashboard.page import SLOTS, Address, Page, Visit
from monitor.collector import Collector
from monitor.errors import Forbidden
from monitor.tokens import Principal

logger = logging.getLogger("steadyrun")
router = APIRouter()

# Between looks at the run: a short wait, a longer one after a push, and the longest for a hidden tab.
TICK_SECONDS = 0.2
REDRAW_SECONDS = 0.5
HIDDEN_SECONDS = 2
PULSE_SECONDS = 1
# Some things change with the clock alone, such as a silence that ends.
REFRESH_SECONDS = 15
# However many tabs there are, a verdict is no older than this.
LONGEST_PAGE_REST = 2
# Drawn before the browser has said which charts are on its screen.
FIRST_CHARTS = 7
# The code with which `Authentication` closes a socket too, if it is the first to notice.
SIGNED_OUT = 1008


class Wish(BaseModel):
    url: Annotated[str, Field(max_length=8000)]
    # Goes up with each change of address, so that the browser can drop figures meant for an earlier one.
    turn: int
    # Those in view: none in a hidden tab, and None while that is not yet known.
    charts: Annotated[list[str], Field(max_length=100)] | None = None
    # The address changed by typing, and the box that is being typed in must not be replaced.
    typed: bool = False


class Watcher:
    """One browser tab, and what it has been sent."""

    def __init__(self, collector: Collector, home: str, token: str, pacer: Pacer) -> None:
        self._collector, self._home, self._token, self._pacer = collector, home, token, pacer
        self._page = Page("", {})
        self._turn: int | None = None
        self._revision: object = None
        self._rendered_at = self._rests_until = 0.0
        self._slots: dict[str, str] = {}
        self._sent: dict[str, int] = {}
        self._current: set[str] = set()
        self._resting: dict[str, float] = {}

    def updates(self, wish: Wish) -> Iterator[str]:
        tokens = self._collector.tokens
        principal = tokens.recognise(self._token) or tokens.identify(self._token)
        if principal is None or not principal.may("viewer"):
            raise Forbidden("The token was revoked.")
        moved = wish.turn != self._turn
        if moved:
            self._resting.clear()
            self._sent.clear()
        if moved or time.monotonic() >= self._rests_until:
            yield from self._render(wish, principal, moved=moved)
        yield from self._figures(wish)

    def _render(self, wish: Wish, principal: Principal, *, moved: bool) -> Iterator[str]:
        started = time.thread_time()
        visit = Visit(self._collector.queries, Address.parse(self._home, wish.url), principal.may("operator"))
        revision = routes.revision(visit)
        if moved or revision != self._revision:
            self._current.clear()
        elif time.monotonic() < self._rendered_at + REFRESH_SECONDS:
            return
        self._page = routes.render(visit)
        self._turn, self._revision, self._rendered_at = wish.turn, revision, time.monotonic()
        user = principal.name if visit.operator else f"{principal.name} (read only)"
        slots = self._changed_slots(typed=moved and wish.typed)
        if not moved:
            until = self._pacer.rest("page", time.thread_time() - started)
            self._rests_until = min(until, time.monotonic() + LONGEST_PAGE_REST)
        yield f'{{"title":{_encode(self._page.title)},"user":{_encode(user)},"slots":{slots}}}'

    def _changed_slots(self, *, typed: bool) -> str:
        """As JSON, put together from the slots' own, since encoding takes as long as building them."""
        encoded = {name: _encode(self._page.slots.get(name)) for name in SLOTS}
        changed = [name for name in SLOTS if encoded[name] != self._slots.get(name)]
        self._slots = encoded
        return "{" + ",".join(f'"{name}":{encoded[name]}' for name in changed if not (typed and name == "search")) + "}"

    def _figures(self, wish: Wish) -> Iterator[str]:
        shown = self._page.charts[:FIRST_CHARTS] if wish.charts is None else wish.charts
        due = {key for key in shown if key not in self._current and self._resting.get(key, 0) <= time.monotonic()}
        figures = self._page.draw(due) if due else iter(())
        redrawn: dict[Work, dict[str, float]] = defaultdict(dict)
        while True:
            started = time.thread_time()
            if (drawn := next(figures, None)) is None:
                break
            key, figure = drawn
            message = _encode({"turn": wish.turn, "key": key, "figure": figure})
            # What a person has just asked for earns no rest.
            if key in self._sent:
                redrawn["heat maps" if figure["slow"] else "lines"][key] = time.thread_time() - started
            if self._sent.get(key) != hash(message):
                self._sent[key] = hash(message)
                yield message
        for work, seconds in redrawn.items():
            self._resting |= dict.fromkeys(seconds, self._pacer.rest(work, sum(seconds.values())))
        self._current |= due


@router.websocket("/live")
async def live(socket: WebSocket) -> None:
    await socket.accept()
    watcher = Watcher(socket.app.state.collector, socket.app.state.home, socket.state.token, socket.app.state.pacer)
    wishes: asyncio.Queue[Wish] = asyncio.Queue(1)
    pusher = asyncio.create_task(_push(socket, watcher, wishes))
    try:
        async for text in socket.iter_text():
            wish = Wish.model_validate_json(text)
            if wishes.full():
                wishes.get_nowait()
            wishes.put_nowait(wish)
    except ValidationError:
        await socket.close(1003)
    finally:
        pusher.cancel()


async def _push(socket: WebSocket, watcher: Watcher, wishes: asyncio.Queue[Wish]) -> None:
    wish, pulsed_at = await wishes.get(), 0.0
    with suppress(WebSocketDisconnect):
        try:
            while True:
                if time.monotonic() > pulsed_at + PULSE_SECONDS:
                    pulsed_at = time.monotonic()
                    await socket.send_json({"now": time.time()})
                wait = TICK_SECONDS
                async for message in iterate_in_threadpool(watcher.updates(wish)):
                    wait = REDRAW_SECONDS
                    await socket.send_text(message)
                with suppress(TimeoutError):
                    wish = await asyncio.wait_for(wishes.get(), HIDDEN_SECONDS if wish.charts == [] else wait)
        except Forbidden:
            await socket.close(SIGNED_OUT)
        except WebSocketDisconnect:
            raise
        except Exception:
            # The browser shows that it is no longer live, and tries again.
            logger.exception("The dashboard could not show %r", wish.url)
            await socket.close(1011)


def _encode(value: object) -> str:
    return to_json(value, inf_nan_mode="null", fallback=lambda component: component.to_plotly_json()).decode()
