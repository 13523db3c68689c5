"""The rule engine: samples in, incidents out. It has no clock, and only loading a rules file or a runbook does I/O."""

from monitor.rules.band import baseline_band
from monitor.rules.config import RulesError, RuleSet
from monitor.rules.coverage import Coverage
from monitor.rules.engine import Engine
from monitor.rules.keys import signal_for
from monitor.rules.loading import load_rules
from monitor.rules.runbook import runbook_path, runbook_text
from monitor.rules.types import Event, Evidence, Incident, Sample

__all__ = [
    "Coverage",
    "Engine",
    "Event",
    "Evidence",
    "Incident",
    "RuleSet",
    "RulesError",
    "Sample",
    "baseline_band",
    "load_rules",
    "runbook_path",
    "runbook_text",
    "signal_for",
]
