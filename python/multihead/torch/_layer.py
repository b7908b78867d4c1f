"""The attention layer as a PyTorch module."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks

from .._cache import KVCache
from .._layer import PROJECTIONS, biased_projections, projection_shapes
from .._outputs import Fields
from .._types import LayerOptions, Probes
from . import _composite, _launch, _routes
from ._attention import attend, trains_gates
from ._operators import Operator, normalize_options
from ._routes import AUTOCAST, FOREIGN, RECORDED, TRACED, choose, kernels

_OPERAND_TYPES = {
    "x": "Tensor",
    "key_input": "Tensor?",
    "value_input": "Tensor?",
    # "qkv" is the three input projections in one tensor, as nn.MultiheadAttention keeps them.
    **{f"{p}_{part}": "Tensor?" for p in (*"qkvo", "qkv") for part in ("weight", "bias")},
}

_PROJECTION_FIELDS = [(f"W_{p}", f"{p}_weight", f"{p}_bias") for p in "qkvo"]

_operator = Operator(
    name="layer",
    argument_types={
        **_OPERAND_TYPES,
        "heads": "int",
        "positions": "Tensor?",
        "rotary_frequencies": "Tensor?",
        "rotary_interleaved": "bool?",
        "allow_bf16_arithmetic": "bool?",
    },
    result="y",
    saved=("normalizer", *_launch.LAYER_SAVED),
    backward_reads_result=False,
    forward=_launch.layer_forward,
    backward=_launch.layer_backward,
    composite=_composite.layer,
)


def apply_layer(
    arguments: Fields,
    options: Fields,
    lse: bool = False,
    weights: bool = False,
    probes: Probes | None = None,
) -> Sequence[Any]:
    """Returns y and what else is asked for. `arguments` holds the weights, and no None."""
    route = choose(*arguments.values(), *options.values())
    if not (route or lse or weights or probes is not None or options.get("dropout")):
        return [kernels.layer_forward(arguments, options)]

    options = normalize_options(options, arguments["x"])
    if route & FOREIGN or probes is not None or (route & RECORDED and trains_gates(options)):
        projections = _composite.linear_projections(arguments)
        return apply_projections(projections, arguments, options, lse, weights, probes)
    if route & AUTOCAST:
        arguments = _autocast(arguments)
    _routes.draw_seed(options)
    return _operator(route, arguments, options, lse, weights)


def _autocast(arguments: Fields) -> Fields:
    return {n: _routes.autocast(x) if n in _OPERAND_TYPES else x for n, x in arguments.items()}


def apply_projections(
    projections: Sequence[_composite.Project],
    arguments: Fields,
    options: Fields,
    lse: bool = False,
    weights: bool = False,
    probes: Probes | None = None,
) -> Sequence[Any]:
    """`apply_layer` with any four functions in place of the weights."""

    def core(q: Tensor, k: Tensor, v: Tensor, options: Fields) -> Sequence[Any]:
        return attend(choose(q, k, v, *options.values()), q, k, v, options, lse, weights, probes)

    options = normalize_options(options, arguments["x"])
    return _composite.layer_around(core, projections, arguments, options)


def is_plain_linear(module: Any) -> bool:
    """Whether calling the module would do nothing but apply its own two parameters."""
    if type(module) is not nn.Linear:
        return False
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or module_hooks._global_forward_hooks
        or module_hooks._global_forward_pre_hooks
        or module_hooks._global_backward_hooks
        or module_hooks._global_backward_pre_hooks
        or "forward" in state
        or "weight" in state
        or "bias" in state
        or "weight" not in state["_parameters"]
        or "bias" not in state["_parameters"]
    )


def _plain_weights(layer: nn.Module) -> Fields | None:
    """The layer's weights and biases, if all its projections are plain.

    It reads the modules' own dicts: their attributes would take longer than a small layer does.
    """
    weights = {}
    for name, weight, bias in _PROJECTION_FIELDS:
        projection: Any = layer._modules.get(name)
        if not is_plain_linear(projection):
            return None
        parameters = projection._parameters
        weights[weight] = parameters["weight"]
        if parameters["bias"] is not None:
            weights[bias] = parameters["bias"]
    return weights


class MultiHeadAttention(nn.Module):
    """Four `nn.Linear` called W_q, W_k, W_v and W_o, with attention between them.

    The arguments are those of `multihead.MultiHeadAttention`, and `dropout` acts on the weights in
    training mode. The whole layer runs in the library. If a projection is hooked, parametrized or
    replaced, the projections are called as modules and only the attention runs there.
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
        dropout: float = 0.0,
        rotary_frequencies: Any | None = None,
        rotary_interleaved: bool = False,
        allow_bf16_arithmetic: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout is {dropout}; it must be in [0, 1]")
        shapes = projection_shapes(d_model, n_heads, n_kv_heads, head_dim, kdim, vdim)
        biased = biased_projections(bias)

        def linear(name: str) -> nn.Linear:
            rows, columns = shapes[name]
            return nn.Linear(columns, rows, bias=name in biased, device=device, dtype=dtype)

        self.W_q, self.W_k, self.W_v, self.W_o = map(linear, PROJECTIONS)
        self.d_model = d_model
        self.n_heads = n_heads
        self.n_kv_heads = n_kv_heads or n_heads
        self.head_dim = shapes["W_q"][0] // n_heads
        self.dropout = dropout
        # Not a buffer, which .bfloat16() would round and so move every position.
        self.rotary_frequencies = rotary_frequencies
        if rotary_frequencies is not None and not isinstance(rotary_frequencies, nn.Parameter):
            self.rotary_frequencies = torch.as_tensor(
                rotary_frequencies, dtype=torch.float64, device="cpu"
            )
        self.rotary_interleaved = rotary_interleaved
        self.allow_bf16_arithmetic = allow_bf16_arithmetic

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        key_input: Tensor | None = None,
        value_input: Tensor | None = None,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        counts: Tensor | Sequence[int] | None = None,
        return_lse: bool = False,
        return_weights: bool = False,
        statistics: Probes | None = None,
        **options: Unpack[LayerOptions],
    ) -> Any:
        """Applies the layer to x, (..., queries, d_model), as `multihead.MultiHeadAttention` does.

        A boolean `mask` attends where it is True. `cache` is for inference with plain projections.
        """
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        fields: Fields = {"mask": mask, **options}
        if self.training and self.dropout:
            fields.setdefault("dropout", self.dropout)
        weights = _plain_weights(self)
        plain = weights is not None
        arguments: Fields = {"x": x, "heads": self.n_heads, **(weights or {})}
        if key_input is not None:
            arguments["key_input"] = key_input
        if value_input is not None:
            arguments["value_input"] = value_input
        if positions is not None:
            arguments["positions"] = torch.as_tensor(positions, device=x.device)
        if self.rotary_frequencies is not None:
            arguments["rotary_frequencies"] = self.rotary_frequencies
            arguments["rotary_interleaved"] = self.rotary_interleaved
        if self.allow_bf16_arithmetic:
            arguments["allow_bf16_arithmetic"] = True

        if cache is not None or counts is not None:
            if not plain or return_lse or return_weights or statistics is not None:
                raise NotImplementedError(
                    "a cache works with plain nn.Linear projections, and returns y alone"
                )
            return _step(arguments, fields, cache, counts)
        if plain:
            results = apply_layer(arguments, fields, return_lse, return_weights, statistics)
        else:
            projections = [self.W_q, self.W_k, self.W_v, self.W_o]
            results = apply_projections(
                projections, arguments, fields, return_lse, return_weights, statistics
            )
        return results[0] if len(results) == 1 else tuple(results)

    def extra_repr(self) -> str:
        return f"n_heads={self.n_heads}, n_kv_heads={self.n_kv_heads}, dropout={self.dropout}"


def _step(arguments: Fields, options: Fields, cache: KVCache | None, counts: Any) -> Tensor:
    if cache is None:
        raise ValueError("counts needs a cache; kv_lens hides padding without one")
    route = choose(*arguments.values(), *options.values())
    if route & (FOREIGN | RECORDED):
        raise NotImplementedError("a cache works on plain CPU tensors, under torch.no_grad()")
    if route & (AUTOCAST | TRACED):
        arguments = _autocast(arguments)
    _routes.draw_seed(options)
    with cache._lock:
        return kernels.layer_forward(
            {**arguments, "cache": cache._handle, "counts": counts}, options
        )
