"""Sampling with a vLLM engine."""

import os
from typing import Any

from trainer_agent.rl.config import Config
from trainer_agent.rl.environment import LOOPBACK, NO_TELEMETRY
from trainer_agent.rl.errors import SyncError
from trainer_agent.rl.sampling import Request, Response, Sampling, sampler_dtype
from trainer_agent.rl.weights import resolve_transfer

HOST_BACKEND = "steadyrun_host"


class VllmSampler:
    def __init__(self, config: Config, device: str) -> None:
        # An engine never spans machines. It runs in this process, so tensors reach it without another copy.
        os.environ.update(NO_TELEMETRY | LOOPBACK | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        if device == "cpu":
            os.environ.update(VLLM_TARGET_DEVICE="cpu", TORCHDYNAMO_DISABLE="1")
        from vllm import LLM

        self._llm = LLM(config.model.path, **engine_arguments(config, device))
        self._raw_logprobs = False

    def generate(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        from vllm import SamplingParams

        if sampling.raw_logprobs != self._raw_logprobs:
            self._raw_logprobs = sampling.raw_logprobs
            self._llm.collective_rpc("steadyrun_report_raw_logprobs", args=(sampling.raw_logprobs,))
        shared: dict[str, Any] = {
            "temperature": sampling.temperature,
            "max_tokens": sampling.max_new_tokens,
            "stop_token_ids": list(sampling.stop_tokens),
            "logprobs": 0,
            "flat_logprobs": True,
            "detokenize": False,
        }
        outputs = self._llm.generate(
            [{"prompt_token_ids": request.prompt} for request in requests],
            [SamplingParams(seed=request.seed, **shared) for request in requests],
            use_tqdm=False,
        )
        return [_response(output.outputs[0]) for output in outputs]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._llm.init_weight_transfer_engine({"init_info": init_info})

    def shutdown_weight_transfer_engine(self) -> None:
        self._llm.shutdown_weight_transfer_engine()

    def start_weight_update(self) -> None:
        self._llm.start_weight_update()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._llm.update_weights({"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._llm.finish_weight_update()
        # Cached prefixes were computed by the weights that have just gone.
        if not self._llm.reset_prefix_cache():
            raise SyncError("vLLM could not reset its prefix cache after a weight update")

    def set_weight_version(self, version: str) -> None:
        self._llm.update_weight_version(version)

    def weight_version(self) -> str:
        return self._llm.get_weight_version()

    def checksum(self) -> int:
        # A parameter with one checksum on all tensor-parallel workers is replicated, and counts once.
        by_parameter = zip(*self._llm.collective_rpc("steadyrun_checksums"), strict=True)
        return sum(sum(set(shards)) for shards in by_parameter) % 2**64

    def quantise(self, bits: float) -> None:
        self._llm.collective_rpc("steadyrun_quantise", args=(bits,))

    def sleep(self) -> None:
        self._llm.sleep(level=1)

    def wake(self) -> None:
        if self._llm.llm_engine.is_sleeping():
            self._llm.wake_up()


def engine_arguments(config: Config, device: str) -> dict[str, Any]:
    transfer = resolve_transfer(config, device)
    arguments: dict[str, Any] = {
        "max_model_len": config.data.max_prompt_tokens + config.rollout.max_new_tokens,
        # Beside a trainer rank, the engine leaves room for its weights and optimizer.
        "gpu_memory_utilization": 0.4 if config.cluster.colocate or config.cluster.ray is None else 0.9,
        "seed": config.seed % 2**32,
        "use_tqdm_on_load": False,
    }
    if device == "cpu":
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.2}
    if config.sampler.tensor_parallel > 1:
        arguments["distributed_executor_backend"] = "mp"
    arguments |= config.sampler.vllm
    if config.model.fp32_head:
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
    return arguments | {
        "dtype": str(sampler_dtype(config, device)).removeprefix("torch."),
        "tensor_parallel_size": config.sampler.tensor_parallel,
        "trust_remote_code": config.model.trust_remote_code,
        "enable_sleep_mode": config.cluster.colocate and device == "cuda",
        "skip_tokenizer_init": True,
        # The trainer's logprobs are taken after the temperature, and from the whole distribution.
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "weight_transfer_config": {"backend": HOST_BACKEND if transfer == "host" else transfer},
        "worker_extension_cls": "trainer_agent.rl.vllm_transfer.WorkerExtension",
    }


def _response(output: Any) -> Response:
    # Each position's entries start with the sampled token's.
    logprobs = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
    return Response(list(output.token_ids), logprobs)
