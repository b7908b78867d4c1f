"""The attention core on NumPy arrays."""

import secrets
from typing import Any, Literal, TypeAlias, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native, _outputs
from ._outputs import Fields, Shape
from ._types import Gradients, Options, Probes

Array: TypeAlias = NDArray[Any]


def empty(like: Array, shape: Shape, dtype: str | None) -> Array:
    return np.empty(shape, dtype or like.dtype.type)


def draw_seed(fields: Fields) -> None:
    if fields.get("dropout") and fields.get("seed") is None:
        fields["seed"] = secrets.randbits(64)


@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    out: Array | None = None,
    return_lse: Literal[False] = False,
    return_weights: Literal[False] = False,
    return_normalizer: Literal[False] = False,
    statistics: None = None,
    **options: Unpack[Options],
) -> Array: ...
@overload
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    *,
    out: Array | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
    return_normalizer: bool = False,
    statistics: Probes | None = None,
    **options: Unpack[Options],
) -> Any: ...
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    *,
    out: Array | None = None,
    return_lse: bool = False,
    return_weights: bool = False,
    return_normalizer: bool = False,
    statistics: Probes | None = None,
    **options: Any,
) -> Any:
    """Returns softmax(q k^T * scale + mask) v, without copying the arrays or forming the weights.

        q    (..., heads,    queries, dim)  float32, float16, float64 or ml_dtypes.bfloat16
        k    (..., kv_heads, keys,    dim)
        v    (..., kv_heads, keys,    value_dim)
        out  (..., heads,    queries, value_dim)  in q's dtype or, if given, also in float32

    `options` are those of `multihead.Options`: mask, causal, q_offset, window, kv_lens, scale,
    softcap, alibi, sinks, gates, dropout, seed, q_starts, kv_starts, block_table, k_scales,
    v_scales and threads.

    If more is asked for, the result is a tuple of `out` and then, in this order:

        return_lse         (..., heads, queries), each row's log-sum-exp
        return_weights     (..., heads, queries, keys), after dropout
        return_normalizer  (..., heads, queries, 2), for `attention_backward` and `merge`
        statistics         the `Statistics` that these `Probes` describe

    With `v=None` only those are computed, and `out` is None.
    """
    if "dropout" in options:
        draw_seed(options)
    if out is not None and _may_overlap(out, q, k, v, *options.values()):
        q, k, v = (np.array(x) if _may_overlap(out, x) else x for x in (q, k, v))  # type: ignore[assignment]
        options = {name: np.array(x) if _may_overlap(out, x) else x for name, x in options.items()}
    if not (return_lse or return_weights or return_normalizer or statistics is not None):
        return _native.attention(q, k, v, out, options)

    q, k = np.asarray(q), np.asarray(k)
    further = _outputs.add_outputs(
        options,
        empty,
        q,
        q.shape[:-1],
        _outputs.key_count(k, options),
        lse=return_lse,
        weights=return_weights,
        normalizer=return_normalizer,
        probes=statistics,
    )
    return (_native.attention(q, k, v, out, options), *further)


def _may_overlap(out: Array, *inputs: Any) -> bool:
    return any(isinstance(x, np.ndarray) and np.may_share_memory(out, x) for x in inputs)


def attention_weights(
    q: ArrayLike,
    k: ArrayLike,
    *,
    heads: ArrayLike | None = None,
    queries: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Array:
    """Returns the weights of the listed heads and queries only: (..., heads, queries, keys).

    None lists all. The result is float32, or float64 for float64 inputs.
    """
    fields: Fields = dict(options)
    draw_seed(fields)
    q, k = np.asarray(q), np.asarray(k)
    weights = _outputs.chosen_weights(fields, empty, q, k, heads, queries)
    _native.attention_weights(q, k, heads, queries, weights, fields)
    return weights


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    normalizer: Array,
    grad_out: Array,
    *,
    grad_lse: Array | None = None,
    weights: Array | None = None,
    grad_weights: Array | None = None,
    return_mask_grad: bool = False,
    return_sinks_grad: bool = False,
    **options: Unpack[Options],
) -> Gradients[Array]:
    """Returns the gradients of the inputs of `attention`, given those of its results.

    `out`, `normalizer` and `weights` come from a forward call with the same `options`, `seed`
    included. `weights` is needed only with `grad_weights`.
    """
    fields: Fields = {**options, "normalizer_out": normalizer, "weights_out": weights}
    wanted = ["q", "k", "v"] + ["mask"] * return_mask_grad + ["sinks"] * return_sinks_grad
    found = _outputs.new_gradients(fields, empty, q, k, v, wanted, wide=False)
    given = {"out": grad_out, "lse": grad_lse, "weights": grad_weights}
    _native.attention_backward(q, k, v, out, fields, given | found)
    return Gradients(
        found["q"],
        _outputs.sum_to_shape(found["k"], k.shape).astype(k.dtype, copy=False),
        _outputs.sum_to_shape(found["v"], v.shape).astype(v.dtype, copy=False),
        found.get("mask"),
        found.get("sinks"),
    )


def merge(out: Array, normalizer: Array, part_out: Array, part_normalizer: Array) -> None:
    """Folds attention over one part of the keys into attention over another, in place.

    `out` and `normalizer` become those of both parts together. Give sinks to one part only.
    """
    _native.merge(out, normalizer, part_out, part_normalizer)
