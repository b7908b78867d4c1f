"""The attention core on tensors, with our conventions and with PyTorch's."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _outputs
from .._outputs import Fields
from .._types import Options, Probes
from . import _composite, _launch, _routes
from ._launch import Returns
from ._operators import Operator, normalize_options
from ._routes import AUTOCAST, FOREIGN, RECORDED, choose, kernels

_MAX_RANK = 8  # MHA_MAX_RANK

_operator = Operator(
    name="attention",
    argument_types={"q": "Tensor", "k": "Tensor", "v": "Tensor"},
    result="out",
    saved=("normalizer",),
    backward_reads_result=True,
    forward=_launch.attention_forward,
    backward=_launch.attention_backward,
    composite=_composite.attention,
)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_weights: Literal[False] = False,
    statistics: None = None,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_weights: bool = False,
    statistics: Probes | None = None,
    **options: Unpack[Options],
) -> Any: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    return_weights: bool = False,
    statistics: Probes | None = None,
    **options: Any,
) -> Any:
    """`multihead.attention` on tensors of shape (..., heads, length, dim).

    The result is `out`, or a tuple of it and then the log-sum-exp, the weights and the
    `Statistics`, as far as they are asked for. All but the statistics are differentiable.
    `out` has the memory layout of q where their shapes are equal.

    `options` are those of `multihead.Options`. Dropout takes its seed from PyTorch's generator.
    """
    if not (return_lse or return_weights or statistics is not None or is_dynamo_compiling()):
        out = _shortcut(q, k, v, options, True)
        if out is not NotImplemented:
            return out
    route = choose(q, k, v, *options.values())
    results = attend(route, q, k, v, options, return_lse, return_weights, statistics)
    return results[0] if len(results) == 1 else tuple(results)


def attend(
    route: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Fields,
    lse: bool = False,
    weights: bool = False,
    probes: Probes | None = None,
) -> Sequence[Any]:
    """Returns out and what else is asked for, by any route."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        raise TypeError(f"q, k and v must be tensors, not {[type(x).__name__ for x in (q, k, v)]}")
    if route & (AUTOCAST | FOREIGN):
        q, k, v = _routes.autocast(q), _routes.autocast(k), _routes.autocast(v)
    options = normalize_options(options, q)
    arguments = {"q": q, "k": k, "v": v}
    if route & FOREIGN:
        if probes is not None:
            raise NotImplementedError("statistics need plain CPU tensors, outside torch.func")
        return _composite.attention(arguments, options, Returns(lse, weights))

    _routes.draw_seed(options)
    if probes is not None and not route & RECORDED:
        return _measure(q, k, v, options, lse, weights, probes)
    if route & RECORDED and trains_gates(options):
        gates = options.pop("gates")
        out, *further = _operator(route, arguments, options, lse, weights)
        places = _composite.Places(q.shape[-2], k.shape[-2], options, q.device)
        results = [(out * places.per_row(gates)).to(out.dtype).view_as(out), *further]
    else:
        results = [*_operator(route, arguments, options, lse, weights)]
    if probes is not None:
        results.append(_measure(q, k, None, options, False, False, probes)[-1])
    return results


def _shortcut(q: Tensor, k: Tensor, v: Tensor, options: Fields, grouped: bool) -> Any:
    """Returns `out` for the usual eager calls, and NotImplemented for the rest.

    `attend` takes longer in Python than PyTorch does for the whole of a small call.
    """
    if options.get("dropout"):
        if choose(q, k, v, *options.values()) & ~RECORDED:
            return NotImplemented
        _routes.draw_seed(options)
    result = kernels.try_attention(q, k, v, options, grouped)
    return _Recorded.apply(q, k, v, options, result) if type(result) is tuple else result


