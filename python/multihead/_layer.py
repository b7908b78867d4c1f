"""The attention layer on NumPy arrays."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native, _outputs
from ._attention import Array, draw_seed, empty
from ._cache import KVCache
from ._outputs import Fields
from ._types import Options, Probes

PROJECTIONS = ("W_q", "W_k", "W_v", "W_o")

# In the order that the extension takes them.
_PARAMETERS = tuple(f"{name}.{part}" for name in PROJECTIONS for part in ("weight", "bias"))
_NO_LOCK = nullcontext()


def rotary_frequencies(dim: int, base: float = 10000.0) -> Array:
    """The usual frequencies for turning the first `dim` elements of each head."""
    if dim <= 0 or dim % 2:
        raise ValueError(f"dim is {dim}; rotary positions turn a positive, even number of elements")
    return np.asarray(base ** (-np.arange(0, dim, 2) / dim))


def projection_shapes(
    d_model: int,
    n_heads: int,
    n_kv_heads: int | None,
    head_dim: int | None,
    kdim: int | None,
    vdim: int | None,
) -> dict[str, tuple[int, int]]:
    """The (out, in) shape of each of a layer's weights."""
    sizes = {"d_model": d_model, "n_heads": n_heads, "n_kv_heads": n_kv_heads}
    for name, size in (sizes | {"head_dim": head_dim, "kdim": kdim, "vdim": vdim}).items():
        if size is not None and size <= 0:
            raise ValueError(f"{name} is {size}; it must be positive")
    if head_dim is None and d_model % n_heads:
        raise ValueError(f"d_model ({d_model}) is not a multiple of n_heads ({n_heads})")
    head_dim = head_dim or d_model // n_heads
    n_kv_heads = n_kv_heads or n_heads
    if n_heads % n_kv_heads:
        raise ValueError(f"n_heads ({n_heads}) is not a multiple of n_kv_heads ({n_kv_heads})")
    return {
        "W_q": (n_heads * head_dim, d_model),
        "W_k": (n_kv_heads * head_dim, kdim or d_model),
        "W_v": (n_kv_heads * head_dim, vdim or kdim or d_model),
        "W_o": (d_model, n_heads * head_dim),
    }


