"""Attention in PyTorch's own operators, for what the library does not compute: other devices,
tensor subclasses, vmap and forward mode, and second derivatives. It forms the whole weights.

`options` are normalized, as by _operators.normalize_options().
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._attention import attention as numpy_attention
from .._outputs import Fields
from ._launch import Returns

Project = Callable[[Tensor], Tensor]

# Taken now, so that users may assign our function to PyTorch's name.
pytorch_attention = functional.scaled_dot_product_attention


class Places:
    """Where each query and key lies: its sequence in a packed batch, and its position there."""

    def __init__(self, queries: int, keys: int, options: Fields, device: torch.device) -> None:
        query = torch.arange(queries, device=device)
        key = torch.arange(keys, device=device)
        self.query_sequence = self.key_sequence = None
        query_count: Any = queries
        key_count: Any = keys
        if "q_starts" in options:
            q_starts, kv_starts = options["q_starts"].long(), options["kv_starts"].long()
            self.query_sequence = torch.searchsorted(q_starts[1:], query, right=True)
            self.key_sequence = torch.searchsorted(kv_starts[1:], key, right=True)
            query = query - q_starts[self.query_sequence]
            key = key - kv_starts[self.key_sequence]
            query_count, key_count = q_starts.diff(), kv_starts.diff()
        offset = options.get("kv_lens", key_count) - query_count
        offset = options.get("q_offsets", options.get("q_offset", offset))
        self.query = query + self.per_query(offset)  # (..., queries)
        self.key = key  # (keys)

    def per_query(self, values: Any) -> Any:
        """One value for each sequence, as (..., queries)."""
        if not isinstance(values, Tensor):
            return values
        if self.query_sequence is None or values.numel() == 1:
            return values[..., None]
        return values[self.query_sequence]

    def per_row(self, values: Tensor) -> Tensor:
        """One value for each sequence and head, as (..., heads, queries, 1)."""
        if self.query_sequence is not None and values.ndim == 2:
            values = values[self.query_sequence] if len(values) > 1 else values
            return values.T[..., None]
        return values[..., None, None]


def _visible(places: Places, options: Fields) -> Tensor | None:
    """Every rule that hides keys, as one boolean (..., heads, queries, keys)."""
    query, key = places.query[..., None, :, None], places.key
    left, right = options.get("window", (-1, -1))
    rules = []
    if "mask" in options:
        mask = options["mask"]
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise TypeError(f"mask cannot be {mask.dtype}: use bool, or floats to add")
        rules.append(mask if mask.dtype == torch.bool else mask != -torch.inf)
    if options.get("causal"):
        rules.append(key <= query)
    if left >= 0:
        rules.append(key >= query - left)
    if right >= 0:
        rules.append(key <= query + right)
    if "kv_lens" in options:
        rules.append(key < places.per_query(options["kv_lens"])[..., None, :, None])
    if places.query_sequence is not None:
        rules.append(places.query_sequence[:, None] == places.key_sequence)
    visible = None
    for rule in rules:
        visible = rule if visible is None else visible & rule
    return visible


def _bias(places: Places, options: Fields, dtype: torch.dtype) -> Tensor | None:
    """What is added to the scores."""
    mask = options.get("mask")
    bias = mask.to(dtype) if mask is not None and mask.is_floating_point() else None
    if "alibi" in options:
        distance = (places.query[..., None, :, None] - places.key).abs()
        slope = (places.per_row(options["alibi"]) * -distance).to(dtype)
        bias = slope if bias is None else bias + slope
    return bias


def _dropout(weights: Tensor, options: Fields) -> Tensor:
    rate = options.get("dropout", 0.0)
    if not rate or "seed" not in options:
        return functional.dropout(weights, rate)
    # The mask that the library draws from this seed: the weights of uniform attention show it.
    # Asked through NumPy, which the transforms of torch.func leave alone.
    q, k = (np.zeros((*weights.shape[:-2], n, 1), np.float32) for n in weights.shape[-2:])
    starts: Fields = {n: [*map(int, options[n])] for n in ("q_starts", "kv_starts") if n in options}
    _, uniform = numpy_attention(
        q, k, None, return_weights=True, dropout=rate, seed=int(options["seed"]), **starts
    )
    kept = torch.from_numpy(uniform != 0).to(weights.device)
    return weights * kept * (1 / (1 - rate) if rate < 1 else 0)


def _explicit(q: Tensor, k: Tensor, v: Tensor, places: Places, options: Fields) -> list[Tensor]:
    """Returns out, lse and weights, in the accumulator type."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    k, v = (x.to(dtype).repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    visible = _visible(places, options)
    if visible is not None:
        seen = torch.atleast_2d(visible).any(-2)[..., None]
        k, v = k.where(seen, 0), v.where(seen, 0)  # so that NaN in padding stays there

    scores = q.to(dtype) @ k.mT * options.get("scale", q.shape[-1] ** -0.5)
    if options.get("softcap"):
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if (bias := _bias(places, options, dtype)) is not None:
        scores = scores + bias
    if visible is not None:
        scores = scores.where(visible, -torch.inf)
    if "sinks" in options:
        sinks = places.per_row(options["sinks"]).to(dtype)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)

    blind = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    lse = scores.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
    weights = _dropout(scores.softmax(-1).masked_fill(blind, 0)[..., : k.shape[-2]], options)
    return [weights @ v, lse, weights]


