"""Problems: reading them, holding some out, and turning them into tokens in a repeatable order."""

import json
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from trainer_agent.errors import warn
from trainer_agent.rl.config import Config
from trainer_agent.rl.errors import InputError
from trainer_agent.rl.tiny import sum_problems

# A row of the user's file: the prompt, and whatever else the reward function wants.
type Problem = dict[str, Any]


def read_problems(path: Path, prompt_key: str) -> list[Problem]:
    try:
        rows = _read_parquet(path) if path.suffix.lower() in (".parquet", ".pq") else _read_jsonl(path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8, or name a Parquet file *.parquet") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    if not rows:
        raise InputError(f"{path} holds no prompts")
    for place, row in rows:
        if not isinstance(row, dict):
            raise InputError(f"{path}, {place}: expected one JSON object on each line")
        if prompt_key not in row:
            raise InputError(f"{path}, {place}: no {prompt_key!r} among {', '.join(row)}; see data.prompt_key")
        if not _is_prompt(row[prompt_key]):
            raise InputError(f"{path}, {place}: {prompt_key!r} must be text, or messages with a role and content")
    return [row for _, row in rows]


def _read_jsonl(path: Path) -> list[tuple[str, Any]]:
    rows = []
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    rows.append((f"line {number}", json.loads(line)))
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise InputError(f"{path}, line {number}: expected one JSON object on each line ({reason})") from None
    return rows


def _read_parquet(path: Path) -> list[tuple[str, Any]]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except pyarrow.ArrowInvalid as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from None
    except FileNotFoundError:
        raise InputError(f"{path}: No such file or directory") from None
    return [(f"row {number}", row) for number, row in enumerate(table.to_pylist(), 1)]


def _is_prompt(prompt: Any) -> bool:
    if isinstance(prompt, list):
        return bool(prompt) and all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in prompt)
    return isinstance(prompt, str) and bool(prompt.strip())


class Data:
    """Training and evaluation problems that share no prompt, and the tokenizer that goes with them."""

    def __init__(self, config: Config) -> None:
        self._config = config
        options = {"trust_remote_code": config.model.trust_remote_code}
        if config.model.path.startswith((".", "/")) and not Path(config.model.path).is_dir():
            raise InputError(f"cannot load model.path {config.model.path!r}: there is no such folder")
        try:
            model = AutoConfig.from_pretrained(config.model.path, **options).get_text_config()
            self.tokenizer: Any = AutoTokenizer.from_pretrained(config.model.path, **options)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load model.path {config.model.path!r}: {error}") from None
        self.stop_tokens = self._stop_tokens(model)
        longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens
        if longest > (limit := getattr(model, "max_position_embeddings", None) or longest):
            raise InputError(f"data.max_prompt_tokens + rollout.max_new_tokens is {longest}; the model allows {limit}")
        self.train, self.eval = self._split() if config.data.train else sum_problems(config.evaluation.problems)
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def take(self, position: int, count: int) -> list[Problem]:
        """Training problems from `position` on. Each pass over them has an order of its own."""
        places = (divmod(index, len(self.train)) for index in range(position, position + count))
        return [self.train[self._order(epoch)[index]] for epoch, index in places]

    def encode(self, problems: list[Problem]) -> list[list[int]]:
        texts = [self._render(problem[self._config.data.prompt_key]) for problem in problems]
        # A chat template writes its own special tokens.
        return [self.tokenizer.encode(text, add_special_tokens=not templated) for text, templated in texts]

    def decode(self, responses: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(responses, skip_special_tokens=True)

    def _render(self, prompt: str | list[dict[str, Any]]) -> tuple[str, bool]:
        data = self._config.data
        if isinstance(prompt, str):
            if not (data.chat_template and self.tokenizer.chat_template):
                return "\n\n".join(filter(None, [data.system_prompt, prompt])), False
            prompt = [{"role": "user", "content": prompt}]
        if data.system_prompt and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": data.system_prompt}, *prompt]
        if not self.tokenizer.chat_template:
            raise InputError(f"the prompts are messages, but {self._config.model.path} has no chat template")
        try:
            arguments = data.template_arguments | {"tokenize": False, "add_generation_prompt": True}
            return self.tokenizer.apply_chat_template(prompt, **arguments), True
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses {str(prompt)[:200]}: {error}") from None

    def _split(self) -> tuple[list[Problem], list[Problem]]:
        data, wanted = self._config.data, self._config.evaluation.problems
        assert data.train
        train = self._read(data.train)
        if data.eval:
            unseen = self._read(data.eval)[:wanted]
        else:
            # By hash, so that the same ones are held out whatever the seed or the file's order.
            unseen = sorted(train, key=lambda problem: sha256(self._identity(problem).encode()).digest())
            unseen = unseen[: min(wanted, max(1, len(train) // 10))]
        held_out = set(map(self._identity, unseen))
        kept = [problem for problem in train if self._identity(problem) not in held_out]
        if not kept:
            raise InputError(f"{data.train} has no prompts left once those for evaluation are held out")
        if data.eval and len(kept) < len(train):
            warn(f"left out {len(train) - len(kept)} training prompts that are also in {data.eval}")
        return kept, unseen

    def _read(self, path: Path) -> list[Problem]:
        limit = self._config.data.max_prompt_tokens
        problems = read_problems(path, self._config.data.prompt_key)
        kept = [problem for problem in problems if 0 < len(self.encode([problem])[0]) <= limit]
        if not kept:
            raise InputError(f"every prompt in {path} is longer than data.max_prompt_tokens = {limit}")
        if len(kept) < len(problems):
            warn(f"left out {len(problems) - len(kept)} prompts of {path} that are longer than {limit} tokens")
        return kept

    def _identity(self, problem: Problem) -> str:
        return json.dumps(problem[self._config.data.prompt_key], sort_keys=True, default=str)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self._config.seed, epoch]).permutation(len(self.train))

    def _stop_tokens(self, model: Any) -> tuple[int, ...]:
        try:
            generation = GenerationConfig.from_pretrained(self._config.model.path)
        except OSError:
            generation = model
        ends = [self.tokenizer.eos_token_id, getattr(generation, "eos_token_id", None)]
        return tuple(sorted({int(token) for end in ends if end is not None for token in np.ravel(end)}))