class MultiHeadAttention:
    """Concat(head_1 ... head_h) W_o^T, where head_i attends with its slice of W_q, W_k and W_v.

    n_kv_heads: fewer than `n_heads` for grouped heads.
    head_dim: default `d_model // n_heads`.
    kdim, vdim: the widths of `key_input` and `value_input`, if not `d_model`.
    bias: True for all four projections, or the names of those that have one, such as ["W_q"].
    rotary_frequencies: turns pair i of each query and key head by position * frequencies[i].
        With n of them, pair i is the elements (i, i + n), or (2i, 2i + 1) if `rotary_interleaved`.
    allow_bf16_arithmetic: lets a float32 layer round the operands of its projections to bfloat16
        on CPUs that multiply those faster.
    dtype: of the parameters. The result has the dtype of the input.
    seed: for the initial weights, which are drawn as `torch.nn.Linear` draws them.

    `parameters` maps "W_q.weight", "W_q.bias" and so on to the arrays that each call reads, so a
    change to one counts at the next call.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        *,
        n_kv_heads: int | None = None,
        head_dim: int | None = None,
        kdim: int | None = None,
        vdim: int | None = None,
        bias: bool | list[str] | tuple[str, ...] = False,
        rotary_frequencies: ArrayLike | None = None,
        rotary_interleaved: bool = False,
        allow_bf16_arithmetic: bool = False,
        dtype: DTypeLike = np.float32,
        seed: int | None = None,
    ) -> None:
        shapes = projection_shapes(d_model, n_heads, n_kv_heads, head_dim, kdim, vdim)
        biased = bias if isinstance(bias, list | tuple) else PROJECTIONS if bias else ()
        if unknown := set(biased) - set(PROJECTIONS):
            raise ValueError(f"bias names {sorted(unknown)}; the projections are {PROJECTIONS}")
        self.dtype = np.dtype(dtype)
        if self.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise TypeError(f"dtype is {self.dtype}; use float32, bfloat16, float16 or float64")
        self.d_model = d_model
        self.n_heads = n_heads
        self.n_kv_heads = n_kv_heads or n_heads
        self.head_dim = shapes["W_q"][0] // n_heads
        self.rotary_frequencies = (
            None if rotary_frequencies is None else np.array(rotary_frequencies, np.float64)
        )
        self.rotary_interleaved = rotary_interleaved
        self.allow_bf16_arithmetic = allow_bf16_arithmetic

        random = np.random.default_rng(seed)
        self.parameters: dict[str, Array] = {}
        for name, (rows, columns) in shapes.items():
            parts = {"weight": (rows, columns)} | ({"bias": (rows,)} if name in biased else {})
            for part, shape in parts.items():
                values = (2 * random.random(shape, np.float32) - 1) * columns**-0.5
                self.parameters[f"{name}.{part}"] = values.astype(self.dtype, copy=False)

    def state_dict(self) -> dict[str, Array]:
        return dict(self.parameters)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies every parameter from arrays or PyTorch tensors, or fails and changes none."""
        missing = sorted(self.parameters.keys() - state.keys())
        unexpected = sorted(state.keys() - self.parameters.keys())
        if missing or unexpected:
            raise ValueError(f"the state dict lacks {missing} and has no place for {unexpected}")
        loaded = {}
        for name, old in self.parameters.items():
            values = state[name]
            if hasattr(values, "detach"):  # NumPy reads neither a parameter nor PyTorch's bfloat16
                values = values.detach().cpu()
                values = (values.float() if values.itemsize == 2 else values).numpy()
            loaded[name] = np.array(values, self.dtype, order="C")
            if loaded[name].shape != old.shape:
                raise ValueError(f"{name} has shape {loaded[name].shape}; expected {old.shape}")
        self.parameters.update(loaded)

    def new_cache(
        self,
        sequences: int,
        capacity: int,
        *,
        page_size: int | None = None,
        pages: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> KVCache:
        """An empty `KVCache` that fits this layer."""
        return KVCache(
            sequences,
            self.n_kv_heads,
            self.head_dim,
            capacity,
            page_size=page_size,
            pages=pages,
            dtype=self.dtype if dtype is None else dtype,
        )

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        key_input: ArrayLike | None = None,
        value_input: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        cache: KVCache | None = None,
        counts: ArrayLike | None = None,
        return_lse: bool = False,
        return_weights: bool = False,
        statistics: Probes | None = None,
        **options: Unpack[Options],  # type: ignore[misc]
    ) -> Any:
        """Applies the layer to x, (..., queries, d_model).

        key_input, value_input: (..., keys, width) for cross-attention. Keys default to x, and
            values to the keys' input.
        positions: (..., queries) rotary positions. Default: each token's index in its sequence.
        cache: the tokens of x, (sequences, tokens, d_model), join it and attend to all of it.
            Pass `causal=True` for a prompt.
        counts: with `cache`, how many tokens of each right-padded sequence are real.

        `mask`, the other keywords and the result are as in `multihead.attention`.
        """
        fields: Fields = {"mask": mask, **options}
        draw_seed(fields)
        layer = (
            self.n_heads,
            *map(self.parameters.get, _PARAMETERS),
            self.rotary_frequencies,
            self.rotary_interleaved,
            self.allow_bf16_arithmetic,
        )
        io = {
            "x": x,
            "key_input": key_input,
            "value_input": value_input,
            "positions": positions,
            "counts": counts,
        }
        if cache is not None:
            io["cache"] = cache._handle
        with _NO_LOCK if cache is None else cache._lock:
            if not (return_lse or return_weights or statistics is not None):
                return _native.layer_forward(layer, io, fields)
            x = np.asarray(x)
            further = _outputs.add_outputs(
                fields,
                empty,
                x,
                (*x.shape[:-2], self.n_heads, *x.shape[-2:-1]),
                _key_count(x if key_input is None else np.asarray(key_input), cache, counts),
                lse=return_lse,
                weights=return_weights,
                probes=statistics,
            )
            return (_native.layer_forward(layer, io, fields), *further)

    def __repr__(self) -> str:
        return (
            f"MultiHeadAttention(d_model={self.d_model}, n_heads={self.n_heads}, "
            f"n_kv_heads={self.n_kv_heads}, head_dim={self.head_dim}, dtype={self.dtype})"
        )


def _key_count(key_input: Array, cache: KVCache | None, counts: ArrayLike | None) -> int:
    tokens = _outputs.key_count(key_input, {})
    if cache is None:
        return tokens
    return int((cache.lengths + np.asarray(tokens if counts is None else counts)).max(initial=0))
