"""One incident: the evidence, the diagnosis and the remedy."""

import re
from typing import Any

import dash_mantine_components as dmc
from dash import dcc, html

from dashboard import steering, verdict
from dashboard.charts import catalogue
from dashboard.charts.board import Board
from dashboard.page import Page, Visit
from dashboard.pages.records import incident_status
from dashboard.pages.sequences import worst_sequences
from dashboard.parts import badge, button, card, clock, icon, muted, prose, table
from dashboard.story import Story, find_attempt, flatten
from dashboard.words import number
from monitor import views
from monitor.errors import NotFound
from monitor.rules import runbook_text
from trainer_agent.protocol import GRAD_NORM_BY_LAYER, MISMATCH_BY_POSITION, MISMATCH_BY_PROBABILITY, Histogram

CONTEXT_STEPS = 50
SILENCES = {"for 1 hour": 3600, "for 8 hours": 8 * 3600, "for 7 days": 7 * 86400}
SAMPLER_CAUSES = ("sampler_stale", "sampler_numerics", "logprobs_misaligned")
# Words in the names of the settings that bear on a cause, in any framework's config.
SAMPLER_SETTINGS = r"temperature|top_[pk]|dtype|precision|quantization|logprobs_mode|prefix|sync|tis|importance"
UPDATE_SETTINGS = r"lr|learning_rate|beta[s12]?|eps|epsilon|clip\w*|max_grad_norm|kl|algorithm(.name)?|loss_(mode|type)"
SETTINGS_SHOWN = 16


def page(visit: Visit, run_id: str, incident_id: str) -> Page:
    story = Story.read(visit.queries, run_id)
    incident = next((each for each in story.incidents if str(each.id) == incident_id), None)
    if incident is None:
        raise NotFound("This run has no such incident.")
    context = max(CONTEXT_STEPS, incident.step - incident.onset_step)
    last = min(find_attempt(story.run, incident.attempt).step, incident.step + context)
    board = Board(
        visit, story, {"": _charts(story.run, incident)}, incident.attempt, (incident.onset_step - context, last)
    )
    runbook = dcc.Markdown(runbook_text(incident.cause).partition("\n")[2], className="runbook")
    slots = {
        "heading": _heading(visit, story, incident),
        "buttons": [*_buttons(visit, story, incident), *steering.buttons(visit, story)],
        "verdict": verdict.show(verdict.of_incident(story, incident)),
        "progress": steering.progress(visit, story),
        "tabs": html.H2(f"Around the onset, in attempt {incident.attempt}", className="section-title"),
        "tools": board.tools(),
        "charts": board.cards(timeline=False),
        "rest": [
            worst_sequences(visit.queries, run_id, incident),
            html.Div(
                [
                    html.Div([*_findings(incident), _settings(visit, story, incident)], className="stack"),
                    card("Runbook", runbook),
                ],
                className="columns",
            ),
        ],
    }
    return Page(f"{incident.title} · {story.run.name}", slots, board.draw, board.keys)


def _heading(visit: Visit, story: Story, incident: views.IncidentView) -> list[Any]:
    run = html.A(story.run.name, href=visit.address.to(f"runs/{story.run.id}"))
    title = html.H1([run, muted(" / "), f"Incident {incident.id}"])
    about: list[Any] = [
        f"Rule {incident.rule} · opened ",
        clock(incident.opened_at),
        f" · the run is {story.run.state}",
    ]
    if incident.acknowledged_by:
        about.append(f" · {'dismissed' if incident.dismissed else 'acknowledged'} by {incident.acknowledged_by}")
    badges = [badge(incident.severity.capitalize()), badge(incident_status(incident))]
    return [html.Div([title, *badges], className="title"), html.Div(about, className="byline")]


def _buttons(visit: Visit, story: Story, incident: views.IncidentView) -> list[Any]:
    if not visit.operator:
        return []
    run_id, found = story.run.id, []
    if incident.dismissed:
        found.append(button("Not a false alarm", "acknowledge", run_id, incident=incident.id))
    elif not incident.acknowledged_by:
        found.append(button("Acknowledge", "acknowledge", run_id, symbol="check", incident=incident.id))
    items = [
        button(
            f"Silence this rule {text}", "silence", run_id, look="item", request={"rule": incident.rule, "seconds": s}
        )
        for text, s in SILENCES.items()
    ]
    if not incident.dismissed:
        items += [
            dmc.MenuDivider(),
            button("Dismiss as a false alarm", "dismiss", run_id, look="item", incident=incident.id),
            dmc.MenuLabel("Its checkpoints then stop counting as tainted."),
        ]
    target = dmc.MenuTarget(dmc.Button("Silence", variant="default", leftSection=icon("bell")))
    return [*found, dmc.Menu([target, dmc.MenuDropdown(items)], position="bottom-end", shadow="md")]


def _charts(run: views.RunDetail, incident: views.IncidentView) -> list[catalogue.Chart]:
    """The evidence, then what locates this kind of cause, then the vital signs."""
    sampler = incident.cause in SAMPLER_CAUSES
    histogram = Histogram.MISMATCH_TOKEN if sampler else Histogram.POLICY_TOKEN
    prefixes = (MISMATCH_BY_POSITION, MISMATCH_BY_PROBABILITY) if sampler else (GRAD_NORM_BY_LAYER,)
    known = [chart for charts in catalogue.overview(run).values() for chart in charts]
    locating = [chart for chart in known if chart.name in (histogram, *prefixes)]
    evidence = catalogue.evidence_charts(run, incident)
    unique = {chart.key: chart for chart in [*evidence, *locating, *known]}
    return list(unique.values())[: 6 if len(evidence) + len(locating) <= 6 else 9]


def _findings(incident: views.IncidentView) -> list[Any]:
    found: list[Any] = [
        card("Diagnosis", html.P(prose(incident.explanation or incident.title))),
        card("Remedy", html.P(prose(incident.advice))) if incident.advice else None,
    ]
    if incident.evidence:
        rows = [
            [
                [each.text, muted(each.series)],
                f"{each.onset_step:,}",
                "" if each.baseline is None else number(each.baseline),
                "" if each.value is None else number(each.value),
            ]
            for each in incident.evidence
        ]
        found.append(table(["Evidence, in order of onset", "Onset", "Baseline", "Value"], rows))
    if incident.stack:
        found.append(card("Where the trainer was", html.Pre(incident.stack)))
    return found


def _settings(visit: Visit, story: Story, incident: views.IncidentView) -> Any:
    if incident.cause in ("stalled", "reward_source"):
        return None
    words = SAMPLER_SETTINGS if incident.cause in SAMPLER_CAUSES else UPDATE_SETTINGS
    config = flatten(visit.queries.attempt(story.run.id, incident.attempt).config)
    rows = [item for item in config.items() if re.search(rf"(^|[._])({words})(_[^.]*)?$", item[0].lower())]
    return table(["Settings that bear on this", "Value"], rows[:SETTINGS_SHOWN], "settings") if rows else None
