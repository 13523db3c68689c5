"""Names the layer that each parameter belongs to, with a bounded number of names."""

import math
from collections.abc import Sequence

MAX_LAYERS = 48
_MAX_NAME = 80
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def layer_of(parameter_name: str) -> str:
    """`model.layers.3.mlp.up.weight` is in `model.layers.3`; outside a numbered block, a parameter is in its module."""
    parts = [part for part in parameter_name.split(".") if part not in _WRAPPERS]
    end = next((index + 1 for index, part in enumerate(parts) if part.isdigit()), max(len(parts) - 1, 1))
    return ".".join(parts[:end]).replace("_flat_param", "root")[-_MAX_NAME:] or "root"


def layer_names(parameter_names: Sequence[str]) -> list[str]:
    """The layer of each parameter. In a deep model neighbouring blocks share a name, such as `model.layers.4-5`."""
    layers = [layer_of(name) for name in parameter_names]
    distinct = list(dict.fromkeys(layers))
    if len(distinct) <= MAX_LAYERS:
        return layers
    stacks: dict[str, list[str]] = {}
    for layer in distinct:
        stem, _, last = layer.rpartition(".")
        stacks.setdefault(f"{stem}." if last.isdigit() else layer, []).append(layer)
    # Embeddings and heads keep names of their own unless there are too many of those too.
    runs = list(stacks.values()) if len(stacks) <= MAX_LAYERS // 2 else [distinct]
    width = math.ceil(len(distinct) / (MAX_LAYERS - len(runs)))
    merged: dict[str, str] = {}
    for run in runs:
        for start in range(0, len(run), width):
            span = run[start : start + width]
            merged |= dict.fromkeys(span, _span_name(span[0], span[-1]))
    return [merged[layer] for layer in layers]


def _span_name(first: str, last: str) -> str:
    stem, _, end = last.rpartition(".")
    return first if first == last else f"{first}-{end if first.rpartition('.')[0] == stem else last}"
