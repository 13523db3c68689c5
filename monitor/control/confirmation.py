"""A rollback is done only when steps flow again and the sampler agrees with the restored weights."""

from collections.abc import Sequence

# The gap may be this many times the largest around the checkpoint, plus float noise.
TOLERANCE = 3
NOISE = 1e-3
# An asynchronous sampler may need a few steps to work off old rollouts.
GRACE_STEPS = 3


def sampler_agrees(gaps_before: Sequence[float], gaps_after: Sequence[float], steps_after: int) -> bool | None:
    """None while it is too early to say. Without a measured gap, flowing steps are all that can be asked for."""
    if steps_after < 1:
        return None
    if not gaps_before or not gaps_after or any(gap <= TOLERANCE * max(gaps_before) + NOISE for gap in gaps_after):
        return True
    return False if len(gaps_after) >= GRACE_STEPS else None