def _fused(q: Tensor, k: Tensor, v: Tensor, places: Places, options: Fields) -> Tensor:
    """Lets PyTorch pick one of its GPU kernels."""
    rules = options.keys() & {"mask", "window", "kv_lens", "q_starts", "q_offsets", "alibi"}
    square = q.shape[-2] == k.shape[-2]
    is_causal = bool(options.get("causal")) and not rules
    is_causal = is_causal and options.get("q_offset", 0 if square else None) == 0
    mask = None if is_causal else _visible(places, options)
    if (bias := _bias(places, options, q.dtype)) is not None:
        mask = bias if mask is None else bias.where(mask, -torch.inf)
    return pytorch_attention(
        q,
        k,
        v,
        mask if mask is None else torch.atleast_2d(mask),
        options.get("dropout", 0.0),
        is_causal,
        scale=options.get("scale"),
        enable_gqa=q.shape[-3] != k.shape[-3],
    )


def attention(arguments: Fields, options: Fields, returns: Returns) -> list[Tensor]:
    for name in ("block_table", "k_scales", "v_scales"):
        if name in options:
            raise NotImplementedError(f"{name} is only for inference on plain CPU tensors")
    q, k, v = (x if x.ndim > 2 else x[None] for x in (arguments[name] for name in "qkv"))
    places = Places(q.shape[-2], k.shape[-2], options, q.device)
    only_explicit = options.keys() & {"softcap", "sinks", "seed"} or returns.lse or returns.weights
    if q.device.type == "cpu" or only_explicit:
        out, lse, weights = _explicit(q, k, v, places, options)
        further = [lse] * returns.lse + [weights.to(q.dtype)] * returns.weights
    else:
        out, further = _fused(q, k, v, places, options), []
    if "gates" in options:
        out = out * places.per_row(options["gates"])
    results = [out.to(q.dtype), *further]
    return results if arguments["q"].ndim > 2 else [x[0] for x in results]


def _rotate(x: Tensor, positions: Tensor, arguments: Fields) -> Tensor:
    """Turns x, (..., heads, tokens, dim), to its positions, (..., tokens)."""
    frequencies = arguments["rotary_frequencies"]
    precise = torch.float32 if x.device.type == "mps" else torch.float64
    angles = positions[..., None, :, None] * frequencies.to(precise).to(x.device)
    dtype = torch.promote_types(x.dtype, torch.float32)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    pairs, axis = ((-1, 2), -1) if arguments.get("rotary_interleaved") else ((2, -1), -2)
    width = 2 * frequencies.shape[0]
    a, b = x[..., :width].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def layer_around(
    attend: Callable[[Tensor, Tensor, Tensor, Fields], Sequence[Any]],
    projections: Sequence[Project],
    arguments: Fields,
    options: Fields,
) -> list[Any]:
    """The layer from its parts: any four projections, and `attend(q, k, v, options)`."""
    x: Tensor = arguments["x"]
    heads = arguments["heads"]
    key_input = arguments.get("key_input", x)
    inputs: tuple[Any, ...] = (x, key_input, arguments.get("value_input", key_input))
    q, k, v = (project(tokens) for project, tokens in zip(projections[:3], inputs, strict=True))
    kv_heads = k.shape[-1] * heads // q.shape[-1]
    q = q.unflatten(-1, (heads, -1)).transpose(-2, -3)
    k, v = (part.unflatten(-1, (kv_heads, -1)).transpose(-2, -3) for part in (k, v))
    if "key_input" not in arguments and not options.keys() & {"q_offset", "q_offsets"}:
        options = {**options, "q_offset": 0}
    if "rotary_frequencies" in arguments:
        places = Places(q.shape[-2], k.shape[-2], options, q.device)
        q = _rotate(q, arguments.get("positions", places.query), arguments)
        k = _rotate(k, arguments.get("positions", places.key), arguments)
    out, *further = attend(q, k, v, options)
    return [projections[3](out.transpose(-2, -3).flatten(-2)), *further]


def linear_projections(arguments: Fields) -> list[Project]:
    def projection(weight: Tensor, bias: Tensor | None) -> Project:
        return lambda x: functional.linear(x, weight, bias)

    def each(part: str) -> list[Any]:
        if f"qkv_{part}" in arguments:
            return [*arguments[f"qkv_{part}"].chunk(3), arguments.get(f"o_{part}")]
        return [arguments.get(f"{p}_{part}") for p in "qkvo"]

    return [projection(*pair) for pair in zip(each("weight"), each("bias"), strict=True)]


def layer(arguments: Fields, options: Fields, returns: Returns) -> list[Tensor]:
    def attend(q: Tensor, k: Tensor, v: Tensor, options: Fields) -> list[Tensor]:
        return attention({"q": q, "k": k, "v": v}, options, returns)

    return layer_around(attend, linear_projections(arguments), arguments, options)
