"""Ending a pause from the trainer's own machine, for when the collector is away.

Each pause has a private folder of its own, `paused/RUN-RANDOM/` in the data folder, so a request cannot outlive the
pause that it was meant for. A request is a file there named `resume` or `stop`, which may hold a reason.
"""

import os
import platform
import pwd
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from trainer_agent.errors import SteadyrunError, warn
from trainer_agent.files import Claim, write_atomically
from trainer_agent.home import home, make_home
from trainer_agent.link import Link, new_id
from trainer_agent.protocol import CommandRecord, LocalCommand, Order

LocalAction = Literal["resume", "stop"]
REASON_LIMIT = 500


class Hold:
    """The trainer's side of one pause."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._folder = home() / "paused" / f"{link.run_id}-{new_id()}"
        self._claim: Claim | None = None
        try:
            self._open()
        except OSError as error:
            warn(f"paused. Only the collector can resume it, until {self._folder} can be written ({error})")

    def next_order(self, step: int) -> Order | None:
        """A request that has come. The collector will hear of it as a command that is done."""
        with suppress(OSError):
            if not (self._claim and self._folder.exists()):
                self._open()
            for action in get_args(LocalAction):
                path = self._folder / action
                if path.is_file() and path.lstat().st_uid == os.geteuid():
                    text = path.read_text(errors="replace")
                    path.unlink()
                    return self._accept(action, text, step)
        return None

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._claim:
            self._claim.release()

    def _open(self) -> None:
        self.close()
        self._claim = None
        make_home()
        self._folder.mkdir(mode=0o700, parents=True)
        claim = Claim(self._folder / "lock")
        # Others find a pause by this file, so it appears only once the lock is held.
        write_atomically(self._folder / "name", self._link.run_name.encode(errors="replace"), sync=False)
        self._claim = claim
        warn(
            f"paused. `steadyrun resume {self._link.run_id}` lets it go on, on this machine even while the collector "
            f"is away. So does `touch {shlex.quote(str(self._folder / 'resume'))}`"
        )

    def _accept(self, action: LocalAction, text: str, step: int) -> Order:
        actor, name = _account(), new_id()
        reason = " ".join(text.replace("\0", "").split())[:REASON_LIMIT] or f"Asked for by {actor}."
        detail = f"Given on {platform.node()} at {time.strftime('%Y-%m-%d %H:%M:%S UTC', time.gmtime())}."
        local = LocalCommand(action=action, actor=actor, reason=reason, step=step)
        self._link.outbox.put(CommandRecord(id=name, outcome="applied", detail=detail, local=local))
        return Order(id=name, attempt_id=self._link.attempt_id or name, action=action, reason=reason)


@dataclass(frozen=True)
class PausedRun:
    """The shell's side of one pause."""

    id: str
    name: str
    folder: Path

    def ask(self, action: LocalAction, reason: str) -> None:
        try:
            write_atomically(self.folder / action, reason.encode(errors="replace"), sync=False)
        except FileNotFoundError:
            pass  # The pause has just ended.
        except OSError as error:
            raise SteadyrunError(f"cannot write in {self.folder} ({error.strerror})") from error

    @property
    def ended(self) -> bool:
        return not self.folder.exists()


def paused_runs() -> Iterator[PausedRun]:
    """This account's. What a killed trainer left is cleared."""
    for marker in sorted(home().glob("paused/*/name")):
        folder = marker.parent
        try:
            if folder.stat().st_uid != os.geteuid():
                continue
            run = PausedRun(folder.name.rpartition("-")[0], marker.read_text(), folder)
            claim = Claim(folder / "lock")
        except BlockingIOError:
            yield run
        except OSError:
            continue
        else:
            claim.release()
            if claim.held:
                shutil.rmtree(folder, ignore_errors=True)
            else:
                yield run  # The file system has no locks, so only an answer can show that the trainer lives.


def _account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # As in many containers.
        return f"uid {os.geteuid()}"
