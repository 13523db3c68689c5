"""Score the default rules on labelled runs: as they are, resampled, and with each repository left out of tuning.

usage: python benchmarks/detection.py CORPUS [--leave-out]

CORPUS holds `runs/ID.jsonl.gz`, one JSON object per logged step, and `index.json`, a list with each run's `id`,
`source`, `repo`, `label` (healthy, failed, faulty or unclear), `onset_step` and `damage_step`, and for a planted fault
its `cause` and `harmless_until`. docs/rules.md defines the figures.
"""

import argparse
import gzip
import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from math import log
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import Any
from unittest.mock import patch

from monitor.rules import Engine, Sample, harm, shifts, signal_for
from trainer_agent.protocol import Signal

type Label = dict[str, Any]
type Answers = dict[str, bool]

SAMPLER_CAUSES = ("sampler_stale", "sampler_numerics", "logprobs_misaligned")
# The limits that decide what is critical: looser than the default, the default, and stricter.
GRID: dict[tuple[ModuleType, str], list[Any]] = {
    (harm, "REWARD_ALONE"): [((0.5, 8), (0.35, 16)), harm.REWARD_ALONE, ((0.75, 12), (0.55, 24))],
    (harm, "REWARD_CORROBORATED"): [((0.6, 4), (0.2, 8)), harm.REWARD_CORROBORATED, ((0.9, 6), (0.35, 12))],
    (harm, "LOSS_HARM"): [0.05, harm.LOSS_HARM, 0.12],
    (shifts, "GRAD_EXPLOSION"): [log(10), shifts.GRAD_EXPLOSION, log(100)],
}


def load(corpus: Path) -> Iterator[tuple[Label, list[Sample]]]:
    for label in json.loads((corpus / "index.json").read_text()):
        if label["label"] != "unclear":
            with gzip.open(corpus / "runs" / f"{label['id']}.jsonl.gz", "rt") as lines:
                rows = map(json.loads, lines)
                yield (
                    label,
                    [Sample(row["step"], {k: [float(v)] for k, v in row.items() if signal_for(k)}) for row in rows],
                )


def answer(label: Label, samples: list[Sample]) -> Answers:
    """Whether the rules met each figure that applies to this run."""
    engine, steps = Engine(), [sample.step for sample in samples]
    raised = [e.incident for sample in samples for e in engine.feed(sample) if e.kind in ("opened", "escalated")]
    stops = [incident for incident in raised if incident.severity == "critical"]
    if label["label"] == "healthy":
        return {"false stops": bool(stops), "warned": bool(raised)}

    answers, cause = {}, label.get("cause")
    onset = bisect_left(steps, label["onset_step"])
    # A planted onset is exact; one read from a plot is not.
    doubt = 0 if cause else max(15, onset // 10)
    if label["label"] == "failed":
        damage = bisect_left(steps, label["damage_step"])
        window = range(onset - doubt, damage + max(15, damage // 10) + 1)
        answers["caught"] = bool(stops) and bisect_left(steps, stops[0].step) in window
        if answers["caught"]:
            latest = bisect_left(steps, label["harmless_until" if "harmless_until" in label else "damage_step"])
            answers["clean target"] = onset - (2 * doubt or 10) <= bisect_left(steps, stops[0].onset_step) <= latest
    if cause:
        later = [incident for incident in [*stops, *raised] if incident.step >= label["onset_step"]]
        answers["right cause"] = bool(later) and later[0].cause == cause
        if cause in SAMPLER_CAUSES:
            soon = [incident for incident in later if bisect_left(steps, incident.step) <= onset + 20]
            answers["noticed"] = any(incident.cause in SAMPLER_CAUSES for incident in soon)
    return answers


def resampled(samples: list[Sample]) -> Iterator[list[Sample]]:
    """The same run as other trainers might have logged it: less often, averaged, after a resume, or in part."""
    yield from (samples[::every] for every in (2, 3, 5, 10) if len(samples) >= 30 * every)
    for size in (4, 10):
        if len(samples) >= 30 * size:
            yield [_averaged(samples[first : first + size]) for first in range(0, len(samples), size)]
    yield from (samples[len(samples) * tenths // 10 :] for tenths in (1, 3, 6))
    for keep in (True, False):
        outcome = {
            key for sample in samples for key in sample.values if signal_for(key) in (Signal.REWARD, Signal.LOSS)
        }
        yield [Sample(s.step, {k: v for k, v in s.values.items() if (k in outcome) == keep}) for s in samples]


def _averaged(samples: list[Sample]) -> Sample:
    keys = {key for sample in samples for key in sample.values}
    return Sample(
        samples[-1].step, {key: [fmean(s.values[key][0] for s in samples if key in s.values)] for key in keys}
    )


def left_out(runs: list[tuple[Label, list[Sample]]]) -> list[Answers]:
    """Each repository's answers under the limits that do best on the others; a false stop counts as three misses."""
    tables = []
    for values in product(*GRID.values()):
        patches = [patch.object(module, name, value) for (module, name), value in zip(GRID, values, strict=True)]
        for item in patches:
            item.start()
        tables.append([answer(label, samples) for label, samples in runs])
        patch.stopall()
    answers = []
    for repo in sorted({label["repo"] for label, _ in runs}):
        own = [label["repo"] == repo for label, _ in runs]
        others = [[answers for answers, mine in zip(table, own, strict=True) if not mine] for table in tables]
        costs = [sum(3 * a.get("false stops", 0) + (not a.get("caught", True)) for a in table) for table in others]
        # The loosest of equally good limits, which is the choice most likely to stop a run that it has not seen.
        answers += [a for a, mine in zip(tables[costs.index(min(costs))], own, strict=True) if mine]
    return answers


def report(title: str, answers: list[Answers]) -> None:
    figures = defaultdict(list)
    for name, value in (item for run in answers for item in run.items()):
        figures[name].append(value)
    print(f"{title}:", ", ".join(f"{name} {sum(values)}/{len(values)}" for name, values in sorted(figures.items())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--leave-out", action="store_true", help="also leave each repository out; takes minutes")
    arguments = parser.parse_args()
    runs = list(load(arguments.corpus))
    for source in sorted({label["source"] for label, _ in runs}):
        own = [run for run in runs if run[0]["source"] == source]
        report(source, [answer(*run) for run in own])
        healthy = [run for run in own if run[0]["label"] == "healthy"]
        report(f"{source}, resampled", [answer(label, part) for label, whole in healthy for part in resampled(whole)])
    if arguments.leave_out:
        report("public, left out", left_out([run for run in runs if run[0].get("repo")]))


if __name__ == "__main__":
    main()
