"""Sending a supervised trainer's steps, sorted into attempts."""

from collections.abc import Callable

from trainer_agent.link import Link
from trainer_agent.protocol import CheckpointRecord, Heartbeat, SetupRecord, StepRecord


class OutsideLink(Link):
    def heartbeat(self) -> Heartbeat | None:
        # The stack would be ours, not the trainer's.
        heartbeat = super().heartbeat()
        return heartbeat and heartbeat.model_copy(update={"stack": None})


class History:
    def __init__(self, link: Link, setup: Callable[[], SetupRecord]) -> None:
        self._link, self._setup = link, setup
        self._sent_setup: SetupRecord | None = None
        # The last step of training, or the one from which the launch is expected to go on.
        self.step = 0
        self.trained = False
        self._held: list[StepRecord] = []

    def begin(self, step: int, base: CheckpointRecord | None = None, command_id: str | None = None) -> None:
        self.step, self.trained, self._held, self._sent_setup = step, False, [], self._setup()
        parent_id, checkpoint_id = (base.attempt_id, base.id) if base else (None, None)
        self._link.begin(self._sent_setup, step or -1, parent_id, checkpoint_id, command_id)

    def update_setup(self) -> None:
        if (setup := self._setup()) != self._sent_setup:
            self._sent_setup = setup
            self._link.outbox.put(setup)

    def starts_earlier(self, step: int) -> bool:
        """Whether a launch's first step shows that it did not resume where expected."""
        return not self.trained and 0 < step <= self.step

    def add(self, record: StepRecord, *, training: bool) -> None:
        if not training:
            self._link.outbox.put(record)
            return
        if self.starts_earlier(record.step):
            self.begin(record.step - 1)
        elif self._held and record.step != self._held[0].step:
            # One earlier step is a late line. If the next goes on from it, the trainer has restarted itself.
            held, self._held = self._held, []
            if held[0].step < record.step <= self.step:
                self.begin(held[0].step - 1)
            for each in held:
                self._send(each)
        if self.trained and record.step < self.step:
            self._held.append(record)
        else:
            self._send(record)

    def _send(self, record: StepRecord) -> None:
        self.step, self.trained = max(self.step, record.step), self.trained or record.step > 0
        self._link.outbox.put(record)
        self._link.progressed()
