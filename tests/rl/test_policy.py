import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trainer_agent.rl.batches import Episode, MicroBatch
from trainer_agent.rl.config import ModelConfig
from trainer_agent.rl.policy import Policy
from trainer_agent.rl.sampling import Request, Sampling, decode
from trainer_agent.rl.weights import checksum

CPU = torch.device("cpu")
SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 1}
ARCHITECTURES = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"eos_token_id": 1, "bos_token_id": 1},
    "gemma2": GROUPED | {"final_logit_softcapping": 2.0},
    "granite": GROUPED | {"logits_scaling": 4.0},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 32},
}


def load(tmp_path, architecture="llama", dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SMALL, **ARCHITECTURES[architecture])
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    return Policy(ModelConfig(path=str(tmp_path), **options), dtype)


def sample(policy, temperature=0.7):
    requests = [Request(list(range(3, 4 + seed % 5)), seed) for seed in range(8)]
    responses = decode(policy, requests, Sampling(12, (1, 5, 9, 20), temperature), CPU)
    return [Episode(q.prompt, r.tokens, r.logprobs, 1.0) for q, r in zip(requests, responses, strict=True)]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sampler_chunks_and_the_plain_model_agree(tmp_path, architecture):
    policy = load(tmp_path, architecture, logprob_chunk=7)
    episodes = sample(policy)
    plain = []
    for episode in episodes:
        logits = policy.lm(torch.tensor([episode.prompt + episode.response])).logits[0, len(episode.prompt) - 1 : -1]
        plain.append((logits / 0.7).log_softmax(-1)[range(len(logits)), episode.response])
    plain_gradients = torch.autograd.grad(torch.cat(plain).sum(), list(policy.parameters()))

    policy.checkpoint_activations()
    batch = MicroBatch.pad(episodes, CPU)
    logprobs, _ = policy(batch, 0.7)
    assert len(policy.layers()) == 2
    torch.testing.assert_close(logprobs[batch.mask], torch.cat(plain), atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs, batch.sampler_logprobs, atol=1e-4, rtol=0)
    gradients = torch.autograd.grad(logprobs.sum(), list(policy.parameters()))
    torch.testing.assert_close(gradients, plain_gradients, atol=2e-3, rtol=1e-3)


def test_no_logits_are_kept_for_the_backward_pass(tmp_path):
    def kept_logits(chunk):
        policy = load(tmp_path, logprob_chunk=chunk)
        batch, shapes = MicroBatch.pad(sample(policy), CPU), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
            policy(batch)
        return [shape for shape in shapes if shape[-1:] == (SMALL["vocab_size"],)]

    assert kept_logits(1000)
    assert not kept_logits(7)


def test_fp32_head(tmp_path):
    tokens = torch.tensor([[3, 4]])
    assert load(tmp_path, dtype=torch.bfloat16)(input_ids=tokens)[0].dtype == torch.bfloat16
    assert load(tmp_path, dtype=torch.bfloat16, fp32_head=True)(input_ids=tokens)[0].dtype == torch.float32


def test_samples_follow_the_distribution_whatever_the_batch(tmp_path):
    policy = load(tmp_path)
    requests = [Request([3, 4], seed) for seed in range(4000)]
    responses = decode(policy, requests, Sampling(1, (), 1.0), CPU)
    counts = torch.bincount(torch.tensor([response.tokens[0] for response in responses]), minlength=50)
    torch.testing.assert_close(
        counts / 4000, policy(input_ids=torch.tensor([[3, 4]]))[0][0].softmax(-1), atol=0.02, rtol=0
    )
    alone = decode(policy, requests[7:27], Sampling(1, (), 1.0), CPU)
    assert [response.tokens for response in alone] == [response.tokens for response in responses[7:27]]


def test_checksum_survives_fusing_and_padding_but_no_changed_bit():
    a, b = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert checksum([a, b]) == checksum([torch.cat([b.T, a, torch.zeros(1, 4)])])
    changed = a.clone()
    changed.view(torch.int16)[0, :2] += torch.tensor([1, -1], dtype=torch.int16)
    assert checksum([changed, b]) != checksum([a, b])
