"""Shapes of the results of a call, for NumPy arrays and PyTorch tensors alike.

Each function adds the outputs that it allocates to `fields`, the dict that the extension turns
into the structs of multihead.h.
"""

from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np

from ._types import STATISTICS, Probes, Statistics

Shape: TypeAlias = tuple[int, ...]
Fields: TypeAlias = dict[str, Any]

# empty(like, shape, dtype name) allocates beside `like`, and in its dtype if the name is None.
Empty: TypeAlias = Callable[[Any, Shape, str | None], Any]


def accumulator(like: Any) -> str:
    return "float64" if like.itemsize == 8 else "float32"


def key_count(k: Any, fields: Fields) -> int:
    """The length of the key axis of the weights."""
    lengths = fields.get("kv_lens")
    if fields.get("block_table") is not None and lengths is not None:
        return int(np.max(np.asarray(lengths), initial=0))
    return k.shape[-2] if k.ndim >= 2 else 0  # the library reports a bad rank


def add_outputs(
    fields: Fields,
    empty: Empty,
    like: Any,
    rows: Shape,
    keys: int,
    *,
    lse: bool = False,
    weights: bool = False,
    normalizer: bool = False,
    probes: Probes | None = None,
) -> list[Any]:
    """Allocates and returns the further outputs asked for. `rows` is (..., heads, queries)."""
    outputs = {}
    if lse:
        outputs["lse_out"] = empty(like, rows, accumulator(like))
    if weights:
        outputs["weights_out"] = empty(like, (*rows, keys), None)
    if normalizer:
        outputs["normalizer_out"] = empty(like, (*rows, 2), accumulator(like))
    fields.update(outputs)
    if probes is None:
        return [*outputs.values()]
    return [*outputs.values(), _add_statistics(fields, empty, like, rows, probes)]


def _add_statistics(
    fields: Fields, empty: Empty, like: Any, rows: Shape, probes: Probes
) -> Statistics[Any]:
    if not isinstance(probes, Probes):
        raise TypeError(f"statistics must be a multihead.Probes, not {type(probes).__name__}")
    if probes.top < 0:
        raise ValueError(f"top is {probes.top}; it must not be negative")
    per_head = (*rows[:-1], len(STATISTICS))
    outputs = {name: empty(like, per_head, "float64") for name in ("means", "counts")}
    if probes.pair_keys is not None:
        pairs = np.shape(probes.pair_keys)[-1:]
        outputs["pair_weights"] = empty(like, (*rows, *pairs), accumulator(like))
    if probes.top:
        outputs["top_keys"] = empty(like, (*rows, probes.top), "int32")
        outputs["top_weights"] = empty(like, (*rows, probes.top), accumulator(like))
    inputs = {name: value for name, value in vars(probes).items() if name != "top"}
    fields["statistics_out"] = inputs | outputs
    return Statistics(**outputs)


def chosen_weights(
    fields: Fields, empty: Empty, q: Any, k: Any, heads: Any | None, queries: Any | None
) -> Any:
    """Allocates the result of mha_attention_weights()."""
    rows = list(q.shape[:-1])
    if heads is not None:
        rows[-2:-1] = [len(heads)]
    if queries is not None:
        rows[-1:] = [len(queries)]
    return empty(q, (*rows, key_count(k, fields)), accumulator(q))


def new_gradients(
    fields: Fields, empty: Empty, q: Any, k: Any, v: Any, wanted: Collection[str], wide: bool
) -> Fields:
    """Allocates the computed part of mha_gradients. `wide` keeps it in the accumulator type."""
    dtype = accumulator(q) if wide else None
    gradients = score_gradients(fields, empty, q, wanted)
    if "q" in wanted:
        gradients["q"] = empty(q, tuple(q.shape), dtype)
    for name, array in (("k", k), ("v", v)):
        if name in wanted:
            # Where k and v broadcast, the library gives one gradient for each sequence of q.
            shape = (*q.shape[:-3], *(1, *array.shape)[-3:])[-max(q.ndim, array.ndim) :]
            summed_later = shape != tuple(array.shape)
            gradients[name] = empty(array, shape, accumulator(q) if summed_later else dtype)
    return gradients


def score_gradients(fields: Fields, empty: Empty, like: Any, wanted: Collection[str]) -> Fields:
    """Allocates the gradients of the mask and the sinks, which the core and the layer share."""
    gradients = {}
    for name in ("mask", "sinks"):
        if name in wanted:
            if fields.get(name) is None:
                raise ValueError(f"the gradient of `{name}` is wanted, but `{name}` is not given")
            gradients[name] = empty(like, tuple(np.shape(fields[name])), accumulator(like))
    return gradients


def sum_to_shape(gradient: Any, shape: Shape) -> Any:
    """Sums a gradient over the axes on which its input was broadcast."""
    aligned = (1,) * (gradient.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
