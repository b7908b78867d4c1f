"""The library's other calls on CPU tensors. None of them is recorded by autograd."""

from collections.abc import Sequence
from typing import Unpack

import torch
from torch import Tensor

from .. import _outputs
from .._outputs import Fields
from .._types import Gradients, Options
from . import _launch, _routes
from ._routes import kernels


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    heads: Tensor | Sequence[int] | None = None,
    queries: Tensor | Sequence[int] | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`multihead.attention_weights`: the weights of the listed heads and queries only."""
    fields: Fields = dict(options)
    _routes.draw_seed(fields)
    weights = _outputs.chosen_weights(fields, _launch.empty, q, k, heads, queries)
    kernels.attention_weights(q, k, heads, queries, weights, fields)
    return weights


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, *, wide: bool = False, **options: Unpack[Options]
) -> tuple[Tensor, Tensor]:
    """Returns `out` and its normalizer, for `merge` and `attention_backward`.

    `wide` gives `out` in float32 for 16-bit inputs. Dropout needs an explicit `seed`.
    """
    out, normalizer = _launch.attention_forward(
        {"q": q, "k": k, "v": v}, dict(options), _launch.Returns(saved=True), wide=wide
    )
    return out, normalizer


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    normalizer: Tensor,
    grad_out: Tensor,
    *,
    grad_lse: Tensor | None = None,
    return_mask_grad: bool = False,
    return_sinks_grad: bool = False,
    wide: bool = False,
    **options: Unpack[Options],
) -> Gradients[Tensor]:
    """Returns the gradients of the inputs of `attention_forward`, given the same `options`.

    With the merged `out` and `normalizer` of several parts of the keys, these are one part's
    shares of the whole's gradients. `wide` gives them in float32 for 16-bit inputs.
    """
    wanted = ["q", "k", "v"] + ["mask"] * return_mask_grad + ["sinks"] * return_sinks_grad
    gradients = _launch.attention_backward(
        {"q": q, "k": k, "v": v},
        dict(options),
        {"out": out, "normalizer": normalizer},
        {"out": grad_out, "lse": grad_lse},
        wanted,
        wide=wide,
    )
    found = dict(zip(wanted, gradients, strict=True))
    return Gradients(found["q"], found["k"], found["v"], found.get("mask"), found.get("sinks"))


def merge(out: Tensor, normalizer: Tensor, part_out: Tensor, part_normalizer: Tensor) -> None:
    """`multihead.merge`: folds attention over one part of the keys into another's, in place."""
    if torch.is_grad_enabled() and (out.requires_grad or part_out.requires_grad):
        raise RuntimeError("merge has no gradient: give it the results of attention_forward")
    kernels.merge(out, normalizer, part_out, part_normalizer)
    torch.autograd.graph.increment_version((out, normalizer))
