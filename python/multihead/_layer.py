"""The attention layer on NumPy arrays."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native, _outputs
from ._attention import Array, draw_seed, empty
from ._cache import KVCache
from ._outputs import Fields
from ._types import LayerOptions, Probes

PROJECTIONS = ("W_q", "W_k", "W_v", "W_o")

# What the extension calls each parameter.
_FIELDS = {f"W_{p}.{part}": f"{p}_{part}" for p in "qkvo" for part in ("weight", "bias")}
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


def biased_projections(bias: bool | list[str] | tuple[str, ...]) -> tuple[str, ...]:
    if not isinstance(bias, list | tuple):
        return PROJECTIONS if bias else ()
    if unknown := set(bias) - set(PROJECTIONS):
        raise ValueError(f"bias names {sorted(unknown)}; the projections are {PROJECTIONS}")
    return tuple(bias)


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
        biased = biased_projections(bias)
        if np.dtype(dtype).name not in ("float16", "bfloat16", "float32", "float64"):
            raise TypeError(f"dtype is {dtype}; use float32, bfloat16, float16 or float64")
        random = np.random.default_rng(seed)
        parameters = {}
        for name, (rows, columns) in shapes.items():
            parts = {"weight": (rows, columns)} | ({"bias": (rows,)} if name in biased else {})
            for part, shape in parts.items():
                values = (2 * random.random(shape, np.float32) - 1) * columns**-0.5
                parameters[f"{name}.{part}"] = values.astype(dtype, copy=False)
        self._adopt(
            parameters, n_heads, rotary_frequencies, rotary_interleaved, allow_bf16_arithmetic
        )

    @classmethod
    def from_state_dict(
        cls,
        state: Mapping[str, Any],
        n_heads: int,
        *,
        rotary_frequencies: ArrayLike | None = None,
        rotary_interleaved: bool = False,
        allow_bf16_arithmetic: bool = False,
    ) -> Self:
        """A layer that reads these arrays where they lie. Its sizes follow from their shapes."""
        _check_names(state, required=[f"{name}.weight" for name in PROJECTIONS], allowed=_FIELDS)
        parameters = {name: _as_array(values) for name, values in state.items()}
        layer = cls.__new__(cls)
        layer._adopt(
            parameters, n_heads, rotary_frequencies, rotary_interleaved, allow_bf16_arithmetic
        )
        return layer

    def _adopt(
        self,
        parameters: dict[str, Array],
        n_heads: int,
        rotary_frequencies: ArrayLike | None,
        rotary_interleaved: bool,
        allow_bf16_arithmetic: bool,
    ) -> None:
        query, key = parameters["W_q.weight"], parameters["W_k.weight"]
        if query.ndim != 2 or not 0 < n_heads <= len(query) or len(query) % n_heads:
            raise ValueError(f"W_q.weight {query.shape} does not split into {n_heads} heads")
        self.parameters = parameters
        self.dtype = query.dtype
        self.d_model = query.shape[1]
        self.n_heads = n_heads
        self.head_dim = len(query) // n_heads
        self.n_kv_heads = len(key) // self.head_dim
        self.rotary_frequencies = (
            None if rotary_frequencies is None else np.array(rotary_frequencies, np.float64)
        )
        self.rotary_interleaved = rotary_interleaved
        self.allow_bf16_arithmetic = allow_bf16_arithmetic

    def state_dict(self) -> dict[str, Array]:
        return dict(self.parameters)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copies every parameter from arrays or PyTorch tensors, or fails and changes none."""
        _check_names(state, required=self.parameters, allowed=self.parameters)
        loaded = {}
        for name, old in self.parameters.items():
            loaded[name] = np.array(_as_array(state[name]), old.dtype, order="C")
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
            value_dim=len(self.parameters["W_v.weight"]) // self.n_kv_heads,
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
        **options: Unpack[LayerOptions],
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
        arguments: Fields = {_FIELDS[name]: array for name, array in self.parameters.items()}
        arguments.update(
            heads=self.n_heads,
            rotary_frequencies=self.rotary_frequencies,
            rotary_interleaved=self.rotary_interleaved,
            allow_bf16_arithmetic=self.allow_bf16_arithmetic,
            x=x,
            key_input=key_input,
            value_input=value_input,
            positions=positions,
            cache=cache and cache._handle,
            counts=counts,
        )
        with _NO_LOCK if cache is None else cache._lock:
            if not (return_lse or return_weights or statistics is not None):
                return _native.layer_forward(arguments, fields)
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
            return (_native.layer_forward(arguments, fields), *further)

    def __repr__(self) -> str:
        return (
            f"MultiHeadAttention(d_model={self.d_model}, n_heads={self.n_heads}, "
            f"n_kv_heads={self.n_kv_heads}, head_dim={self.head_dim}, dtype={self.dtype})"
        )


def _check_names(state: Iterable[str], required: Iterable[str], allowed: Iterable[str]) -> None:
    if missing := sorted(set(required) - set(state)):
        raise ValueError(f"the state dict lacks {', '.join(missing)}")
    if unexpected := sorted(set(state) - set(allowed)):
        raise ValueError(f"the layer has no place for {', '.join(unexpected)}")


def _as_array(values: Any) -> Array:
    if hasattr(values, "detach"):  # NumPy reads neither PyTorch's parameters nor its bfloat16
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(
            force=True
        )
    return np.asarray(values)


def _key_count(key_input: Array, cache: KVCache | None, counts: ArrayLike | None) -> int:
    tokens = _outputs.key_count(key_input, {})
    if cache is None:
        return tokens
    return int((cache.lengths + np.asarray(tokens if counts is None else counts)).max(initial=0))
