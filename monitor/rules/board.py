"""Symptoms in, incidents out: related symptoms share one incident, which opens, escalates and resolves."""

from dataclasses import dataclass, field

from monitor.rules.types import Event, Evidence, Incident
from monitor.rules.wording import advise, explain, mendable, title
from trainer_agent.protocol import Cause, OnCritical, Severity

# Symptoms of the training itself. Any other group is an incident of its own.
TRAINING = "training"


@dataclass(slots=True)
class Symptom:
    evidence: Evidence
    severity: Severity
    cause: Cause
    # Why the evidence points to that cause.
    reason: str = ""
    # Other signals that moved with it, too little for a symptom of their own.
    support: list[Evidence] = field(default_factory=list)
    # Whether it can be the start of a failure that shows later. One that is common in healthy runs must not pull
    # the rollback target back.
    precursor: bool = True
    group: str = TRAINING
    # Set by users' rules and the stall rule.
    advice: str = ""
    action: OnCritical | None = None
    stack: str | None = None

    @property
    def onset_step(self) -> int:
        return self.evidence.onset_step


@dataclass(slots=True)
class Board:
    # By rule, oldest first.
    symptoms: dict[str, Symptom] = field(default_factory=dict)
    # Open ones, by group.
    incidents: dict[str, Incident] = field(default_factory=dict)
    opened: int = 0
    changed: bool = False
    # Built-in rules that are "off", or capped at "warning".
    modes: dict[str, str] = field(default_factory=dict)

    def severity(self, rule: str) -> Severity | None:
        symptom = self.symptoms.get(rule)
        return symptom.severity if symptom else None

    def put(self, symptom: Symptom) -> None:
        """Record a symptom, unless it says nothing new. Until it is cleared, it only gets worse."""
        rule = symptom.evidence.rule
        known = self.symptoms.get(rule)
        if known and (
            known.severity == "critical" or (known.severity, known.cause) == (symptom.severity, symptom.cause)
        ):
            return
        self.symptoms[rule] = symptom
        self.changed = True

    def clear(self, rule: str) -> None:
        if self.symptoms.pop(rule, None):
            self.changed = True

    def events(self, step: int, framework: str | None) -> list[Event]:
        """Bring the incidents up to date with the symptoms."""
        self.changed, modes = False, self.modes
        groups: dict[str, list[Symptom]] = {group: [] for group in self.incidents}
        for rule, symptom in self.symptoms.items():
            if modes.get(rule) != "off":
                groups.setdefault(symptom.group, []).append(symptom)
        events = []
        for group, symptoms in groups.items():
            critical = [s for s in symptoms if s.severity == "critical" and modes.get(s.evidence.rule) != "warning"]
            known = self.incidents.get(group)
            if known and not (critical if known.severity == "critical" else symptoms):
                del self.incidents[group]
                events.append(Event("resolved", known.model_copy(update={"resolved_step": step}, deep=True)))
                known = None
            if symptoms and (event := self._update(group, known, symptoms, critical, step, framework)):
                events.append(event)
        return events

    def _update(
        self,
        group: str,
        known: Incident | None,
        symptoms: list[Symptom],
        critical: list[Symptom],
        step: int,
        framework: str | None,
    ) -> Event | None:
        severity: Severity = "critical" if critical else "warning"
        # What a critical incident was acted on stays its diagnosis. Among warnings, the most specific cause leads.
        if critical:
            lead = min(critical, key=lambda symptom: (symptom.evidence.step, _SPECIFIC.index(symptom.cause)))
        else:
            lead = min(symptoms, key=lambda symptom: (_SPECIFIC.index(symptom.cause), symptom.onset_step))
        dating = [s for s in symptoms if s.precursor or s in critical] if critical else symptoms
        onset = min(symptom.onset_step for symptom in dating)
        continued = known if known and known.severity == severity else None
        if continued:
            # Once acted on, an onset stands: what follows a failure says nothing about when it began.
            onset = continued.onset_step if critical else min(onset, continued.onset_step)

        by_rule = {item.rule: item for item in known.evidence} if known else {}
        by_rule |= {item.rule: item for symptom in symptoms for item in symptom.support}
        by_rule |= {symptom.evidence.rule: symptom.evidence for symptom in symptoms}
        evidence = sorted(by_rule.values(), key=lambda item: (item.onset_step, item.step, item.rule))
        news = (lead.cause, onset, set(by_rule))
        if continued and news == (continued.cause, continued.onset_step, {item.rule for item in continued.evidence}):
            return None

        if known is None:
            self.opened += 1
        self.incidents[group] = incident = Incident(
            key=known.key if known else f"{self.opened}-{lead.evidence.rule}-{step}",
            rule=lead.evidence.rule,
            severity=severity,
            cause=lead.cause,
            onset_step=onset,
            opened_step=known.opened_step if known else step,
            step=continued.step if continued else step,
            title=title(lead.evidence, lead.cause),
            explanation=explain(evidence, lead.reason),
            advice=lead.advice or advise(lead.cause, framework),
            mendable=mendable(lead.cause),
            evidence=evidence,
            stack=lead.stack,
            action=lead.action,
        )
        return Event("updated" if continued else "escalated" if known else "opened", incident.model_copy(deep=True))


_SPECIFIC: list[Cause] = [
    "logprobs_misaligned",
    "sampler_stale",
    "sampler_numerics",
    "non_finite",
    "reward_source",
    "optimization",
    "no_signal",
    "stalled",
    "unknown",
]
