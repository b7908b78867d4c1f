"""Runs existing nn.MultiheadAttention modules on the library."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from .._outputs import Fields
from . import _composite
from ._layer import apply_layer, apply_projections, is_plain_linear
from ._routes import FOREIGN, RECORDED, choose

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model) -> Model:
    """Makes every `nn.MultiheadAttention` in `model` run on the library, and returns the model.

    The modules change in place. They keep their parameters, hooks, state dict and interface, and
    stay instances of their class.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and not isinstance(module, ConvertedAttention):
            converted = _converted_class(parametrize.type_before_parametrizations(module))
            if parametrize.is_parametrized(module):
                # Parametrizations live in a class of their own, which must stay outermost.
                converted = type(type(module).__name__, (converted,), dict(vars(type(module))))
            module.__class__ = converted
            module.register_forward_pre_hook(_keep_in_use)
        elif type(module) is nn.TransformerEncoderLayer:
            module.__class__ = ConvertedEncoderLayer
    return model


def _keep_in_use(module: nn.Module, inputs: Any) -> None:
    """nn.TransformerEncoderLayer skips its attention module in eval mode, unless it has a hook."""


class ConvertedEncoderLayer(nn.TransformerEncoderLayer):
    """Keeps the in-place activation of the eval path that `convert` turns off.

    On short inputs, a second tensor of that size costs more than the faster attention saves.
    """

    def _ff_block(self, x: Tensor) -> Tensor:
        is_relu = self.activation is functional.relu
        if (
            torch.is_grad_enabled()
            or not (is_relu or self.activation is functional.gelu)
            or not is_plain_linear(self.linear1)
        ):
            return super()._ff_block(x)
        hidden = self.linear1(x)
        hidden = hidden.relu_() if is_relu else torch.ops.aten.gelu_(hidden)
        return self.dropout2(self.linear2(self.dropout(hidden)))


@functools.cache
def _converted_class(original: type) -> type["ConvertedAttention"]:
    """A user's subclass stays in front, and reaches our forward wherever it reached PyTorch's."""
    if original is nn.MultiheadAttention:
        return ConvertedAttention

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_converted, (original,), module.__getstate__()

    return type(original.__name__, (original, ConvertedAttention), {"__reduce_ex__": reduce})


def _new_converted(original: type) -> "ConvertedAttention":
    return object.__new__(_converted_class(original))


