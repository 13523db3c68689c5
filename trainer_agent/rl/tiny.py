"""A task and a policy small enough for a laptop, with nothing to download: sums, answered lowest digit first."""

import shutil
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from trainer_agent.rl.config import TINY_ACCURACY
from trainer_agent.rl.errors import InputError, TrainerError

VOCABULARY = {token: index for index, token in enumerate([*"0123456789+=", "<end>"])}
PROMPT_TOKENS = len("123+45=")
UNSEEN_PROBLEMS = 7200
MAX_WARM_UP_STEPS = 5000


@cache
def _pairs() -> tuple[np.ndarray, np.ndarray]:
    """Every sum with a three-digit result, split once and for all into training and unseen ones."""
    pairs = np.stack(np.meshgrid(np.arange(100, 900), np.arange(10, 100)), axis=-1).reshape(-1, 2)
    pairs = np.random.default_rng(0).permutation(pairs)
    return pairs[UNSEEN_PROBLEMS:], pairs[:UNSEEN_PROBLEMS]


def _problems(pairs: np.ndarray) -> list[dict[str, Any]]:
    return [{"prompt": f"{a}+{b}=", "answer": str(a + b)[::-1]} for a, b in pairs.tolist()]


def sum_problems(unseen: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Training problems, and up to `unseen` that neither the warm-up nor RL meets."""
    train, held_out = _pairs()
    return _problems(train), _problems(held_out[:unseen])


def ensure_tiny_model(
    path: str | Path, seed: int, on_progress: Callable[[int, float], None] | None = None, target: float = TINY_ACCURACY
) -> None:
    """Train a model with supervision up to the `target` accuracy and save it at `path`, unless one is there.

    `on_progress` gets the step and the accuracy so far. Processes may race: the first to finish wins.
    """
    path = Path(path)
    # Read first, because another process may finish the model between the two checks.
    is_occupied = path.exists() and (path.is_file() or any(path.iterdir()))
    if (path / "config.json").exists():
        return
    if is_occupied:
        raise InputError(f"cannot build the tiny model at {path}: something else is there")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = _warm_up(np.random.default_rng(seed), target, on_progress)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=path.parent, prefix=f"{path.name}."))
    try:
        model.save_pretrained(partial)
        _tokenizer().save_pretrained(partial)
        partial.rename(path)
    except OSError:
        if not (path / "config.json").exists():
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _tokenizer() -> PreTrainedTokenizerFast:
    characters = Tokenizer(models.BPE(VOCABULARY, merges=[]))
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>")


def _model() -> Any:
    settings: dict[str, Any] = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        # Heads of 32, the smallest that vLLM takes on a CPU.
        "num_attention_heads": 2,
        "max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
        "initializer_range": 0.05,
        "bos_token_id": None,
        "eos_token_id": VOCABULARY["<end>"],
    }
    return LlamaForCausalLM(LlamaConfig(**settings))


def _warm_up(rng: np.random.Generator, target: float, on_progress: Callable[[int, float], None] | None) -> Any:
    model = _model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-3, betas=(0.9, 0.98), fused=True)
    train, _ = _pairs()
    # Half of each batch adds 10, 11, 20 or 21. Without these easy ones, some seeds never learn the last digit.
    easy = train[np.isin(train[:, 1], (10, 11, 20, 21))]
    check = _tokens(train[:256])
    for step in range(1, MAX_WARM_UP_STEPS + 1):
        tokens = _tokens(np.concatenate([rng.choice(easy, 32), rng.choice(train, 32)]))
        torch.nn.functional.cross_entropy(_answer_logits(model, tokens).mT, tokens[:, PROMPT_TOKENS:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            with torch.no_grad():
                right = _answer_logits(model, check).argmax(dim=-1) == check[:, PROMPT_TOKENS:]
            accuracy = right.all(dim=1).float().mean().item()
            if on_progress:
                on_progress(step, accuracy)
            if accuracy >= target:
                return model
    raise TrainerError(f"the warm-up did not reach {target:.0%} in {MAX_WARM_UP_STEPS} steps")


def _tokens(pairs: np.ndarray) -> torch.Tensor:
    texts = ([*problem["prompt"], *problem["answer"], "<end>"] for problem in _problems(pairs))
    return torch.tensor([[VOCABULARY[token] for token in text] for text in texts])


def _answer_logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens[:, :-1], use_cache=False).logits[:, PROMPT_TOKENS - 1 :]
