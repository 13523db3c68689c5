"""Saving and loading named objects with `torch.distributed.checkpoint`.

Tensors go into the distributed checkpoint under readable names. Everything around them goes into one pickle per rank.
The usual helpers are avoided on purpose: `get_state_dict` steps a fresh optimizer, which changes training, and the
default planner keeps just one of several ranks' plain tensors of the same name, even if they differ.
"""

import hashlib
import io
import pickle
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeGuard

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as dtensor
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from trainer_agent.ranks import Ranks
from trainer_agent.recovery import rng
from trainer_agent.recovery.snapshots import Shelf, Snapshot
from trainer_agent.signals.norms import shard

warnings.filterwarnings("ignore", message="torch.distributed is disabled, unavailable or uninitialized")

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class TorchState:
    """Takes whatever has `state_dict` and `load_state_dict`, and generators, tensors and dicts.

    Every rank constructs it and calls `save` together. `keep`, `pin` and `unpin` are those of `hooks.Snapshots`.
    """

    def __init__(self, objects: Mapping[str, Any], *, distributed: bool = True, memory_gb: float | None = None) -> None:
        self._names, self._objects = set(objects), dict(_with_members(objects))
        self._accessors = {name: _accessors(name, item) for name, item in self._objects.items()}
        self._ranks = Ranks(distributed)
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="steadyrun-save")
        hosts = self._ranks.together(socket.gethostname)
        self._shelf = Shelf(memory_gb, hosts.count(hosts[self._ranks.rank]))

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [item for item in self._objects.values() if isinstance(item, torch.optim.Optimizer)]

    @property
    def generators(self) -> list[Any]:
        return [item for item in self._objects.values() if rng.accessors(item)]

    def finite(self) -> bool:
        return all_finite(self._objects.values())

    def save(self, path: Path | str) -> Future[None]:
        """Copy the state to host memory now, and write it in the background."""
        staged: list[Any] = []
        # The writer's thread is the only one that uses the group; it runs after any earlier save.
        self._writer.submit(lambda: None).result()
        self._ranks.together(lambda: staged.extend(self._stage()))
        return self._writer.submit(self._write, Path(path), *staged)

    def keep(self, folders: Sequence[Path]) -> None:
        self._shelf.keep(folders)

    def pin(self, folder: Path) -> bool:
        live, meshes = self._live()
        snapshot = self._shelf.pin(folder)
        # A snapshot has only this rank's shards. Cutting them another way takes the files.
        return snapshot is not None and all(
            _sharding(saved) == _sharding(live[name])
            if _reusable(live.get(name), _layout(name, saved))
            else not isinstance(saved, DTensor) or meshes.get(_mesh_key(saved)) == saved.device_mesh
            for name, saved in snapshot.tensors.items()
        )

    def unpin(self) -> None:
        self._shelf.pin(None)

    def load(self, path: Path | str) -> None:
        """From the snapshot if it is pinned. Uses no collective, so a rank that fails leaves no other waiting."""
        path = Path(path)
        own = path / f"objects-{self._ranks.rank}.pickle"
        skeleton, layouts = pickle.loads((own if own.exists() else path / "objects-0.pickle").read_bytes())
        live, meshes = self._live()
        tensors = {name: _destination(live.get(name), layout, meshes) for name, layout in layouts.items()}
        if snapshot := self._shelf.pinned(path):
            # Always copies: an optimizer adopts the tensors that it is given, and would train the snapshot.
            _copy(_shards(tensors), _shards(snapshot.tensors))
        elif tensors:
            keyed = {layouts[name]["key"]: each for name, each in tensors.items()}
            _checkpoint(dcp.load, keyed, checkpoint_id=path, no_dist=True)
        unpickler = pickle.Unpickler(io.BytesIO(skeleton))
        unpickler.persistent_load = tensors.__getitem__  # type: ignore[method-assign]
        states = unpickler.load()
        if missing := self._names - states.keys():
            raise ValueError(f"the checkpoint holds no {', '.join(sorted(missing))}")
        for name, (_, restore) in self._accessors.items():
            if name in states:  # Otherwise a dict's member, which the dict's own state covers.
                restore(states[name])
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def _live(self) -> tuple[dict[str, torch.Tensor], dict[Any, Any]]:
        """Weights and moments, and their meshes. Loading them in place keeps a second copy off the device."""
        big = (
            name for name, item in self._objects.items() if isinstance(item, torch.nn.Module | torch.optim.Optimizer)
        )
        live = dict(_tensors({name: self._accessors[name][0]() for name in big}))
        return live, {_mesh_key(each): each.device_mesh for each in live.values() if isinstance(each, DTensor)}

    def _stage(self) -> tuple[bytes, dict[str, dict[str, Any]], Snapshot]:
        states = {name: capture() for name, (capture, _) in self._accessors.items()}
        tensors = dict(_tensors(states))
        names = {id(tensor): name for name, tensor in tensors.items()}
        skeleton = io.BytesIO()
        pickler = pickle.Pickler(skeleton)
        pickler.persistent_id = lambda item: names.get(id(item))  # type: ignore[method-assign]
        pickler.dump(states)
        layouts = {name: _layout(name, tensor) for name, tensor in tensors.items()}
        return skeleton.getvalue(), layouts, Snapshot(tensors, self._shelf.allocate)

    def _write(self, path: Path, skeleton: bytes, layouts: dict[str, Any], snapshot: Snapshot) -> None:
        tensors = snapshot.tensors
        if self._ranks.size > 1:
            # Named by content, replicas are written once and tensors that differ between ranks are all kept.
            for name, tensor in tensors.items():
                owner = tensor.device_mesh.mesh if isinstance(tensor, DTensor) else tensor
                content = owner.contiguous().reshape(-1).view(torch.uint8).numpy() if owner.numel() else b""
                layouts[name]["key"] += f"@{tuple(tensor.shape)}{hashlib.sha256(content).hexdigest()[:16]}"
        keyed = {layouts[name]["key"]: tensor for name, tensor in tensors.items()}
        # Copying ahead synchronises a stream on this thread's current device, which is GPU 0 on every rank.
        writer = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)
        group = self._ranks.group
        _checkpoint(dcp.save, keyed, storage_writer=writer, process_group=group, no_dist=group is None)
        (path / f"objects-{self._ranks.rank}.pickle").write_bytes(pickle.dumps((skeleton, layouts)))
        self._shelf.add(path, snapshot)


