"""What can be done with a given trainer, and the one message that says so."""

import inspect
import sys
from dataclasses import dataclass
from typing import Any

from transformers import Trainer

from trainer_agent.integrations.transformers.patches import calls, references_name

TESTED = {"transformers": "5.27", "trl": "1.21"}
EPOCH_ARGUMENTS = {
    "epoch",
    "train_dataloader",
    "steps_in_epoch",
    "num_update_steps_per_epoch",
    "resume_from_checkpoint",
    "steps_trained_in_current_epoch",
}
ROLLOUT_STATE = ("_step", "_buffered_inputs")
# Attributes of a trainer that generates rollouts while it trains, as TRL's AsyncGRPOTrainer does.
ASYNCHRONOUS_STATE = ("rollout_worker", "rollout_queue")
MODEL_PARALLEL_SIZES = ("tp_size", "pp_size", "ep_size")


@dataclass(frozen=True)
class Support:
    """Each field is None if the feature works, or else why it does not."""

    no_norm: str | None
    no_skip: str | None
    no_restore: str | None
    no_ratios: str | None
    generates: bool
    # TRL's and subclasses' in-place merge of a diverged adapter damages the base weights, so they must be saved too.
    merges_adapter_in_place: bool
    untested: list[str]

    @classmethod
    def of(cls, trainer: Any, trial: object) -> "Support":
        generates = _is_asynchronous(trainer) or any(
            _is_trl(trainer, name) for name in ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer")
        )
        engine = _own_engine(trainer)
        no_norm = None
        if not has_norm_hook(trainer) and not (trainer.args.max_grad_norm or 0) > 0:
            no_norm = "clipping is off and Trainer._get_grad_norm is not called"
        if engine and "optim=" in engine:
            no_norm = engine
        return cls(
            no_norm=no_norm,
            no_skip=engine or no_norm,
            no_restore=engine or _why_no_restore(trainer, trial, generates),
            no_ratios=_why_no_ratios(trainer),
            generates=generates,
            merges_adapter_in_place=_merges_adapter_in_place(trainer),
            untested=_untested(trainer),
        )

    def message(self, trainer: Any, *, restoring: bool) -> str | None:
        """None when everything works, on tested versions."""
        features = {
            "loss": None,
            "gradient norm": self.no_norm,
            "skipping non-finite updates": self.no_skip,
            "pause and stop": None,
        }
        if self.generates:
            features["policy ratio and mismatch"] = self.no_ratios
        if restoring:
            features["restore points and rollback"] = self.no_restore
            if not self.no_restore and self.merges_adapter_in_place and hasattr(trainer.model, "peft_config"):
                features["saving only the adapter"] = "the weight sync to vLLM merges it into the base weights"
        if not calls(trainer, "train", "_inner_training_loop"):
            own_loop = f"{type(trainer).__name__} has a training loop of its own"
            return f"{own_loop}. Rollback is off, and steps are watched only if that loop calls its callbacks."
        off: dict[str, list[str]] = {}
        for feature, reason in features.items():
            if reason:
                off.setdefault(reason, []).append(feature)
        if not off and not self.untested:
            return None
        sentences = [*self.untested, f"On: {', '.join(name for name, reason in features.items() if not reason)}."]
        sentences += [f"Off: {', '.join(names)}, because {reason}." for reason, names in off.items()]
        return " ".join([*sentences, "Training goes on."])


def has_norm_hook(trainer: Any) -> bool:
    return calls(trainer, "_inner_training_loop", "_run_epoch", "_get_grad_norm")


def is_model_parallel(trainer: Any) -> bool:
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    split = layout is not None and layout.non_data_parallel_size > 1
    # A DistributedConfig with only `fsdp_size` and `dp_replicate_size` is data parallelism.
    distributed_config = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    return split or any((getattr(distributed_config, name, None) or 1) > 1 for name in MODEL_PARALLEL_SIZES)


def _is_asynchronous(trainer: Any) -> bool:
    return any(hasattr(trainer, name) for name in ASYNCHRONOUS_STATE)


def _merges_adapter_in_place(trainer: Any) -> bool:
    if not getattr(trainer, "use_vllm", False):
        return False
    owners = (trainer, getattr(trainer, "vllm_generation", None))
    return any(references_name(owner, "merge_adapter") for owner in owners)


def _own_engine(trainer: Any) -> str | None:
    """Whatever makes the updates out of the Trainer's sight."""
    kind = trainer.accelerator.distributed_type.value
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed makes the updates and holds their state"
    if kind in ("MEGATRON_LM", "XLA"):
        return f"{kind} makes the updates and holds their state"
    optimizer = getattr(trainer.args.optim, "value", trainer.args.optim)
    if "layerwise" in optimizer or "lomo" in optimizer:
        return f"optim={optimizer} updates during the backward pass"
    return None


def _why_no_restore(trainer: Any, trial: object, generates: bool) -> str | None:
    if _is_asynchronous(trainer):
        return f"{type(trainer).__name__} queues rollouts from weights that a rollback would abandon"
    hooked = (
        calls(trainer, "train", "_inner_training_loop", "_run_epoch", "get_batch_samples")
        and inspect.signature(Trainer._run_epoch).parameters.keys() >= EPOCH_ARGUMENTS
        and all(hasattr(trainer, name) for name in ("_load_rng_state", "_save_checkpoint"))
    )
    if not hooked:
        return "Trainer._run_epoch is missing, has changed or is not called"
    if trial is not None or trainer.args.auto_find_batch_size:
        return "a search for hyperparameters or a batch size restarts training itself"
    if is_model_parallel(trainer):
        return "restoring has not been tested with tensor, pipeline, expert, context or sequence parallelism"
    if any(each.__module__.startswith("trl.experimental") for each in type(trainer).__mro__):
        return "the state of TRL's experimental trainers is not known"
    needed = [*ROLLOUT_STATE, *(["_last_loaded_step"] if getattr(trainer, "use_vllm", False) else [])]
    if generates and (missing := [name for name in needed if not hasattr(trainer, name)]):
        return f"old rollouts cannot be dropped without {type(trainer).__name__}.{missing[0]}"
    return None


def _why_no_ratios(trainer: Any) -> str | None:
    if not _is_trl(trainer, "GRPOTrainer"):
        return "only GRPOTrainer's are read"
    if not calls(trainer, "compute_loss", "_compute_loss", "_get_per_token_logps_and_entropies"):
        return "the loss does not come from _compute_loss and _get_per_token_logps_and_entropies"
    return None


def _is_trl(trainer: Any, name: str) -> bool:
    return any(each.__name__ == name and each.__module__.startswith("trl.") for each in type(trainer).__mro__)


def _untested(trainer: Any) -> list[str]:
    used = {each.__module__.partition(".")[0] for each in type(trainer).__mro__}
    versions = {name: str(sys.modules[name].__version__) for name in TESTED if name in used}
    return [
        f"Steadyrun is tested with {name} {TESTED[name]}, and this is {version}."
        for name, version in versions.items()
        if not version.startswith(f"{TESTED[name]}.")
    ]
