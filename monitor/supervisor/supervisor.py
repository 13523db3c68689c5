"""Running a command, reporting it as a run, and carrying out the collector's commands on it."""

import math
import platform
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from monitor.logs.entries import Reading
from monitor.supervisor import signals
from monitor.supervisor.command import Command
from monitor.supervisor.history import History, OutsideLink
from monitor.supervisor.keeper import Keeper
from monitor.supervisor.launch import Launch
from monitor.supervisor.layouts import Transformers
from monitor.supervisor.vault import Saved, Vault, finished_saves
from trainer_agent.delivery.client import Client
from trainer_agent.errors import SteadyrunError, logger, warn
from trainer_agent.integrations.folders import OWN_FOLDER
from trainer_agent.integrations.relay import RESUME_VARIABLE, SKIP_VARIABLE
from trainer_agent.link import new_id
from trainer_agent.protocol import (
    CheckpointRecord,
    EndState,
    OnCritical,
    Order,
    Remedies,
    RemedyName,
    SetupRecord,
    StepRecord,
)
from trainer_agent.recovery.ledger import FILE_NAME
from trainer_agent.recovery.pauses import Hold

POLL_SECONDS = 0.1
VERDICT_PATIENCE_SECONDS = 10
UNREAD = "no training step was recognised in what the trainer logged, so nothing is watched; see --log and --map"


@dataclass(frozen=True)
class Options:
    name: str
    checkpoints: Path | None
    log: Path | None
    run_id: str | None
    on_critical: OnCritical | None
    max_rollbacks: int
    reading: Callable[[], Reading]


