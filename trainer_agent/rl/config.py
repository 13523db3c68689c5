"""The trainer's settings. Importing this needs no torch, so a mistake in a file is reported at once."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from trainer_agent.protocol import Name, OnCritical

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
# No shell has seen a path in a TOML file.
UserPath = Annotated[Path, AfterValidator(lambda path: Path(expanduser(path)))]
Precision = Literal["auto", "float32", "bfloat16"]
FaultKind = Literal[
    "stale-sampler",
    "partial-sync",
    "quantised-sampler",
    "wrong-temperature",
    "raw-logprobs",
    "shifted-logprobs",
    "lr-spike",
    "lr-ramp",
    "poisoned-batches",
    "nan-gradient",
    "dead-reward",
    "hung-actor",
]

# Where the tiny model's warm-up stops, which leaves RL much to learn.
TINY_ACCURACY = 0.35

ALGORITHMS: dict[str, dict[str, Any]] = {
    "grpo": {"clip_low": 0.2, "clip_high": 0.2, "average": "sequence"},
    "dapo": {"clip_low": 0.2, "clip_high": 0.28, "average": "token", "sampling_rounds": 10},
    "gspo": {"clip_low": 3e-4, "clip_high": 4e-4, "average": "sequence"},
    "cispo": {"clip_low": 1.0, "clip_high": 4.0, "average": "token"},
}
ADAM_PRESETS: dict[str, dict[str, Any]] = {
    "default": {"betas": (0.9, 0.999), "eps": 1e-8},
    "minimax-m1": {"betas": (0.9, 0.95), "eps": 1e-15},
}


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


def _with_preset(values: Any, presets: dict[str, dict[str, Any]], key: str, default: str) -> Any:
    """Fill in what the named preset sets and the user did not. An unknown name is left for its field to report."""
    if not isinstance(values, dict):
        return values
    return presets.get(str(values.get(key, default)), {}) | values


class ModelConfig(Section):
    path: Annotated[str, AfterValidator(lambda path: expanduser(path))] = Field(
        min_length=1, description="A model on the Hugging Face hub, or a folder."
    )
    tiny: bool = Field(default=False, description="Build the tiny adding model at `path`, unless it is there already.")
    tiny_accuracy: float = Field(default=TINY_ACCURACY, gt=0, lt=1)
    precision: Precision = Field(default="auto", description="Of the computation: bfloat16 on a GPU, else float32.")
    fp32_head: bool = Field(
        default=False, description="Compute logits in float32, in the trainer and the sampler alike."
    )
    activation_checkpointing: bool = False
    logprob_chunk: Count = Field(default=1024, description="Tokens whose logits exist at one time.")
    trust_remote_code: bool = False


class DataConfig(Section):
    train: UserPath | None = Field(default=None, description="JSONL or Parquet prompts. Without it, the built-in sums.")
    eval: UserPath | None = Field(default=None, description="Unseen prompts. Without it, some are held out of `train`.")
    prompt_key: str = "prompt"
    system_prompt: str | None = None
    chat_template: bool = Field(
        default=True, description="Put a plain prompt through the model's chat template, if any."
    )
    template_arguments: dict[str, Any] = Field(default={}, description="Such as enable_thinking, for the template.")
    max_prompt_tokens: Count = 1024
    reward: str | None = Field(
        default=None, description="FILE.py:FUNCTION or MODULE:FUNCTION. Without it, match `answer`."
    )
    reward_threads: Count = Field(default=1, description="Responses scored at once, for a function that waits.")


class RolloutConfig(Section):
    prompts: Count = 8
    group_size: int = Field(default=8, ge=2)
    max_new_tokens: Count = 256
    temperature: Positive = 1.0


class AlgorithmConfig(Section):
    name: Literal["grpo", "dapo", "gspo", "cispo"] = "grpo"
    clip_low: float = Field(
        default=0.2, ge=0, le=1, description="The ratio is clipped to [1 - clip_low, 1 + clip_high]."
    )
    clip_high: NonNegative = 0.2
    dual_clip: float | None = Field(
        default=None, gt=1, description="A cap on the ratio where the advantage is negative."
    )
    unified_mask: tuple[NonNegative, NonNegative] | None = Field(
        default=None, description="CISPO's trust region, as (clip_low, clip_high)."
    )
    average: Literal["token", "sequence"] = "sequence"
    scale_advantages: bool = Field(default=True, description="Divide by the group's standard deviation.")
    sampling_rounds: Count = Field(
        default=1, description="Above 1, resample to replace groups whose rewards are all equal."
    )
    overlong_tokens: int = Field(
        default=0, ge=0, description="Over this many last tokens, a penalty rises from 0 to 1."
    )
    correction: Literal["none", "token-truncate", "token-mask", "sequence-truncate", "sequence-mask"] = "none"
    correction_bounds: tuple[NonNegative, Positive] = (0.0, 2.0)
    kl_coefficient: NonNegative = Field(default=0.0, description="Above 0, a frozen copy of the first weights is kept.")
    updates: Count = Field(default=1, description="Optimizer updates in one pass over a rollout.")
    epochs: Count = Field(default=1, description="Passes over a rollout.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_algorithm(cls, values: Any) -> Any:
        return _with_preset(values, ALGORITHMS, "name", "grpo")

    @model_validator(mode="after")
    def _options_fit_the_algorithm(self) -> Self:
        if self.unified_mask and self.name != "cispo":
            raise ValueError("unified_mask belongs to cispo")
        if self.dual_clip and self.name == "cispo":
            raise ValueError("cispo has no dual_clip; its ratio is capped by clip_high")
        if self.correction_bounds[0] >= self.correction_bounds[1]:
            raise ValueError("correction_bounds are [low, high]")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        return 1 - self.clip_low, 1 + self.clip_high


class OptimizerConfig(Section):
    preset: Literal["default", "minimax-m1"] = "default"
    lr: Positive = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_norm: Positive = 1.0
    warmup_steps: int = Field(default=0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    micro_batch_tokens: Count = Field(default=8192, description="Padded tokens in one forward pass on one rank.")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_preset(cls, values: Any) -> Any:
        return _with_preset(values, ADAM_PRESETS, "preset", "default")


class SamplerConfig(Section):
    engine: Literal["transformers", "vllm"] = "transformers"
    precision: Precision = Field(default="auto", description="By default, the trainer's.")
    batch_size: Count = Field(default=256, description="Sequences that transformers decodes together.")
    tensor_parallel: Count = 1
    transfer: Literal["auto", "host", "nccl", "ipc"] = "auto"
    bucket_megabytes: Positive = Field(default=256, description="Weights in flight during a sync.")
    verify: bool = Field(default=True, description="Compare checksums at the start and after every restore.")
    verify_every: int = Field(default=0, ge=0, description="Also compare them every so many steps.")
    vllm: dict[str, Any] = Field(default={}, description="Further arguments for `vllm.LLM`.")


class ClusterConfig(Section):
    ray: str | None = Field(default=None, description='"local" starts Ray here; else a cluster\'s address, or "auto".')
    device: Literal["auto", "cpu", "cuda"] = "auto"
    ranks: Count = 1
    engines: Count = 1
    colocate: bool = Field(
        default=False, description="Each GPU holds a rank and an engine, which sleeps during updates."
    )
    timeout: Positive = Field(default=3600, description="Seconds after which a silent actor counts as hung.")
    restarts: int = Field(
        default=1, ge=0, description="Fresh starts from the healthy checkpoint after an actor is lost."
    )


class EvaluationConfig(Section):
    every: int = Field(default=0, ge=0, description="Steps between evaluations. There is always one at the end.")
    problems: Count = 256
    engine: Literal["trainer", "sampler"] = Field(default="trainer", description="Whose copy of the weights answers.")


class GuardConfig(Section):
    checkpoint_every: Count = 10
    memory_gb: float | None = Field(default=None, ge=0, description="For each rank's snapshots; 0 keeps none.")
    on_critical: OnCritical = "recover"
    max_rollbacks: int = Field(default=3, ge=0, le=1000)
    wait_for_verdict: bool = False


class FaultConfig(Section):
    kind: FaultKind
    step: Count
    permanent: bool = Field(default=False, description="In force at every step from `step` on, replayed ones too.")
    duration: Count | None = Field(default=None, description="Steps that a passing fault lasts.")
    size: Positive | None = Field(default=None, description="Its meaning and default depend on the kind.")
    parameters: str = Field(default=".0.", description="partial-sync leaves out those whose names contain this.")
    rank: int = Field(default=0, ge=0, description="The rank that nan-gradient and hung-actor strike.")


class Config(Section):
    name: Name = "steadyrun"
    output: UserPath = Field(description="Checkpoints and the exported model go here. The folder identifies the run.")
    steps: Count
    seed: int = Field(default=0, ge=0, lt=2**63)
    export: bool = Field(
        default=True, description="Write the final weights to OUTPUT/model-STEP in Hugging Face format."
    )
    model: ModelConfig
    data: DataConfig = DataConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sampler: SamplerConfig = SamplerConfig()
    cluster: ClusterConfig = ClusterConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    guard: GuardConfig = GuardConfig()
    faults: list[FaultConfig] = []

    @model_validator(mode="after")
    def _rollout_fits(self) -> Self:
        if self.data.train is None and not self.model.tiny:
            raise ValueError("data.train is needed: only the tiny model has a built-in task")
        if self.algorithm.updates > self.rollout.prompts * self.rollout.group_size:
            raise ValueError("algorithm.updates is more than the rollout's prompts times group_size")
        if self.algorithm.overlong_tokens > self.rollout.max_new_tokens:
            raise ValueError("algorithm.overlong_tokens is more than rollout.max_new_tokens")
        if self.rollout.temperature == 1 and any(fault.kind == "raw-logprobs" for fault in self.faults):
            raise ValueError("the raw-logprobs fault changes nothing at rollout.temperature 1")
        return self

    @model_validator(mode="after")
    def _topology_is_possible(self) -> Self:
        cluster, sampler = self.cluster, self.sampler
        if cluster.ray is None and (cluster.ranks > 1 or cluster.engines > 1 or cluster.colocate):
            raise ValueError("cluster.ranks, engines and colocate need cluster.ray; torchrun sets its own ranks")
        if cluster.colocate and (cluster.engines != cluster.ranks or sampler.tensor_parallel > 1):
            raise ValueError("cluster.colocate needs as many engines as ranks, and sampler.tensor_parallel = 1")
        on_vllm_actors = sampler.engine == "vllm" and cluster.ray is not None
        if not on_vllm_actors and (sampler.tensor_parallel > 1 or sampler.transfer in ("nccl", "ipc")):
            raise ValueError("sampler.tensor_parallel and the nccl and ipc transfers need vllm and cluster.ray")
        if sampler.transfer == ("nccl" if cluster.colocate else "ipc"):
            raise ValueError("sampler.transfer is ipc with cluster.colocate and nccl without")
        return self
