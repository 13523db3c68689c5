"""Who a token belongs to. Named tokens are stored hashed; the collector's own is in its private file."""

import hashlib
import re
import secrets
import time
from dataclasses import dataclass
from typing import cast

from sqlalchemy import select

from monitor.commands import POLICY
from monitor.errors import Conflict, Invalid, NotFound
from monitor.store.database import Database
from monitor.store.tables import Token
from monitor.views import Role
from trainer_agent.protocol import ID_PATTERN

OWNER = "owner"
# A fleet makes hundreds of requests a second, so trainers' tokens are remembered this long. Ending one outwaits that.
REMEMBERED_SECONDS = 0.5


@dataclass(frozen=True)
class Principal:
    """A trainer may only send, a viewer may only read, and an operator may do everything."""

    name: str
    role: Role

    def may(self, role: Role) -> bool:
        return self.role in (role, "operator")


class Tokens:
    def __init__(self, database: Database, owner_token: str | None = None) -> None:
        self._database, self._owner = database, owner_token and _digest(owner_token)
        self._trainers: tuple[float, dict[str, Principal]] = (0.0, {})

    def recognise(self, token: str) -> Principal | None:
        """Needs no database. None means only that `identify` has to be asked."""
        digest, (until, trainers) = _digest(token), self._trainers
        if self._owner and secrets.compare_digest(digest, self._owner):
            return Principal(OWNER, "operator")
        return trainers.get(digest) if time.monotonic() < until else None

    def identify(self, token: str) -> Principal | None:
        digest, until = _digest(token), time.monotonic() + REMEMBERED_SECONDS
        wanted = select(Token.digest, Token.name, Token.role).where(
            (Token.digest == digest) | (Token.role == "trainer")
        )
        with self._database.read() as db:
            found = {key: Principal(name, cast(Role, role)) for key, name, role in db.execute(wanted)}
        self._trainers = until, {key: each for key, each in found.items() if each.role == "trainer"}
        return found.get(digest) or self.recognise(token)

    def create(self, name: str, role: Role, *, replace: bool = False) -> str:
        """The token, which cannot be shown again. With `replace`, an earlier one of that name ends."""
        if not re.fullmatch(ID_PATTERN, name):
            raise Invalid("A token's name is a letter or digit, then up to 63 of those or of '._-'.")
        token = secrets.token_urlsafe(32)
        with self._database.write() as db:
            earlier = db.scalar(select(Token.role).where(Token.name == name))
            if name in (OWNER, POLICY) or (earlier and not replace):
                raise Conflict(f"The name {name} is taken.")
            db.merge(Token(name=name, digest=_digest(token), role=role, created_at=time.time()))
        _outwait(earlier)
        return token

    def revoke(self, name: str) -> None:
        with self._database.write() as db:
            row = db.get(Token, name)
            if row is None:
                raise NotFound(f"There is no token named {name}.")
            db.delete(row)
        _outwait(row.role)

    def all(self) -> list[Principal]:
        with self._database.read() as db:
            return [Principal(row.name, cast(Role, row.role)) for row in db.scalars(select(Token).order_by(Token.name))]


def _outwait(ended_role: str | None) -> None:
    if ended_role == "trainer":
        time.sleep(REMEMBERED_SECONDS)


def _digest(token: str) -> str:
    # Tokens are long and random, so a plain hash is enough.
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
