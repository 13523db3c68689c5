"""The verdict in plain words: what broke, when it began, what Steadyrun did and what to do next."""

from dataclasses import dataclass
from typing import Any

from dash import html

from dashboard.charts.catalogue import logged_names
from dashboard.page import Address
from dashboard.parts import ago, icon, muted, prose
from dashboard.story import ENDED, Story
from dashboard.words import count, sentence
from monitor import views
from monitor.commands import POLICY

BROKE, BEGAN, DID, NEXT = "What broke", "When it began", "What Steadyrun did", "What to do next"
CAUSES = {
    "optimization": "The updates became unstable.",
    "sampler_stale": "The sampler's weights went stale.",
    "sampler_numerics": "Sampler and trainer disagree on the same weights.",
    "logprobs_misaligned": "The sampler's logprobs do not line up with the trainer's.",
    "reward_source": "The grader or the data changed, not the model.",
    "no_signal": "The updates carry nothing to learn from.",
    "non_finite": "Values became NaN or infinite.",
    "stalled": "The trainer stopped making steps.",
}
MODES = {
    "alert": "Alerts only; it does not touch the run.",
    "pause": "Pauses the run for a person.",
    "recover": "Rolls back to a healthy checkpoint, with a remedy.",
}


@dataclass(frozen=True)
class Verdict:
    tone: str
    headline: str
    answers: dict[str, Any]
    incident: views.IncidentView | None = None


def of_run(story: Story) -> Verdict:
    run, incident = story.run, story.focus
    if incident and incident.status == "open" and (incident.severity == "critical" or run.state == "running"):
        return of_incident(story, incident)
    if run.state in ("lost", "failed", "paused"):
        return _interrupted(story)
    if incident and incident.status == "open":
        return of_incident(story, incident)
    where = f"{run.state.capitalize()} at step {run.step:,}" if run.state in ENDED else "Training is healthy"
    if incident:
        after = "a rollback" if _rollback(story, incident) else "an incident"
        unproven = any(each.action == "rollback" and each.state in ("pending", "delivered") for each in story.commands)
        headline = "Rolled back; checking that it holds" if unproven else f"{where}, after {after}"
        return Verdict("warning" if unproven else "good", headline, of_incident(story, incident).answers, incident)
    if run.step < 0 or not run.series:
        return Verdict("quiet", where if run.state in ENDED else "Waiting for the first step", {})
    if not logged_names(run.series):
        advice = "The built-in rules know none of these series. Log `grad_norm`, `loss` or `reward`, or add a rule."
        return Verdict("quiet", where if run.state in ENDED else "Nothing to judge by", {NEXT: prose(advice)})
    answers = {"Incidents": f"None open, {len(story.incidents)} in the past." if story.incidents else "None."}
    if run.restorable:
        answers["Last healthy checkpoint"] = f"Step {story.last_healthy.step:,}." if story.last_healthy else "None yet."
    if run.state not in ENDED:
        answers["On a critical incident"] = MODES[run.on_critical if run.steerable else "alert"]
    ending = f"{where}{'' if story.incidents else ', with no incident'}"
    if run.state in ENDED and not story.incidents:
        del answers["Incidents"]
    return Verdict("good", ending if run.state in ENDED else "No sign of trouble", answers)


def of_incident(story: Story, incident: views.IncidentView) -> Verdict:
    first = sentence(incident.evidence[0].text if incident.evidence else incident.title)
    seen = f"Seen at step {incident.opened_step:,}"
    if incident.step > incident.opened_step and incident.severity == "critical":
        seen += f", critical at {incident.step:,}"
    is_open = incident.status == "open" and not incident.dismissed
    answers = {
        BROKE: _answer(CAUSES[incident.cause], first) if incident.cause in CAUSES else _answer(first),
        BEGAN: _answer(f"At step {incident.onset_step:,}.", f"{seen}; ", ago(incident.opened_at), "."),
        DID: _answer(*_response(story, incident)),
        NEXT: _answer(*_next_step(story, incident)),
    }
    return Verdict(incident.severity if is_open else "quiet", incident.title, answers, incident)


def show(verdict: Verdict, details: Any = None) -> html.Section:
    head = [icon(verdict.tone), html.H2(verdict.headline), details]
    cells = [html.Div([html.H3(question), html.Div(answer)]) for question, answer in verdict.answers.items()]
    body = html.Div(cells, className="answers") if cells else None
    return html.Section([html.Div(head, className="headline"), body], className=f"card verdict {verdict.tone}")


