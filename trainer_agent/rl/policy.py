"""A causal language model as a policy: loading, sharding, and logprobs that never need all the logits at once."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

from trainer_agent.errors import warn
from trainer_agent.rl.batches import MicroBatch
from trainer_agent.rl.config import ModelConfig, Precision


def resolve_dtype(precision: Precision, device: str) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if device == "cuda" else torch.float32
    return getattr(torch, precision)


class Policy(nn.Module):
    """Dropout stays off: it would make the policy ratio noisy."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype | str) -> None:
        super().__init__()
        self.config = config
        self.lm: Any = AutoModelForCausalLM.from_pretrained(
            config.path, dtype=dtype, trust_remote_code=config.trust_remote_code
        )
        self.eval()
        if config.fp32_head:
            head = self.lm.get_output_embeddings()
            head.forward = partial(_linear_in_float32, head)
        self._softcap = getattr(self.lm.config, "final_logit_softcapping", None)
        self._scale = getattr(self.lm.config, "logit_scale", 1) or 1
        self._scale /= getattr(self.lm.config, "logits_scaling", 1)
        self._head_is_known = self._check_head()
        # Models with their own code (`trust_remote_code`) still use the deprecated name.
        accepts_cache = "cache" in inspect.signature(self.lm.forward).parameters
        self._cache_argument = "cache" if accepts_cache else "past_key_values"

    def layers(self) -> list[nn.Module]:
        return [module for module in self.lm.modules() if type(module).__name__ in (self.lm._no_split_modules or ())]

    def checkpoint_activations(self) -> None:
        # Transformers' own switch works only in training mode, which would turn dropout on.
        for layer in self.layers():
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def shard(self, mesh: Any, dtype: torch.dtype) -> None:
        """Keep float32 shards and compute in `dtype`. Layers move to the device one at a time."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in [*self.layers(), self]:
            fully_shard(module.float(), mesh=mesh, mp_policy=precision)

    def forward(
        self, batch: MicroBatch | None = None, temperature: float = 1.0, cache: Any = None, **decoding: Any
    ) -> Any:
        """Logprobs of a batch's responses and their summed entropy; without a batch, one step of decoding.

        Both go through `forward` because that is where FSDP gathers the embeddings and the head.
        """
        if batch is None:
            output = self.lm(**decoding, **{self._cache_argument: cache}, use_cache=True, logits_to_keep=1)
            return output.logits[:, -1], output[self._cache_argument]

        # With padding on the right, causal attention needs no mask.
        if self._head_is_known:
            states = self.lm.base_model(input_ids=batch.tokens, use_cache=False).last_hidden_state
        else:
            states = self.lm(input_ids=batch.tokens, use_cache=False).logits
        rows, columns = batch.mask.nonzero(as_tuple=True)
        states = states[rows, batch.prompt_lengths[rows] - 1 + columns]
        size = self.config.logprob_chunk
        # Recomputing each chunk in the backward pass is what keeps its logits from staying in memory.
        score: Any = partial(checkpoint, self._score, use_reentrant=False) if len(states) > size else self._score
        chunks = zip(states.split(size), batch.responses[rows, columns].split(size), strict=True)
        logprobs, entropies = zip(*(score(*chunk, temperature) for chunk in chunks), strict=True)
        padded = torch.zeros_like(batch.sampler_logprobs).index_put((rows, columns), torch.cat(logprobs))
        return padded, sum(entropies)

    def _score(self, states: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        logits = self._logits(states) if self._head_is_known else states
        logprobs = (logits.float() / temperature).log_softmax(dim=-1)
        entropy = torch.special.entr(logprobs.detach().exp()).sum()
        return logprobs.gather(1, tokens[:, None]).squeeze(1), entropy

    def _logits(self, states: Tensor) -> Tensor:
        logits = self.lm.get_output_embeddings()(states)
        if self._scale != 1:
            logits = logits * self._scale
        return (logits / self._softcap).tanh() * self._softcap if self._softcap else logits

    @torch.no_grad()
    def _check_head(self) -> bool:
        """Whether `_logits` is all that this architecture does between its last hidden state and its logits."""
        outputs: list[Any] = []
        with self.lm.base_model.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
            logits = self.lm(input_ids=torch.tensor([[1, 2]]), use_cache=False).logits
        try:
            known = torch.allclose(self._logits(outputs[0].last_hidden_state).float(), logits.float())
        except (IndexError, AttributeError, RuntimeError):
            known = False
        if not known:
            warn(f"{type(self.lm).__name__} has a head of its own, so its logits are computed whole")
        return known


def _linear_in_float32(layer: nn.Linear, states: Tensor) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):
        bias = None if layer.bias is None else layer.bias.float()
        return nn.functional.linear(states.float(), layer.weight.float(), bias)
