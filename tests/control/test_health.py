import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.control.confirmation import sampler_agrees
from monitor.control.health import judge
from monitor.control.retention import reasons_to_keep
from monitor.store.runs import lineage
from monitor.store.tables import Attempt, Checkpoint, Incident


def attempt(step, name="a", parent=None, branch=-1, checkpoint=None):
    return Attempt(id=name, step=step, parent_id=parent, branch_step=branch, checkpoint_id=checkpoint)


def checkpoint(step, **fields):
    usual = {"attempt_id": "a", "kind": "periodic" if step else "start", "finite": True, "keep": True, "time": step}
    return Checkpoint(id=str(step), step=step, **usual | fields)


def incident(severity, onset, resolved=None, **fields):
    usual = {
        "attempt_id": "a",
        "cause": "optimization",
        "status": "resolved" if resolved else "open",
        "step": onset + 3,
    }
    return Incident(severity=severity, onset_step=onset, resolved_step=resolved, **usual | fields)


def healths(attempts, incidents, steps=(0, 10, 20, 30)):
    verdicts = judge([checkpoint(step) for step in steps], {each.id: each for each in attempts}, incidents)
    return "".join(health[0] for health in verdicts.values())


@pytest.mark.parametrize(
    ("step", "incidents", "expected"),
    [
        (4, [], "pppp"),
        (34, [], "hhhp"),
        (35, [], "hhhh"),
        (99, [incident("critical", 20)], "hhtt"),
        # Too close to the onset to be trusted, though not known to be bad.
        (99, [incident("critical", 21)], "hhpt"),
        (99, [incident("critical", 23, step=40)], "hhpt"),
        (99, [incident("critical", 23)], "hhht"),
        (99, [incident("critical", 26, step=90)], "hhht"),
        (99, [incident("critical", 9, resolved=22)], "htth"),
        (99, [incident("critical", 1)], "pttt"),
        (99, [incident("critical", 1, step=40)], "httt"),
        (99, [incident("critical", 1, cause="stalled"), incident("critical", 1, dismissed=True)], "hhhh"),
        (60, [incident("warning", 18)], "hhpp"),
        (75, [incident("warning", 18)], "hhhp"),
        (37, [incident("warning", 18, resolved=32)], "hhhh"),
        (36, [incident("warning", 18, resolved=32)], "hhpp"),
    ],
)
def test_health_is_earned_and_lost(step, incidents, expected):
    assert healths([attempt(step)], incidents) == expected


def test_a_later_attempt_taints_only_what_it_inherited():
    attempts = [attempt(40), attempt(50, "b", "a", 20, "20")]
    assert healths(attempts, [incident("critical", 18, attempt_id="b")]) == "hhth"


def test_an_attempt_that_starts_from_a_checkpoint_can_vouch_for_it():
    assert healths([attempt(31), attempt(36, "b", "a", 30, "30")], []) == "hhhh"


@given(st.integers(1, 25), st.integers(20, 150))
def test_retention_stays_small_and_any_onset_costs_little_more_than_its_age(every, count):
    kept = []
    for step in range(0, every * count, every):
        kept.append(checkpoint(step))
        attempts = {"a": attempt(step)}
        verdicts = judge(kept, attempts, [])
        for each in kept:
            each.health = verdicts[each.id]
        reasons = reasons_to_keep(kept, lineage(attempts, "a"), [], ())
        kept = [each for each in kept if each.id in reasons]
    assert len(kept) <= 18
    for onset in range(1, step):
        before = max(each.step for each in kept if each.step < onset)
        assert step - before <= 2 * (step - onset) + every


def test_pins_targets_and_open_warnings_hold_checkpoints_that_would_go():
    def kept(incidents=(), targets=(), pinned=None):
        everything = [checkpoint(step, health="healthy", pinned=step == pinned) for step in range(0, 1000, 10)]
        return reasons_to_keep(everything, lineage({"a": attempt(1000)}, "a"), incidents, targets)

    assert "120" not in kept()
    assert "120" in kept(pinned=120)
    assert "120" in kept(targets=["120"])
    assert "120" in kept([incident("warning", 127)])
    assert "120" not in kept([incident("warning", 127, resolved=200)])


@pytest.mark.parametrize(
    ("after", "steps", "expected"),
    [([], 0, None), ([], 1, True), ([0.02], 1, True), ([0.5], 1, None), ([0.5, 0.02], 2, True), ([0.5] * 3, 3, False)],
)
def test_a_rollback_needs_the_sampler_to_agree(after, steps, expected):
    assert sampler_agrees([0.01, 0.012], after, steps) is expected