def incident_link(address: Address, run_id: str, incident: views.IncidentView, text: str = "") -> html.A:
    return html.A(text or incident.title, href=address.to(f"runs/{run_id}/incidents/{incident.id}"))


def _answer(lead: str, *more: Any) -> list[Any]:
    rest = [part for each in more for part in (prose(each) if isinstance(each, str) else [each])]
    return [html.P(prose(lead)), muted(*rest)]


def _rollback(story: Story, incident: views.IncidentView) -> views.CommandView | None:
    made = [each for each in story.commands_for(incident) if each.action == "rollback" and each.state != "failed"]
    return made[-1] if made else None


def _response(story: Story, incident: views.IncidentView) -> tuple[str, str]:
    commands = story.commands_for(incident)
    if commands and commands[-1].state == "failed":
        return f"The {commands[-1].action} failed.", commands[-1].detail
    if commands and (last := commands[-1]).action == "rollback":
        verb = "Rolling back" if story.run.attempt == last.attempt else "Rolled back"
        asked = "" if last.actor == POLICY else f", as {last.actor} asked"
        lost = count(max(0, last.from_step - (last.to_step or 0)), "step")
        remedy = f"Remedy: {last.remedies.describe()}" if last.remedies.names() else "No remedy"
        return f"{verb} to step {last.to_step:,}{asked}.", f"{remedy}. {lost} lost."
    if commands:
        why = incident.outcome.removeprefix("Pausing. ") if incident.outcome.startswith("Pausing") else ""
        did = "Paused the run." if story.run.state == "paused" else "Paused the run for a time."
        return did if commands[-1].state == "done" else "Asked the trainer to pause.", why or commands[-1].reason
    if incident.dismissed:
        return "Nothing.", f"{incident.acknowledged_by} dismissed this as a false alarm."
    if incident.silenced:
        return "Nothing.", "The rule is silenced."
    if incident.severity == "warning":
        return "Raised a warning.", "A warning never interrupts a run."
    return "Raised an alert.", incident.outcome


def _next_step(story: Story, incident: views.IncidentView) -> list[Any]:
    advice = incident.advice
    if incident.dismissed:
        return ["Nothing."]
    if incident.status == "resolved":
        return [f"Nothing urgent: it cleared at step {incident.resolved_step:,}.", advice]
    if incident.status == "abandoned":
        return ["Nothing urgent. Fix the cause, or it may return.", advice]
    if story.run.state in ENDED:
        return ["Fix the cause before the next run.", advice]
    if story.run.state == "lost":
        return ["The trainer has gone silent. Check that the job is alive.", advice]
    if _rollback(story, incident):
        return ["Wait for the rollback.", advice]
    if incident.severity == "warning":
        return ["Check whether it is expected.", advice]
    if incident.mendable is False or incident.cause == "stalled":
        return ["Fix the cause; a rollback alone will not.", advice]
    if story.run.state == "paused":
        return ["Fix the cause, then roll back or resume.", advice]
    if story.steerable and story.last_healthy:
        return [f"Roll back to before step {incident.onset_step:,}.", advice]
    return [f"Restart from before step {incident.onset_step:,}.", advice]


def _interrupted(story: Story) -> Verdict:
    run, healthy = story.run, story.last_healthy
    kept = f"Kept a healthy checkpoint of step {healthy.step:,}." if healthy else "There is no healthy checkpoint."
    restart = "Started again on the same checkpoint folder, it continues this run." if healthy else ""
    when = _answer(f"After step {run.step:,}.", "Last heard from ", ago(run.seen_at), ".")
    if run.state == "lost":
        broke = _answer("No steps or heartbeats arrive.", "The process, its node or the network may be down.")
        answers = {
            BROKE: broke,
            BEGAN: when,
            DID: _answer(kept),
            NEXT: _answer("Check that the job is alive.", restart),
        }
        return Verdict("critical", "The trainer has gone silent", answers)
    if run.state == "failed":
        broke = _answer(run.state_detail or "The trainer gave no reason.")
        answers = {
            BROKE: broke,
            BEGAN: when,
            DID: _answer(kept),
            NEXT: _answer("Fix the error and start it again.", restart),
        }
        return Verdict("critical", f"The trainer failed at step {run.step:,}", answers)
    pause = next((each for each in reversed(story.commands) if each.action == "pause"), None)
    why = (
        _answer(pause.reason, f"Paused by {pause.actor}, ", ago(pause.created_at), ".") if pause else [run.state_detail]
    )
    answers = {"Why": why, NEXT: _answer("Resume, roll back or stop.", "The trainer holds its devices while it waits.")}
    return Verdict("warning", f"Paused at step {run.step:,}", answers, story.focus)