class _Recorded(torch.autograd.Function):
    """Puts a finished shortcut into the graph."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Fields, result: tuple[Any, ...]
    ) -> Tensor:
        ctx.options, ctx.normalizer = options, result[0]
        ctx.save_for_backward(q, k, v, *result[1:])  # the options' too, so that changes are noticed
        return result[1]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out = ctx.saved_tensors[:4]
        needs = ctx.needs_input_grad
        if not is_dynamo_compiling():
            found = kernels.try_backward(q, k, v, out, ctx.options, ctx.normalizer, grad_out, needs)
            if found is not NotImplemented:
                return *found, None, None

        wanted = [name for name, needed in zip("qkv", needs, strict=False) if needed]
        gradients = _operator.gradients(
            {"q": q, "k": k, "v": v},
            normalize_options(ctx.options, q),
            {"out": out, "normalizer": torch.from_numpy(ctx.normalizer)},
            {"out": grad_out},
            wanted,
            out.shape,
        )
        return *map(dict(zip(wanted, gradients, strict=True)).get, "qkv"), None, None


def trains_gates(options: Fields) -> bool:
    """Such gates are applied by PyTorch, after the library: that keeps the memory linear."""
    return "gates" in options and options["gates"].requires_grad


def _measure(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    options: Fields,
    lse: bool,
    weights: bool,
    probes: Probes,
) -> list[Any]:
    fields = dict(options)
    keys = _outputs.key_count(k, fields)
    further = _outputs.add_outputs(
        fields, _launch.empty, q, q.shape[:-1], keys, lse=lse, weights=weights, probes=probes
    )
    return [kernels.attention(q, k, v, None, fields), *further]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Tensors that the library does not take, such as those on another device, go to PyTorch's.
    """
    options: Fields = {"mask": attn_mask, "scale": scale}
    if is_causal:
        options["causal"], options["q_offset"] = True, 0
    if dropout_p:
        options["dropout"] = dropout_p
    if not is_dynamo_compiling():
        out = _shortcut(query, key, value, options, enable_gqa)
        if out is not NotImplemented:
            return out

    route = choose(query, key, value, attn_mask)
    # Told by name, because importing its module takes seconds.
    if route & FOREIGN and type(attn_mask).__name__ == "CausalBias" and not is_causal:
        options.update(mask=None, causal=True, q_offset=_offset_of(attn_mask, query, key))
        route = choose(query, key, value)
    if route & FOREIGN:
        return _composite.pytorch_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return _attend_slices(route, *_broadcast(query, key, value, enable_gqa), options)


def _offset_of(bias: Any, query: Tensor, key: Tensor) -> int:
    offset = bias.seq_len_kv - bias.seq_len_q
    if bias.variant.name == "UPPER_LEFT" or offset == 0:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {query.shape[-2]} and {key.shape[-2]}"
        )
    return offset


def _broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Applies PyTorch's rules for the batch and head axes, with views."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if k_shape[:-2] == v_shape[:-2] and len(q_shape) == len(k_shape):
        shared = -3 if grouped else -2
        if q_shape[:shared] == k_shape[:shared]:
            return q, k, v
    if min(q.ndim, k.ndim, v.ndim) < 2:
        return q, k, v  # the library names the fault

    k, v = (x if x.ndim > 2 else x[None] for x in (k, v))
    if grouped and k.shape[-3] != v.shape[-3] and k.shape[-3] * v.shape[-3] > 0:
        heads = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    kv_batch = torch.broadcast_shapes(k.shape[:-2], v.shape[:-2])
    try:
        batch = torch.broadcast_shapes(q_shape[:-2], (*kv_batch[:-1], 1) if grouped else kv_batch)
    except RuntimeError as error:
        raise ValueError(
            f"query {tuple(q_shape)} does not broadcast with key {tuple(k_shape)} and value "
            f"{tuple(v_shape)}" + ("" if grouped else "; grouped heads need enable_gqa=True")
        ) from error
    kv_batch = (*batch[:-1], kv_batch[-1])
    return q.expand(*batch, -1, -1), k.expand(*kv_batch, -1, -1), v.expand(*kv_batch, -1, -1)


def _attend_slices(route: int, q: Tensor, k: Tensor, v: Tensor, options: Fields) -> Tensor:
    """Attends, in slices if there are more axes than a descriptor has room for."""
    if q.ndim <= _MAX_RANK:
        return attend(route, q, k, v, options)[0]
    if len(q) == 0:
        return _composite.pytorch_attention(q, k, v, enable_gqa=True)
    mask = options.get("mask")
    if mask is not None:
        mask = mask.expand(len(q), *(1,) * (q.ndim - 1 - mask.ndim), *mask.shape[1 - q.ndim :])
    slices = [
        _attend_slices(
            route, q[i], k[i], v[i], {**options, "mask": None if mask is None else mask[i]}
        )
        for i in range(len(q))
    ]
    return torch.stack(slices)
