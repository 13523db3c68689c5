"""A real policy-gradient step of SmolLM2-135M in float32 with AdamW, in parts that can be timed."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

# SmolLM2-135M's shape. The weights are random: their values do not affect the time, and nothing is downloaded.
CONFIG = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


class Training:
    def __init__(self, sequences: int = 2, width: int = 128) -> None:
        torch.manual_seed(0)
        # Then a step's time is CPU time, like that of the agent's threads, and a busy machine cannot stall a barrier.
        torch.set_num_threads(1)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = LlamaForCausalLM(CONFIG).to(self.device).train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self._shape = (sequences, width)

    def backward(self) -> dict[str, torch.Tensor]:
        """Fresh gradients from a random batch, and what a trainer knows of that batch."""
        sequences, width = self._shape
        self.optimizer.zero_grad()
        with torch.device(self.device):
            ids = torch.randint(self.model.config.vocab_size, (sequences, width + 1))
            mask = torch.arange(width) < torch.randint(width // 2, width + 1, (sequences, 1))
            rewards = torch.randperm(sequences).float()
        logits = self.model(ids[:, :-1], use_cache=False).logits
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        old, advantages = logprobs.detach(), rewards - rewards.mean()
        loss = -((logprobs - old).exp() * advantages[:, None])[mask].mean()
        loss.backward()
        batch = {"ids": ids[:, 1:], "mask": mask, "rewards": rewards, "advantages": advantages, "loss": loss}
        return batch | {"logprobs": logprobs, "old": old, "sampler": old + 0.01 * torch.randn_like(old)}

    def update(self) -> None:
        self.backward()
        self.optimizer.step()

    def fingerprint(self) -> list[int]:
        moments = [each for state in self.optimizer.state.values() for each in state.values()]
        tensors = [*self.model.parameters(), *moments]
        return [int(each.detach().view(torch.int32).sum(dtype=torch.int32)) for each in tensors]

    def finish(self) -> None:
        """Wait for the device, so that a clock covers its work."""
        if self.device == "cuda":
            torch.cuda.synchronize()