class ConvertedAttention(nn.MultiheadAttention):
    """What `convert` turns an `nn.MultiheadAttention` into."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        unmasked = key_padding_mask is None and attn_mask is None
        if query.is_nested and query is key is value and unmasked and not need_weights:
            packed = self._forward_nested(query)
            if packed is not None:
                return packed, None
        if (
            choose(query, key, value, key_padding_mask, attn_mask) & FOREIGN
            or not self._accepts(query, key, value, key_padding_mask, attn_mask)
            or (is_causal and attn_mask is None)
        ):
            # PyTorch computes it, or says what is wrong in the words that its users know.
            return super().forward(
                query,
                key,
                value,
                key_padding_mask,
                need_weights,
                attn_mask,
                average_attn_weights,
                is_causal,
            )

        tokens_first = query.ndim == 3 and not self.batch_first
        inputs = {"x": query}
        if key is not query:
            inputs["key_input"] = key
        if value is not key:
            inputs["value_input"] = value
        if tokens_first:
            inputs = {name: tokens.transpose(0, 1) for name, tokens in inputs.items()}

        options: Fields = {"dropout": self.dropout} if self.training else {}
        if is_causal and key_padding_mask is None and not need_weights:
            options.update(causal=True, q_offset=0)  # PyTorch trusts the hint in this case only
        elif not unmasked:
            options["mask"] = self._join_masks(attn_mask, key_padding_mask, query.ndim == 3)

        apply = self._apply_with_extra_keys if self._extra_keys() else apply_layer
        y, *further = apply(inputs | self._weights(), options, weights=bool(need_weights))
        weights = further[0] if further else None
        if weights is not None and average_attn_weights:
            weights = weights.mean(-3)
        return y.transpose(0, 1) if tokens_first else y, weights

    def _weights(self) -> Fields:
        output = self.out_proj
        given = {"o_weight": output.weight, "o_bias": output.bias, "qkv_bias": self.in_proj_bias}
        if self._qkv_same_embed_dim:
            given["qkv_weight"] = self.in_proj_weight
        else:
            given["q_weight"], given["k_weight"] = self.q_proj_weight, self.k_proj_weight
            given["v_weight"] = self.v_proj_weight
        return {"heads": self.num_heads} | {n: x for n, x in given.items() if x is not None}

    def _accepts(
        self, query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, mask: Tensor | None
    ) -> bool:
        """Whether PyTorch would take these shapes. The library broadcasts more than it does."""
        if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
            return False
        widths = (query.shape[-1], key.shape[-1], value.shape[-1])
        if widths != (self.embed_dim, self.kdim, self.vdim):
            return False
        token_axis = 1 if query.ndim == 3 and self.batch_first else 0
        queries, keys = query.shape[token_axis], key.shape[token_axis]
        batch = query.shape[1 - token_axis] if query.ndim == 3 else 1
        if query.ndim == 3 and key.shape[1 - token_axis] != batch:
            return False
        if any(
            m is not None and m.dtype != torch.bool and not m.is_floating_point()
            for m in (padding, mask)
        ):
            return False
        if padding is not None and padding.shape != (batch, keys)[3 - query.ndim :]:
            return False
        if mask is None or mask.ndim == 2:
            return mask is None or mask.shape == (queries, keys)
        return mask.shape == (batch * self.num_heads, queries, keys)

    def _join_masks(self, mask: Tensor | None, padding: Tensor | None, batched: bool) -> Tensor:
        """One mask by our rule, from PyTorch's two, in which True hides."""
        if mask is not None and mask.ndim == 3 and batched:
            mask = mask.unflatten(0, (-1, self.num_heads))
        if padding is not None:
            padding = padding[..., None, None, :]
        masks = [m for m in (mask, padding) if m is not None]
        if len(masks) == 1:
            return ~masks[0] if masks[0].dtype == torch.bool else masks[0]
        first, second = masks
        if first.dtype == torch.bool:
            first, second = second, first
        if second.dtype != torch.bool:
            return first + second
        return ~(first | second) if first.dtype == torch.bool else first.where(~second, -torch.inf)

    def _extra_keys(self) -> int:
        return (self.bias_k is not None) + bool(self.add_zero_attn)

    def _apply_with_extra_keys(
        self, arguments: Fields, options: Fields, weights: bool
    ) -> Sequence[Any]:
        """add_bias_kv and add_zero_attn each append a key and a value that every query sees."""

        def extended(project: _composite.Project, learned: Tensor | None) -> _composite.Project:
            def apply(x: Tensor) -> Tensor:
                tokens = project(x)
                if learned is not None:
                    row = learned[0].to(tokens.dtype).expand(*tokens.shape[:-2], 1, -1)
                    tokens = torch.cat([tokens, row], -2)
                return functional.pad(tokens, (0, 0, 0, 1)) if self.add_zero_attn else tokens

            return apply

        q, k, v, output = _composite.linear_projections(arguments)
        if (mask := options.get("mask")) is not None:
            seen = mask.dtype == torch.bool
            options = {**options, "mask": functional.pad(mask, (0, self._extra_keys()), value=seen)}
        projections = [q, extended(k, self.bias_k), extended(v, self.bias_v), output]
        return apply_projections(projections, arguments, options, weights=weights)

    def _forward_nested(self, x: Tensor) -> Tensor | None:
        """nn.TransformerEncoder strips the padding for inference: that is a packed batch."""
        if x.layout != torch.strided or x.dim() != 3 or self._extra_keys():
            return None
        x = x.contiguous()
        tokens = x.values().view(-1, x.size(-1))
        arguments = {"x": tokens} | self._weights()
        if choose(*arguments.values()) & (FOREIGN | RECORDED):
            return None
        sizes = x._nested_tensor_size()
        starts = functional.pad(sizes[:, 0].cumsum(0), (1, 0))
        dropout = self.dropout if self.training else None
        y = apply_layer(arguments, {"q_starts": starts, "kv_starts": starts, "dropout": dropout})[0]
        return torch._nested_view_from_buffer(
            y.view(-1), sizes, x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
        )