def all_finite(objects: Iterable[Any]) -> bool:
    """Whether this rank's weights and optimizer state are finite. Buffers may rightly hold infinities."""
    verdicts: dict[torch.device, list[torch.Tensor]] = {}
    for item in objects:
        if isinstance(item, torch.nn.Module):
            tensors: Iterable[torch.Tensor] = item.parameters()
        elif isinstance(item, torch.optim.Optimizer):
            tensors = (tensor for _, tensor in _tensors(list(item.state.values())))
        else:
            continue
        for tensor in tensors:
            local = shard(tensor.detach())
            if type(local) is torch.Tensor and local.dtype in _FLOATS and local.numel():
                # A NaN or an infinity shows in the extremes, which take one pass and no temporaries.
                local = torch.stack(local.aminmax())
            verdicts.setdefault(local.device, []).append(local.isfinite().all())
    return all(bool(torch.stack(each).all()) for each in verdicts.values())


def _accessors(name: str, item: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(item, torch.nn.Module) and any(isinstance(m, FullyShardedDataParallel) for m in item.modules()):
        # FSDP1's state_dict gathers whole weights. Its local shards do as well, on the same number of ranks.
        def shards() -> dict[str, torch.Tensor]:
            return {key: tensor.data for key, tensor in (*item.named_parameters(), *item.named_buffers())}

        return shards, lambda state: _copy(shards(), state)
    if isinstance(item, torch.optim.Optimizer):
        return item.state_dict, partial(_load_optimizer, item)
    if _has_state(item):
        return item.state_dict, item.load_state_dict
    if random_state := rng.accessors(item):
        return random_state
    if isinstance(item, torch.Tensor):
        return item.detach, lambda state: _copy({name: item.detach()}, {name: state})
    if isinstance(item, dict):
        members = _members(item)
        return partial(_without, item, members), partial(_refill, item, members)
    raise TypeError(
        f"state[{name!r}] is a {type(item).__name__}, which cannot be restored in place. "
        "Give an object with state_dict and load_state_dict, a random generator, a tensor or a dict."
    )


def _has_state(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _load_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """torch casts all state to its weight's type, which would round float32 moments of bfloat16 weights."""
    optimizer.load_state_dict(state)
    for group, saved_group in zip(optimizer.param_groups, state.get("param_groups", ()), strict=False):
        for weight, index in zip(group["params"], saved_group.get("params", ()), strict=False):
            loaded, saved = optimizer.state.get(weight, {}), state.get("state", {}).get(index, {})
            for key, cast in loaded.items():
                if isinstance(cast, torch.Tensor) and getattr(saved.get(key), "dtype", cast.dtype) != cast.dtype:
                    loaded[key] = saved[key].to(cast.device)


def _copy(targets: Mapping[str, torch.Tensor], sources: Mapping[str, torch.Tensor]) -> None:
    for name, target in targets.items():
        if target.shape != sources[name].shape:
            raise ValueError(f"{name} was saved with shape {tuple(sources[name].shape)}, not {tuple(target.shape)}")
        target.copy_(sources[name])


def _members(item: Any) -> dict[Any, Any]:
    """The values of a dict that are restored in place, since a copy would be cut off from the training."""
    return {
        key: each
        for key, each in (item.items() if isinstance(item, dict) else ())
        if _has_state(each)
        or rng.accessors(each)
        or (isinstance(each, torch.Tensor) and each.requires_grad and each.is_leaf)
        or _members(each)
    }


def _with_members(objects: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, item in objects.items():
        yield (name := f"{prefix}{key}"), item
        yield from _with_members(_members(item), f"{name}/")


def _without(item: dict[Any, Any], members: dict[Any, Any]) -> dict[Any, Any]:
    """Members are saved under names of their own. An ellipsis keeps their place."""
    rest = item.copy()
    rest.update({key: ... for key, member in members.items() if item.get(key) is member})
    return rest


def _refill(target: dict[Any, Any], members: dict[Any, Any], source: dict[Any, Any]) -> None:
    target.clear()
    target.update({key: members[key] if each is ... and key in members else each for key, each in source.items()})


def _tensors(tree: Any, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(tree, torch.Tensor):
        yield prefix[:-1], tree
    elif isinstance(tree, Mapping | list | tuple):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _tensors(item, f"{prefix}{key}/")


def _shards(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: shard(tensor) for name, tensor in tensors.items()}


def _sharding(tensor: torch.Tensor) -> tuple[Any, ...]:
    return (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else ()


def _mesh_key(tensor: DTensor) -> tuple[Any, ...]:
    return tensor.device_mesh.ndim, tensor.device_mesh.mesh_dim_names


def _layout(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    layout = {"key": name, "shape": tensor.shape, "dtype": tensor.dtype, "device": tensor.device.type}
    if isinstance(tensor, DTensor):
        layout |= {"mesh": _mesh_key(tensor), "placements": tensor.placements}
    return layout


def _reusable(live: torch.Tensor | None, layout: dict[str, Any]) -> TypeGuard[torch.Tensor]:
    return live is not None and (live.shape, live.dtype) == (layout["shape"], layout["dtype"])


def _destination(live: torch.Tensor | None, layout: dict[str, Any], meshes: dict[Any, Any]) -> torch.Tensor:
    if _reusable(live, layout):
        return live.detach()
    if layout.get("mesh") in meshes:
        mesh = meshes[layout["mesh"]]
        return dtensor.empty(layout["shape"], dtype=layout["dtype"], device_mesh=mesh, placements=layout["placements"])
    return torch.empty(layout["shape"], dtype=layout["dtype"], device=layout["device"])


def _checkpoint(operation: Callable[..., object], tensors: dict[str, Any], **options: Any) -> None:
    try:
        operation(tensors, **options)
    except dcp.CheckpointException as error:  # Not an Exception, so it would pass every handler.
        raise RuntimeError("; ".join(repr(cause) for cause, _ in error.failures.values())) from error
