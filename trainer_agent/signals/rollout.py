"""The per-token inputs of a rollout: its lengths and, with both logprobs, its mismatch."""

from collections.abc import Callable
from typing import Any

from trainer_agent.signals import mismatch, tokens
from trainer_agent.signals.observations import Tally


def observe(
    sampler_logprobs: Any, old_logprobs: Any, mask: Any, token_ids: Any
) -> tuple[int, dict[str, Callable[[], Tally]]]:
    """The number of sequences, and readers by kind."""
    given = tokens.matrices(
        sampler_logprobs=sampler_logprobs, old_logprobs=old_logprobs, mask=mask, token_ids=token_ids
    )
    sampler, old, mask, token_ids = given
    sequences, width = next(tensor.shape for tensor in given if tensor is not None)
    if not sequences * width:
        return sequences, {"lengths": Tally}
    if sampler is not None and old is not None:
        read_mismatch, read_lengths = mismatch.observe(sampler, old, mask, token_ids)
        return sequences, {"mismatch": read_mismatch, "lengths": lambda: _lengths(read_lengths())}
    if mask is None:
        return sequences, {"lengths": lambda: _lengths([width] * sequences)}
    download = tokens.Download(mask.count_nonzero(1))
    return sequences, {"lengths": lambda: _lengths(download.wait()[0].tolist())}


def _lengths(lengths: list[float]) -> Tally:
    # Rows that are masked whole only pad the batch.
    return Tally(int(sum(lengths)), {"sequences": sum(map(bool, lengths))})
