"""What to do about a critical incident: nothing, a pause, or a rollback that changes something."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from monitor.rules import evaluation
from monitor.store.tables import Checkpoint, Command, Incident, Run
from trainer_agent.protocol import Cause, OnCritical, Remedies, RemedyName

# Causes that are missing here lie outside the weights, the data order and the sampler's copy: no rollback mends them.
REMEDIES: dict[Cause, tuple[RemedyName, ...]] = {
    "sampler_stale": ("resync",),
    "sampler_numerics": ("resync",),
    "logprobs_misaligned": ("resync",),
    "optimization": ("scale_lr", "skip_data", "reseed"),
    "non_finite": ("skip_data", "reseed"),
    "unknown": ("resync", "scale_lr", "skip_data", "reseed"),
}
# The same cause within this many steps of the last detection means that the remedy did not work.
RECURRENCE_STEPS = 50
# A learning rate that has risen this many times since the target is taken to be the trouble.
LR_RISE = 2
LR_FACTOR = 0.5
LOWEST_LR_FACTOR = 0.02


@dataclass(frozen=True)
class Rates:
    """The highest learning rate that is known to be safe, and the highest since a rollback's target; or 0."""

    safe: float = 0.0
    since: float = 0.0

    @property
    def rise(self) -> float:
        return max(1.0, self.since / self.safe) if self.safe > 0 else 1.0


@dataclass(frozen=True)
class Decision:
    action: Literal["pause", "rollback"] | None
    reason: str
    remedies: Remedies = field(default_factory=Remedies)


def decide(
    mode: OnCritical,
    run: Run,
    incident: Incident,
    target: Checkpoint | None,
    commands: Sequence[Command],
    rates: Rates,
) -> Decision:
    """`commands` are all of the run's."""
    if mode == "alert":
        return Decision(None, "Alert only: Steadyrun is not set to act on this run.")
    if incident.cause == "stalled":
        return Decision(None, "Alert only: a stalled trainer cannot carry out a command.")
    if not run.steerable:
        return Decision(None, "Alert only: the trainer does not use steps() or batches(), so it takes no commands.")
    if mode == "pause":
        return Decision("pause", "The run is set to pause on a critical incident.")
    if target is None:
        return Decision("pause", f"There is no healthy checkpoint from before step {incident.onset_step}.")
    if not _candidates(incident):
        return Decision("pause", f"A rollback cannot mend this cause ({incident.cause}).")
    earlier = [each for each in commands if each.spends_budget]
    if len(earlier) >= run.max_rollbacks:
        return Decision("pause", f"The budget of {run.max_rollbacks} automatic rollbacks is spent.")
    alike = [each for each in earlier if each.cause == incident.cause]
    if alike and incident.cause == "reward_source":
        # However much later: a reward that can be gamed will be gamed again.
        return Decision("pause", "It came back on other data, so the reward itself is at fault.")
    recurred = any(incident.onset_step <= each.from_step + RECURRENCE_STEPS for each in alike)
    wanted = choose_remedies(incident, run.remedies, rates, recurred=recurred)
    if not wanted:
        lacking = " or ".join(_candidates(incident))
        return Decision("pause", f"A rollback would replay the failure: the trainer offers no {lacking} remedy.")
    if recurred and wanted == ["resync"]:
        return Decision("pause", "It came back after a rollback with a resync, so another would not help.")
    remedies = size_remedies(wanted, run.step, target.step, rates)
    return Decision("rollback", f"Rolling back to step {target.step}: {remedies.describe()}.", remedies)


def _candidates(incident: Incident) -> tuple[RemedyName, ...]:
    # Rewards that rose as the model got worse may be wrong for just one stretch of the data.
    if (incident.rule, incident.cause) == (evaluation.RULE, "reward_source"):
        return ("skip_data",)
    return REMEDIES.get(incident.cause, ())


def choose_remedies(
    incident: Incident, offered: Sequence[str], rates: Rates, *, recurred: bool = False
) -> list[RemedyName]:
    cause, wanted = incident.cause, list(_candidates(incident))
    rate_to_blame = cause in ("optimization", "non_finite", "unknown") and rates.rise >= LR_RISE
    if cause == "non_finite" and (recurred or rate_to_blame):
        wanted.append("scale_lr")  # It is not the data, so the updates themselves are too large.
    if rate_to_blame and "cap_lr" in offered:
        # A cap undoes the rise however long it lasts or far it goes. A factor would outlive it, or be outgrown.
        wanted[wanted.index("scale_lr")] = "cap_lr"
    wanted = [name for name in wanted if name in offered]
    if rate_to_blame and not recurred and {"cap_lr", "scale_lr"} & set(wanted):
        # Nothing speaks against the data yet, and what is skipped is never trained on.
        return [name for name in wanted if name not in ("skip_data", "reseed")]
    return wanted


def size_remedies(names: Sequence[RemedyName], from_step: int, to_step: int, rates: Rates) -> Remedies:
    amounts = {
        "resync": True,
        "skip_data": max(1, from_step - to_step),
        # Follows from the run's history alone, so that a seeded run reproduces.
        "reseed": zlib.crc32(f"{from_step} {to_step}".encode()) >> 1,
        # With no cap, at least back down to the highest rate that is known to be safe.
        "scale_lr": LR_FACTOR if "cap_lr" in names else max(LOWEST_LR_FACTOR, min(LR_FACTOR, 1 / rates.rise)),
        "cap_lr": rates.safe or None,
    }
    return Remedies.model_validate({name: amounts[name] for name in names})
