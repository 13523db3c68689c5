"""What users can set: their own rules, the built-in rules' modes, key names and stall limits, for all runs or some."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trainer_agent.protocol import Cause, Name, OnCritical, Severity, Signal

BuiltinRule = Literal[
    "non_finite",
    "non_finite_metric",
    "grad_spike",
    "grad_rise",
    "clip_frequency",
    "learning_rate_rise",
    "ratio_tails",
    "ratio_clipping",
    "policy_kl",
    "mismatch_rise",
    "prob_error_rise",
    "mismatch_spike",
    "mismatch_from_start",
    "logprobs_shifted",
    "logprob_placeholders",
    "sampler_lag",
    "reward_drop",
    "eval_drop",
    "loss_rise",
    "entropy_rise",
    "entropy_fall",
    "length_rise",
    "length_fall",
    "truncation_rise",
    "no_signal",
    "stall",
]
MAX_RULES = 100


class RulesError(ValueError):
    """Rules that cannot be used. The message lists every problem."""


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class UserRule(_Strict):
    series: Name = Field(description="A key as logged, or a signal's name.")
    kind: Literal["threshold", "spike", "drift"] = "threshold"
    above: float | None = Field(None, description="Threshold: fires on values above this.")
    below: float | None = Field(None, description="Threshold: fires on values below this.")
    factor: float | None = Field(None, gt=1, description="Spike or drift of a positive series: times its baseline.")
    by: float | None = Field(None, gt=0, description="Spike or drift: distance from the baseline.")
    direction: Literal["up", "down"] = "up"
    for_steps: int | None = Field(None, ge=1, le=10_000, description="Logged steps in a row; 1, or 8 for a drift.")
    severity: Severity = "warning"
    action: OnCritical | None = Field(None, description="In place of the run's `on_critical`.")
    cause: Cause = "unknown"
    message: str = Field("", max_length=500, pattern=r"^[^\x00]*$", description="Shown as the incident's advice.")
    enabled: bool = True

    @model_validator(mode="after")
    def _fields_fit_the_kind(self) -> Self:
        problems = []
        if self.kind == "threshold":
            if self.above is None and self.below is None:
                problems.append("a threshold needs `above` or `below`")
            if self.above is not None and self.below is not None and self.below > self.above:
                problems.append("`below` is greater than `above`, so every value would fire")
            if self.factor or self.by or self.direction == "down":
                problems.append("`factor`, `by` and `direction` belong to kind 'spike' or 'drift'")
        else:
            if (self.factor is None) == (self.by is None):
                problems.append(f"a {self.kind} needs exactly one of `factor` and `by`")
            if self.above is not None or self.below is not None:
                problems.append("`above` and `below` belong to kind 'threshold'")
        if self.action in ("pause", "recover") and self.severity != "critical":
            problems.append(f"action '{self.action}' needs severity 'critical': a warning never interrupts a run")
        if problems:
            raise ValueError("; ".join(problems))
        return self


class Stall(_Strict):
    """The least waits; slow steps lengthen them."""

    warning_seconds: float = Field(default=120, gt=0)
    critical_seconds: float = Field(default=1800, gt=0)


class RuleSet(_Strict):
    builtin: dict[BuiltinRule, Literal["on", "warning", "off"]] = {}
    rules: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,49}$")], UserRule] = Field(
        default={}, max_length=MAX_RULES
    )
    keys: dict[Name, Signal] = {}
    stall: Stall = Stall()
    # By run name pattern, in order: any of the sections above.
    runs: dict[Name, dict[str, Any]] = {}

    @classmethod
    def parse(cls, settings: dict[str, Any]) -> "RuleSet":
        """Validate `settings`, and each per-run section as it would apply. Raises RulesError."""
        problems = _problems(settings)
        sections = settings.get("runs")
        shared = {name: value for name, value in settings.items() if name != "runs"}
        for pattern, section in sections.items() if isinstance(sections, dict) else ():
            if isinstance(section, dict):
                own = [problem for problem in _override_problems(shared, section) if problem not in problems]
                problems += [f'runs."{pattern}".{problem}' for problem in own]
        _refuse(problems)
        return cls.model_validate(settings)

    def for_run(self, name: str, overrides: dict[str, Any] | None = None) -> "RuleSet":
        """The rules of one run: these, then each section whose pattern matches `name`, then `overrides`."""
        settings = self.model_dump(exclude={"runs"}, exclude_unset=True)
        matching = [section for pattern, section in self.runs.items() if fnmatchcase(name, pattern)]
        for section in [*matching, overrides or {}]:
            _refuse(_override_problems(settings, section))
            settings = _merged(settings, section)
        return RuleSet.model_validate(settings)

    def with_keys(self, mapping: dict[str, str]) -> "RuleSet":
        """These rules, with more logged keys mapped to signals."""
        return RuleSet.parse(_merged(self.model_dump(exclude_unset=True), {"keys": mapping}))


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if both_tables else value
    return merged


def _override_problems(base: dict[str, Any], section: dict[str, Any]) -> list[str]:
    return ["runs: overrides cannot be nested"] if "runs" in section else _problems(_merged(base, section))


def _problems(settings: dict[str, Any]) -> list[str]:
    try:
        RuleSet.model_validate(settings)
    except ValidationError as error:
        return [
            ".".join(str(part) for part in problem["loc"] if part != "[key]")
            + ": "
            + (
                "unknown field"
                if problem["type"] == "extra_forbidden"
                else problem["msg"].removeprefix("Value error, ")
            )
            for problem in error.errors()
        ]
    return []


def _refuse(problems: list[str]) -> None:
    if problems:
        raise RulesError("invalid rules:\n" + "\n".join(f"  {problem}" for problem in problems))
