"""Where each family of models keeps a layer's four projections."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._layer import PROJECTIONS
from .storage import Checkpoint


@dataclass(frozen=True)
class Layout:
    """The names of the tensors of one attention module, after the module's own name."""

    family: str
    weights: tuple[str, ...]  # query, key, value and output, or fused and output
    biases: tuple[str, ...]  # likewise; each is optional
    module: str = ""  # how the module's name ends
    transposed: bool = False  # weights are (in, out)
    unused: tuple[str, ...] = ()  # how the names start of tensors that do not change attention


def _linear(family: str, *names: str, **more: Any) -> Layout:
    weights, biases = (tuple(f"{name}.{part}" for name in names) for part in ("weight", "bias"))
    return Layout(family, weights, biases, **more)


_TORCH_BIASES = ("in_proj_bias", "out_proj.bias")
_TORCH_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight")

LAYOUTS = (
    _linear("plain", *PROJECTIONS),
    _linear("Llama", "q_proj", "k_proj", "v_proj", "o_proj", unused=("rotary_emb.inv_freq",)),
    _linear(
        "BERT",
        *("self.query", "self.key", "self.value", "output.dense"),
        module="attention",
        unused=("output.LayerNorm.",),
    ),
    _linear("BERT", "q_lin", "k_lin", "v_lin", "out_lin"),
    _linear(
        "GPT-2", "c_attn", "c_proj", module="attn", transposed=True, unused=("bias", "masked_bias")
    ),
    Layout("nn.MultiheadAttention", ("in_proj_weight", "out_proj.weight"), _TORCH_BIASES),
    Layout("nn.MultiheadAttention", _TORCH_SEPARATE, _TORCH_BIASES),
)


@dataclass(frozen=True)
class Module:
    """One attention module of a checkpoint."""

    name: str
    layout: Layout

    @property
    def prefix(self) -> str:
        return f"{self.name}." if self.name else ""

    @property
    def number(self) -> int:
        numbers = [int(part) for part in self.name.split(".") if part.isdecimal()]
        return numbers[-1] if numbers else 0


def find_module(checkpoint: Checkpoint, layer: int | str | None) -> Module:
    """The module with that number or name. None will do if the checkpoint has only one."""
    modules = [
        Module(match[1], layout)
        for layout in LAYOUTS
        for name in checkpoint.tensor_names
        if (match := re.fullmatch(rf"(.*?)(?:^|\.){re.escape(layout.weights[0])}", name))
        and layout.module in ("", match[1].rpartition(".")[2])
    ]
    if not modules:
        families = ", ".join(dict.fromkeys(layout.family for layout in LAYOUTS))
        raise ValueError(
            f"{checkpoint.name} has no attention layer in a known layout ({families}); "
            f"its tensors are {_some(checkpoint.tensor_names) or 'none'}"
        )

    modules.sort(key=lambda module: module.number)
    chosen = [m for m in modules if layer is None or str(layer) in (m.name, str(m.number))]
    if len(chosen) == 1:
        return chosen[0]
    numbers = [str(module.number) for module in modules]
    by_number = len(set(numbers)) == len(numbers)
    choices = _some(numbers if by_number else [module.name for module in chosen or modules])
    problem = f"{len(chosen)} attention layers" if chosen else f"no layer {layer}"
    if chosen and layer is not None:
        problem += f" numbered {layer}"
    raise ValueError(f"{checkpoint.name} has {problem}; give --layer one of {choices}")


def read_projections(checkpoint: Checkpoint, module: Module) -> dict[str, NDArray[Any]]:
    """The module's tensors as the state dict of `MultiHeadAttention`."""
    layout, prefix = module.layout, module.prefix
    present = {n.removeprefix(prefix) for n in checkpoint.tensor_names if n.startswith(prefix)}
    unknown = present - {*layout.weights, *layout.biases}
    if unknown := {name for name in unknown if not name.startswith(layout.unused)}:
        raise ValueError(
            f"{checkpoint.name} has tensors that a {layout.family} layer has no place for, and "
            f"that may change the result: {_some([prefix + name for name in sorted(unknown)])}"
        )

    state: dict[str, NDArray[Any]] = {}
    for part, rank, names in (("weight", 2, layout.weights), ("bias", 1, layout.biases)):
        groups = [PROJECTIONS[:3], PROJECTIONS[3:]] if len(names) == 2 else zip(PROJECTIONS)
        for name, group in zip(names, groups, strict=True):
            if part == "bias" and name not in present:
                continue
            stored = checkpoint.read(prefix + name)
            array = stored.T if layout.transposed else stored
            fused = len(group) > 1
            if array.ndim != rank or (
                fused and len(array) != 3 * state.get("W_q.weight", array).shape[-1]
            ):
                raise ValueError(
                    f"{prefix + name} has the shape {stored.shape}, which is not how "
                    f"{layout.family} stores it"
                )
            pieces = np.split(array, len(group))
            state |= {f"{to}.{part}": piece for to, piece in zip(group, pieces, strict=True)}
    return state


def _some(names: Sequence[str]) -> str:
    return ", ".join(names if len(names) <= 5 else [*names[:3], "...", names[-1]])