class Supervisor:
    _launch: Launch

    def __init__(self, command: Command, client: Client, options: Options) -> None:
        self._command, self._options = command, options
        self._obstacle = command.beyond_control()
        self._root = None if self._obstacle else options.checkpoints
        self._present = finished_saves(self._root) if self._root else []
        # A folder that is new to us is left alone until the first step: some scripts refuse one that is not empty.
        vault, run_id = None, options.run_id or new_id()
        if self._root and (self._present or (self._root / OWN_FOLDER / FILE_NAME).exists()):
            vault = Vault(self._root, run_id)
            if options.run_id not in (None, run_id := vault.ledger.contents.run_id):
                raise SteadyrunError(f"{self._root} belongs to run {run_id}, not to {options.run_id}")
        self._link = OutsideLink(client, run_id, options.name)
        self._keeper = Keeper(vault, self._link) if vault else None
        self._history = History(self._link, self._setup)
        self._guard: SetupRecord | None = None
        self._launching = threading.Lock()
        self._signal: int | None = None
        self._hold: Hold | None = None
        self._stopped = self._must_resume = False

    def run(self) -> int:
        """The command's exit code, or minus the signal that ended it."""
        self._announce()
        base = self._first_launch()
        signals.listen(self._signalled)
        try:
            self._first_attempt(base)
            self._watch()
        except Exception:  # Whatever goes wrong with us, the trainer goes on.
            logger.exception("steadyrun: supervision has failed. Training goes on unguarded.")
            self._mark_paused(False)
            self._launch.pause(False)
            self._launch.child.wait()
        self._launch.close()
        status = 0 if self._stopped else self._launch.child.status
        self._close(status)
        return status

    def _announce(self) -> None:
        if self._obstacle:
            scope = f"It alerts only, since {self._obstacle}"
        elif self._root:
            scope = f"Checkpoints that appear in {self._root} are kept for rollbacks"
        else:
            scope = "It cannot roll back: name the trainer's checkpoint folder with --checkpoints"
        warn(f"run {self._link.run_id} follows {self._options.log or 'the output'}. {scope}.")

    def _first_launch(self) -> CheckpointRecord | None:
        """The job resumes, or not, as it would without us, but never from a checkpoint that is known to be bad."""
        keeper, command = self._keeper, self._command
        if not (keeper and self._present):
            self._start(command, None, None)
            return None
        newest = self._present[-1]
        base, own, folder = keeper.continue_from(newest), keeper.vault.entry_of(newest), newest.folder
        if base and (own is None or own.record != base or keeper.vault.missing(base)):
            keeper.vault.ledger.go_back(base.id, Remedies())
            folder = keeper.restore(base)
            if command.value("--resume_from_checkpoint"):
                command = command.resuming(folder)
        self._start(command, base, folder)
        return base

    def _first_attempt(self, base: CheckpointRecord | None) -> None:
        if not (self._keeper and self._present):
            self._history.begin(0)
            return
        newest, ledger = self._present[-1], self._keeper.vault.ledger
        entries = ledger.entries()
        self._history.begin(base.step if base else newest.step, base, ledger.command_for(base.id) if base else None)
        # The last supervisor may have been killed before it reported these.
        for entry in entries:
            self._link.outbox.put(entry.record)
        if base is None:
            self._keeper.keep(newest, newest.step + 1, "periodic" if entries else "start")

    def _start(self, command: Command, base: CheckpointRecord | None, folder: Path | None) -> None:
        variables = {RESUME_VARIABLE: str(folder)} if folder else {}
        if keeper := self._keeper:
            keeper.begin(finished_saves(keeper.vault.root), base)
            if seeds := [each.reseed for each in keeper.vault.ledger.contents.remedies if each.reseed is not None]:
                command = command.reseeded(seeds[-1])
            if base and (steps := sum(each.skip_data for each in keeper.vault.missing(base))):
                variables[SKIP_VARIABLE] = str(steps)
        options = self._options
        self._launch = Launch(command, variables, options.reading(), options.log, exact=self._root is not None)

    def _setup(self) -> SetupRecord:
        keeper, guard = self._keeper, self._guard or SetupRecord()
        remedies: set[RemedyName] = set(guard.remedies)
        if keeper and keeper.layout:
            offers: dict[RemedyName, bool] = {
                "resync": keeper.layout.samples,
                "scale_lr": keeper.can_scale,
                "reseed": isinstance(keeper.layout, Transformers) and self._command.takes_training_arguments,
            }
            remedies.update(name for name, offered in offers.items() if offered)
        # Until a checkpoint shows that a rollback is possible, nobody has asked us to interrupt the run.
        restorable = bool(keeper and keeper.layout)
        mapped = self._launch.reading.mapped
        return SetupRecord(
            config=guard.config,
            environment={"host": platform.node()} | guard.environment,
            on_critical=self._options.on_critical or ("recover" if restorable else "alert"),
            max_rollbacks=self._options.max_rollbacks,
            steerable=not self._obstacle,
            restorable=restorable,
            remedies=sorted(remedies) if restorable else [],
            total_steps=guard.total_steps,
            rule_overrides=guard.rule_overrides | ({"keys": dict(mapped)} if mapped else {}),
        )

    def _watch(self) -> None:
        while True:
            launch = self._launch
            exited = launch.child.wait(POLL_SECONDS)
            self._report(exited)
            if exited and not (self._signal or self._stopped):
                # The last steps get their verdict too, so a trainer that died of a blow-up is still rescued.
                self._link.outbox.flush(VERDICT_PATIENCE_SECONDS, retry=False)
            while not (self._signal or self._stopped) and launch is self._launch and (order := self._next_order()):
                self._obey(order)
            if exited and launch is self._launch:
                return

    def _next_order(self) -> Order | None:
        # Only a trainer that has logged a step shows whether and how it can be held.
        if self._keeper and self._keeper.inherited and self._history.trained:
            return self._keeper.inherited
        return (self._hold and self._hold.next_order(self._history.step)) or self._link.next_order()

    def _report(self, exited: bool) -> None:
        for record in self._launch.records():
            self._add(record)
        self._guard = self._launch.guard or self._guard
        if self._root and not self._keeper and (self._history.trained or finished_saves(self._root)):
            self._open_vault(self._root)
        if self._keeper and not self._link.fenced:
            saves = list(self._keeper.new_saves())
            # Only a run with checkpoints is ever relaunched.
            self._launch.child.note_family(now=bool(saves))
            for saved in saves:
                self._keep(self._keeper, saved)
            self._keeper.tidy(math.inf if exited else self._history.step)
        self._history.update_setup()

    def _open_vault(self, root: Path) -> None:
        try:
            self._keeper = Keeper(Vault(root, self._link.run_id), self._link)
        except (OSError, SteadyrunError) as error:
            self._root = None
            self._link.checkpoint_notice(self._history.step, f"no checkpoints are kept for rollbacks ({error})")

    def _keep(self, keeper: Keeper, saved: Saved) -> None:
        # First, so that the policy knows what it can do by the time that it sees these steps.
        record = keeper.keep(saved, self._history.step, "periodic")
        self._history.update_setup()
        if record and isinstance(saved.layout, Transformers):
            for step in self._launch.history(Path(record.path) / saved.layout.marker, self._history.step):
                self._add(step)
        # By its second save, a trainer has surely logged a step.
        if record and not (self._history.trained or self._present) and len(keeper.vault.ledger.entries()) == 2:
            self._link.checkpoint_notice(saved.step, UNREAD)

    def _add(self, record: StepRecord) -> None:
        training = self._launch.reading.is_training(record.values)
        if training and self._must_resume and self._history.starts_earlier(record.step):
            self._not_resumed(record.step)
        self._history.add(record, training=training)

    def _not_resumed(self, step: int) -> None:
        """Left alone, it would train again from the start and write over the user's checkpoints."""
        self._must_resume, expected = False, self._history.step
        self._history.begin(step - 1)
        problem = (
            f"The relaunched trainer is at step {step}, so it did not resume from step {expected}. "
            f"Make it resume from its newest checkpoint, or from ${RESUME_VARIABLE}."
        )
        self._link.checkpoint_notice(step, problem)
        if not self._pause(True, problem):
            self._launch.child.end()

    def _obey(self, order: Order) -> None:
        warn(f"{order.action} after step {self._history.step}: {order.reason}")
        failure = None
        if order.action == "rollback":
            failure = self._roll_back(order)
        elif self._launch.child.wait(0):
            failure = "The trainer has already exited."
        elif order.action == "stop":
            self._stopped = True
            self._launch.child.end()
        elif not self._pause(order.action == "pause", order.reason):
            failure = "The job runs on a cluster, where freezing this process would not hold it. Stop or roll it back."
        if self._keeper:
            self._keeper.inherited = None
            if not failure:
                self._keeper.vault.ledger.note_pause(order if order.action == "pause" else None)
        if failure:
            warn(failure)
        self._link.report(order, failure)

    def _pause(self, paused: bool, reason: str) -> bool:
        on_ray = bool(self._keeper and self._keeper.layout and self._keeper.layout.samples)
        if paused and not self._launch.can_pause(self._command, on_ray=on_ray):
            return False
        self._launch.pause(paused)
        self._link.progressed()
        self._mark_paused(paused)
        self._link.send_state("paused" if paused else "running", reason if paused else "")
        return True

    def _mark_paused(self, paused: bool) -> None:
        if self._hold:
            self._hold.close()
        self._link.paused, self._hold = paused, Hold(self._link) if paused else None

    def _roll_back(self, order: Order) -> str | None:
        keeper = self._keeper
        if keeper:
            keeper.tidy(math.inf)
        if not (keeper and (record := keeper.find(order.checkpoint_id))):
            return "The checkpoint is missing or damaged. Nothing was changed."
        # Written first, so that a job which is killed from here on is requeued from the same place.
        keeper.vault.ledger.go_back(record.id, order.remedies, order.id)
        with self._link.doing("rolling back"):
            self._launch.child.end()
            self._launch.close()
            try:
                folder = keeper.restore(record)
                with self._launching:
                    if self._signal:
                        return "The job was told to end first. It goes on from that checkpoint when started again."
                    self._start(self._command.resuming(folder), record, folder)
            except OSError as error:
                return f"The trainer was ended, but could not be relaunched ({error})."
        self._mark_paused(False)
        self._must_resume = True
        self._history.begin(record.step, record, order.id)
        warn(f"relaunched from step {record.step}; {order.remedies.describe()}")
        return None

    def _signalled(self, number: int, forward: bool) -> None:
        with self._launching:
            if number in signals.ENDING:
                self._signal = number
            self._launch.child.signalled(number, forward=forward)
            if self._signal and self._link.paused:
                self._launch.pause(False)

    def _close(self, status: int) -> None:
        if not self._history.trained and not self._stopped:
            warn(UNREAD)
        state: EndState = "stopped" if self._stopped or self._signal else "failed" if status else "finished"
        how = f"Ended by signal {-status}." if status < 0 else f"Exited with code {status}." if status else ""
        self._mark_paused(False)
        if self._keeper:
            if self._signal == signal.SIGINT:
                self._keeper.vault.ledger.note_pause(None)
            self._keeper.tidy(math.inf)
            self._keeper.vault.ledger.close()
        self._link.close(state, how)
