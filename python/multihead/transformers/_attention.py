"""The attention function: turns the arguments that a model passes into our options."""

import math
import sys
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from transformers.utils.output_capturing import _active_collector

from ..torch import attention
from ._mask import CAUSAL, EVERYTHING, LazyMask, Window

# Keywords that models hand down to every layer, and that have no bearing on attention.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "deterministic",
        "encoder_hidden_states",
        "labels",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "use_cache",
    }
)

# Keywords that would change the result although eager attention does not read them.
_REFUSED = frozenset({"block_indices", "block_table", "cache_seqlens", "head_mask"})


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The attention function of `AttentionInterface`.

    Takes (batch, heads, length, dim) tensors. Returns the output as (batch, length, heads, dim),
    and the weights if the model was called with `output_attentions`.
    """
    options = attention_options(module, query, key, attention_mask, **kwargs)
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    if not (kwargs.get("output_attentions") or _weights_asked_above()):
        out, weights = attention(query, key, value, **options), None
    elif kwargs.get("output_attentions") or not module.training or torch.compiler.is_compiling():
        out, weights = attention(query, key, value, return_weights=True, **options)
    else:
        # If checkpointing repeats this call, the request may be gone. So that it sees the same
        # both times, the weights come from a call that keeps its own tensors and draws no seed.
        with torch.random.fork_rng([]), saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            _, weights = attention(query, key, value, return_weights=True, **options)
        out = attention(query, key, value, **options)
    return out.transpose(1, 2).contiguous(), weights


def attention_options(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **others: Any,
) -> dict[str, Any]:
    """The keywords for `multihead.torch.attention` that mean what a model's arguments mean.

    Raises NotImplementedError, with its name, for an argument that has no counterpart.
    """
    for name, value in others.items():
        if name not in _BYSTANDERS and value is not None:
            _refuse_unless_unread(module, name)

    options: dict[str, Any] = {"scale": scaling}
    packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if packed:
        if cu_seq_lens_q is None or cu_seq_lens_k is None or query.shape[0] != 1:
            raise ValueError("`cu_seq_lens_q` and `cu_seq_lens_k` go together, with a batch of one")
        options["q_starts"], options["kv_starts"] = cu_seq_lens_q, cu_seq_lens_k

    # As in eager attention, a mask says all there is to say about what is visible.
    mask, window, q_offset = attention_mask, EVERYTHING, None
    if mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = _window_without_mask(causal, sliding_window)
        if query.shape[2] > 1 and not packed:
            q_offset = 0  # any further keys are the empty slots of a static cache
    elif isinstance(mask, LazyMask):
        if mask.built or mask.shape[2:] != (query.shape[2], key.shape[2]):
            mask = mask.view(mask.shape)  # a plain tensor
        else:
            window, q_offset = mask.window, mask.q_offset
            mask = None if mask.all_visible else mask.visible

    if position_bias is not None:
        mask = _add_bias(mask, position_bias)
    if mask is not None:
        options["mask"] = mask
    if window != EVERYTHING:
        options["causal"], options["q_offset"] = window[1] == 0, q_offset
        if window != CAUSAL:
            options["window"] = window
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if dropout and getattr(module, "training", True):
        options["dropout"] = dropout
    return options


def _window_without_mask(causal: bool, sliding_window: int | None) -> Window:
    if sliding_window is None:
        return CAUSAL if causal else EVERYTHING
    if sliding_window < 1:
        raise ValueError(f"`sliding_window` is {sliding_window}; it must be at least 1")
    side = sliding_window - 1  # transformers counts the query's own key
    return (side, 0 if causal else side)


def _add_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _refuse_unless_unread(module: torch.nn.Module, name: str) -> None:
    """Lets an unknown keyword pass only if the model's own eager attention would ignore it too."""
    source = sys.modules.get(type(module).__module__)
    code = getattr(getattr(source, "eager_attention_forward", None), "__code__", None)
    if name in _REFUSED or code is None or name in code.co_varnames or name in code.co_consts:
        raise NotImplementedError(
            f'attn_implementation="multihead" does not compute the argument `{name}` that '
            f'{type(module).__name__} passes; use attn_implementation="eager"'
        )


def _weights_asked_above() -> bool:
    """Whether `output_attentions` is on in a model that does not pass it down, as many do not."""
    compiling = torch.compiler.is_compiling()
    collected = _active_collector.global_var if compiling else _active_collector.get()
    if collected is not None:
        return any(name.endswith("attentions") for name in collected)
    # Without a collector, as in Falcon, only the attention module's own argument tells.
    return not compiling and bool(sys._getframe(2).f_locals.get("output_attentions"))
