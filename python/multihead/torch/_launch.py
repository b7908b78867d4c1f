"""The library's forward and backward calls on tensors, with their outputs allocated.

`arguments` holds the operands and `options` the keywords of `Options`. With `launch=False` the
outputs are only allocated, which is how a compiler learns their shapes and strides. A `kernel`
replaces the CPU library's function.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _outputs
from .._outputs import Fields, Shape
from ._routes import kernels

LAYER_SAVED = ("saved_q", "saved_k", "saved_v", "saved_heads")


class Returns(NamedTuple):
    """What a forward call returns after its result, in this order."""

    lse: bool = False
    weights: bool = False
    saved: bool = False  # the normalizer and, from the layer, LAYER_SAVED


def empty(like: Tensor, shape: Shape, dtype: str | None) -> Tensor:
    return like.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)


def empty_alike(like: Tensor, shape: Shape, dtype: str | None) -> Tensor:
    """Keeps the order of the axes in memory where it can, as torch_new() does in the extension."""
    if like.shape == shape and like.ndim and like.stride(-1) == 1:
        return torch.empty_like(like, dtype=getattr(torch, dtype) if dtype else None)
    return empty(like, shape, dtype)


def _further(
    fields: Fields, like: Tensor, rows: Shape, keys: int, returns: Returns
) -> list[Tensor]:
    lse, weights, saved = returns
    return _outputs.add_outputs(
        fields, empty, like, rows, keys, lse=lse, weights=weights, normalizer=saved
    )


def attention_forward(
    arguments: Fields,
    options: Fields,
    returns: Returns,
    launch: bool = True,
    wide: bool = False,
    kernel: Callable[..., object] | None = None,
) -> list[Tensor]:
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    rows = q.shape[:-1]
    out = empty_alike(q, rows + v.shape[-1:], _outputs.accumulator(q) if wide else None)
    fields = dict(options)
    keys = _outputs.key_count(k, fields) if returns.weights else 0
    further = _further(fields, q, rows, keys, returns)
    if launch:
        (kernel or kernels.attention)(q, k, v, out, fields)
    return [out, *further]


def _with_saved(options: Fields, saved: Fields) -> Fields:
    return {**options, "normalizer_out": saved["normalizer"], "weights_out": saved.get("weights")}


def attention_backward(
    arguments: Fields,
    options: Fields,
    saved: Fields,
    given: Fields,
    wanted: Collection[str],
    launch: bool = True,
    wide: bool = False,
    kernel: Callable[..., object] | None = None,
) -> list[Tensor]:
    """Returns the gradients named in `wanted`, from those `given` of out, lse and weights."""
    q, k, v = arguments["q"], arguments["k"], arguments["v"]
    found = _outputs.new_gradients(options, empty_alike, q, k, v, wanted, wide)
    if launch:
        fields = _with_saved(options, saved)
        (kernel or kernels.attention_backward)(q, k, v, saved["out"], fields, given | found)
    for name, operand in (("k", k), ("v", v)):
        if name in found and found[name].shape != operand.shape:
            total = _outputs.sum_to_shape(found[name], operand.shape)
            found[name] = total if wide else total.to(operand.dtype)
    return [found[name] for name in wanted]


def layer_forward(
    arguments: Fields, options: Fields, returns: Returns, launch: bool = True
) -> list[Tensor]:
    x: Tensor = arguments["x"]
    heads = arguments["heads"]
    tokens = x.shape[:-1]
    key_tokens = arguments.get("key_input", x).shape[:-1]
    width, heads_width = arguments["o_weight"].shape
    y = empty_alike(x, (*tokens, width), None)
    fields = dict(options)
    keys = key_tokens[-1] if key_tokens else 0
    further = _further(fields, x, (*tokens[:-1], heads, *tokens[-1:]), keys, returns)
    saved = []
    if returns.saved:
        if "qkv_weight" in arguments:
            widths = [arguments["qkv_weight"].shape[0] // 3] * 3
        else:
            widths = [arguments[name].shape[0] for name in ("q_weight", "k_weight", "v_weight")]
        saved = [
            x.new_empty((*tokens, widths[0])),
            x.new_empty((*key_tokens, widths[1])),
            x.new_empty((*key_tokens, widths[2])),
            x.new_empty((*tokens, heads_width)),
        ]
    if launch:
        outputs = dict(zip(LAYER_SAVED, saved, strict=False), y=y)
        kernels.layer_forward(arguments | outputs, fields)
    return [y, *further, *saved]


def layer_backward(
    arguments: Fields,
    options: Fields,
    saved: Fields,
    given: Fields,
    wanted: Collection[str],
    launch: bool = True,
) -> list[Tensor]:
    found = _outputs.score_gradients(options, empty, arguments["x"], wanted)
    for name in wanted:
        if name in arguments:
            found[name] = torch.empty_like(arguments[name])
    if launch:
        projected = {name: saved[name] for name in LAYER_SAVED}
        kernels.layer_backward(arguments | projected, _with_saved(options, saved), given | found)
    return [found[name] for name in wanted]
