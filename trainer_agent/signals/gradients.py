"""One optimizer update: measure, clip, and step unless any rank's gradients are non-finite."""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_agent.protocol import GRAD_NORM_BY_LAYER, Signal
from trainer_agent.signals import norms
from trainer_agent.signals.layers import layer_names
from trainer_agent.signals.observations import gradient_values

LOSS_SCALE = "loss_scale"


class Stepper:
    """Steps one optimizer. It is built once, since walking a model's modules takes longer than a small update."""

    def __init__(self, model: Any, optimizer: Any, group: Any) -> None:
        self._held = _parameters_of(optimizer)
        roots = norms.flat_roots(model, self._held)
        names: dict[Tensor, str] = {}
        for module in roots or ([] if model is None else [model]):
            names |= {parameter: name for name, parameter in module.named_parameters()}
        if names.keys().isdisjoint(self._held):  # the optimizer of another model, such as a critic
            names = {}
        for index, settings in enumerate(optimizer.param_groups):
            given = settings.get("param_names") or [f"group{index}"] * len(settings["params"])
            for parameter, name in zip(settings["params"], given, strict=True):
                names.setdefault(parameter, name)
        self._layers = {
            id(parameter): GRAD_NORM_BY_LAYER + layer
            for parameter, layer in zip(names, layer_names(list(names.values())), strict=True)
        }
        self._families = norms.families(list(names), roots)
        self._groups = []
        if dist.is_available() and dist.is_initialized():
            spanning = [held for family in self._families for held in family.groups]
            groups = [dist.group.WORLD] if group is None else dict.fromkeys([group, *spanning])
            self._groups = [held for held in groups if dist.get_world_size(held) > 1]

    def fits(self, optimizer: Any) -> bool:
        return list(map(id, _parameters_of(optimizer))) == list(map(id, self._held))

    def step(
        self, optimizer: Any, max_norm: float | None, clip_value: float | None, scaler: Any
    ) -> tuple[float, bool, dict[str, float]]:
        """The norm before clipping, whether the update was skipped, and the series to record."""
        scaling = scaler is not None and scaler.is_enabled()
        if scaling and scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
            scaler.unscale_(optimizer)

        with torch.no_grad():
            total, measured = self._measure()
            wanted = {"norm": total}
            # One that sets its own step size, such as Adafactor, may have none.
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                wanted["lr"] = rate
            alarms = [total.isfinite().logical_not()]
            if max_norm is not None:
                wanted["factor"] = factor = torch.clamp(max_norm / (total + 1e-6), max=1.0)
            if clip_value is not None:
                alarms.append(self._clip_values(clip_value, total.device))
                wanted["after"] = self._measure()[0]
            if scaling:
                wanted["scale"] = scaler._get_scale_async()
            wanted |= zip(("skip", "clipped"), self._on_any_rank(torch.stack(alarms)), strict=False)
            read, each = _download(wanted, [part.each for part in measured])
            skipped = bool(read["skip"])
            # A factor of 1 changes no bit, so most updates are spared a pass over the gradients.
            if not skipped and read.get("factor", 1.0) != 1.0:
                for family in self._families:
                    if family.gradients():
                        family.scale(factor)

        # Not scaler.step: the gradients are unscaled and checked, and it would wait for the device a second time.
        if not skipped:
            optimizer.step()
        # Another rank's gradients were the non-finite ones.
        norm = math.nan if skipped and math.isfinite(read["norm"]) else read["norm"]
        values: dict[str, float] = {}
        if scaling:
            if skipped:
                for found in scaler._found_inf_per_device(optimizer).values():
                    found.fill_(1.0)
            scaler.update()
            values[LOSS_SCALE] = read["scale"]
            # A scaler finds its range by overflowing. That is a failure only once no scaling is left to blame.
            if skipped and read["scale"] > 1:
                return norm, skipped, values

        values |= gradient_values(norm, max_norm, skipped)
        if "lr" in read:
            values[Signal.LEARNING_RATE] = read["lr"]
        if clip_value is not None:
            values[Signal.GRAD_CLIPPED] = float(skipped or read["clipped"])
            values[Signal.GRAD_NORM_POST_CLIP] = norm if skipped else read["after"]
        squares: dict[str, float] = defaultdict(float)
        for parameter, size in zip((held for part in measured for held in part.parameters), each, strict=True):
            if parameter.requires_grad and id(parameter) in self._layers:
                squares[self._layers[id(parameter)]] += size * size
        return norm, skipped, values | {layer: math.sqrt(square) for layer, square in squares.items()}

    def _measure(self) -> tuple[Tensor, list[norms.Norms]]:
        measured = [found for family in self._families if (found := family.norms())]
        if not measured:
            return torch.zeros((), device=self._held[0].device), measured
        if len(measured) == 1:
            return measured[0].total, measured
        totals = [part.total.to(measured[0].total.device) for part in measured]
        return torch.linalg.vector_norm(torch.stack(totals)), measured

    def _clip_values(self, limit: float, device: torch.device) -> Tensor:
        """Clamp the gradients, and say whether that changed any on this rank."""
        beyond = [torch.zeros((), dtype=torch.bool, device=device)]
        for family in self._families:
            gradients = family.gradients()
            summed = [norms.whole(g) if _is_partial(g) else norms.shard(g) for g in gradients]
            if filled := [gradient for gradient in summed if gradient.numel()]:
                peaks = torch._foreach_norm(filled, math.inf)
                beyond.append(torch.stack([peak.to(device) for peak in peaks]).max() > limit)
            if gradients:
                torch.nn.utils.clip_grad_value_(family.parameters, limit)
        return torch.stack(beyond).any()

    def _on_any_rank(self, flags: Tensor) -> Tensor:
        flags = flags.float()
        for group in self._groups:
            if flags.is_cpu and dist.get_backend(group) == "nccl":  # offloaded gradients
                flags = flags.cuda(non_blocking=True)
            dist.all_reduce(flags, op=dist.ReduceOp.MAX, group=group)
        return flags


def _parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for settings in optimizer.param_groups for parameter in settings["params"]]


def _is_partial(tensor: Tensor) -> bool:
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def _download(scalars: dict[str, Any], vectors: list[Tensor]) -> tuple[dict[str, float], list[float]]:
    """Named scalars and the joined vectors as floats, in the update's one wait for the device."""
    names = [name for name, value in scalars.items() if isinstance(value, Tensor)]
    tensors = [scalars[name].reshape(1) for name in names] + vectors
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    numbers = torch.cat([tensor.to(device, non_blocking=True) for tensor in tensors]).tolist()
    read = scalars | dict(zip(names, numbers, strict=False))
    return {name: float(value) for name, value in read.items()}, numbers[len(names) :]
