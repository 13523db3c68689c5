"""Gradient norms over every shard.

Each class repeats the arithmetic of the `clip_grad_norm_` that its parameters would otherwise go through, operation
for operation, so that the total is the same to the bit. Unlike those, it keeps the norm of each parameter.
"""

import gc
import sys
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype, _has_foreach_support


class Norms(NamedTuple):
    total: Tensor
    each: Tensor
    parameters: list[Tensor]  # in the order of `each`


def shard(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor


class Family:
    """Plain parameters, or the DTensors of one mesh."""

    def __init__(self, parameters: list[Tensor], groups: list[Any]) -> None:
        self.parameters = parameters
        # The process groups that span the ranks holding these parameters.
        self.groups = groups

    def gradients(self) -> list[Any]:
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]

    def norms(self) -> Norms | None:
        owners = [parameter for parameter in self.parameters if parameter.grad is not None]
        if not owners:
            return None
        gradients = [_values(gradient) for gradient in self.gradients()]
        norms: list[Tensor] = []
        order: list[int] = []
        grouped: Any = _group_tensors_by_device_and_dtype([gradients], with_indices=True)
        for (device, _), ([alike], indices) in grouped.items():
            fused = _has_foreach_support(alike, device)
            found = torch._foreach_norm(alike, 2.0) if fused else [torch.linalg.vector_norm(g, 2.0) for g in alike]
            norms += found if len(grouped) == 1 else [norm.to(gradients[0].device) for norm in found]
            order += indices
        each = torch.stack(norms)
        return Norms(whole(torch.linalg.vector_norm(each, 2.0)), whole(each), [owners[index] for index in order])

    def scale(self, factor: Tensor) -> None:
        grouped: Any = _group_tensors_by_device_and_dtype([[shard(gradient) for gradient in self.gradients()]])
        for (device, _), ([alike], _) in grouped.items():
            if _has_foreach_support(alike, device):
                torch._foreach_mul_(alike, factor.to(device))
            else:
                for gradient in alike:
                    gradient.mul_(factor.to(device))


def _values(gradient: Any) -> Any:
    return gradient.coalesce().values() if gradient.is_sparse else gradient


class FlatFamily(Family):
    """The parameters under one FSDP1 root. They look like plain tensors, but most are shards."""

    def __init__(self, root: Any) -> None:
        self.device = root.compute_device
        self.group = root.process_group
        sharded: dict[Tensor, None] = {}
        replicated: dict[Tensor, None] = {}
        for handle in root._all_handles:
            held = handle.flat_param._params if handle._use_orig_params else [handle.flat_param]
            (sharded if handle.uses_sharded_strategy else replicated).update(dict.fromkeys(held))
        replicated.update(dict.fromkeys(parameter for parameter in root.parameters() if parameter not in sharded))
        self.sharded, self.replicated = list(sharded), list(replicated)
        super().__init__(self.sharded + self.replicated, [self.group])

    def norms(self) -> Norms:
        local, each = self._local_norms(self.sharded)
        total, squares = local**2.0, each.square()
        # Two reductions: the order in which ranks are added depends on the size of the message.
        dist.all_reduce(total, group=self.group)
        dist.all_reduce(squares, group=self.group)
        each = squares.sqrt()
        if self.replicated:
            local, others = self._local_norms(self.replicated)
            total, each = total + local**2.0, torch.cat([each, others])
        return Norms(total**0.5, each, self.parameters)

    def _local_norms(self, parameters: list[Tensor]) -> tuple[Tensor, Tensor]:
        zero = torch.zeros((), dtype=torch.float32, device=self.device)
        norms = {
            parameter: torch.linalg.vector_norm(parameter.grad, 2.0, dtype=torch.float32)
            for parameter in parameters
            if parameter.grad is not None
        }
        total = torch.linalg.vector_norm(torch.stack(list(norms.values())), 2.0) if norms else zero
        each = [norms.get(parameter, zero).to(self.device, non_blocking=True) for parameter in parameters]
        return total.to(self.device, non_blocking=True), torch.stack(each)

    def scale(self, factor: Tensor) -> None:
        for gradient in self.gradients():
            gradient.mul_(factor.to(gradient.device, gradient.dtype))


def flat_roots(model: Any, parameters: list[Tensor]) -> list[Any]:
    """The FSDP1 roots that hold any of the parameters."""
    flattened = {parameter for parameter in parameters if getattr(parameter, "_fsdp_flattened", False)}
    if not flattened:
        return []
    wrapper = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel

    def roots_among(objects: Any) -> list[Any]:
        wrapped = (item for item in objects if issubclass(type(item), wrapper) and getattr(item, "_is_root", False))
        return [root for root in wrapped if not flattened.isdisjoint(root.parameters())]

    # A shard has no link to its wrapper, and only the wrapper knows which ranks hold the rest.
    roots = (roots_among(model.modules()) if model is not None else []) or roots_among(gc.get_objects())
    if not roots:
        raise ValueError("these parameters are sharded by FSDP: pass the wrapped module as model=")
    return roots


def families(parameters: list[Tensor], roots: list[Any]) -> list[Family]:
    """Split the parameters into sets whose norm torch can take in one go."""
    found: list[Family] = [
        FlatFamily(root) for root in roots if any(handle.uses_sharded_strategy for handle in root._all_handles)
    ]
    taken = {parameter for family in found for parameter in family.parameters}
    by_mesh = defaultdict(list)
    for parameter in parameters:
        if parameter not in taken:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    return found + [Family(held, [] if mesh is None else mesh.get_all_groups()) for mesh, held in by_mesh.items()]
