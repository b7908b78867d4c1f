"""PyTorch's scaled_dot_product_attention, and what all contenders on tensors share."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from ..cases import SOFTCAP, Array, Case
from ..data import WEIGHTS, Tensors, numpy_dtype, output_shapes, trained_inputs
from . import Call, Paths, peer_mask

VERSION = torch.__version__

Core: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def as_tensor(array: Array) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_tensors(case: Case, inputs: Tensors) -> dict[str, Tensor]:
    """Also sets PyTorch up for the case."""
    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(case.is_training)
    trained = trained_inputs(case)
    return {name: as_tensor(x).requires_grad_(name in trained) for name, x in inputs.items()}


def call_of(case: Case, tensors: dict[str, Tensor], forward: Callable[[], Tensor]) -> Call:
    """Adds the backward pass, if the case has one."""
    trained = [tensors[name] for name in trained_inputs(case)]

    def train() -> tuple[Tensor, ...]:
        out = forward()
        return out, *torch.autograd.grad(out, trained, tensors["d_out"])

    def outputs(results: Tensor | tuple[Tensor, ...]) -> Tensors:
        each = results if isinstance(results, tuple) else (results,)
        return {
            name: result.detach().float().numpy().astype(numpy_dtype(case.dtype), copy=False)
            for name, result in zip(output_shapes(case), each, strict=True)
        }

    return Call(train if trained else forward, outputs)


def around_core(case: Case, tensors: dict[str, Tensor], core: Core) -> Call:
    """The case's operation, with `core` as its attention."""
    if not case.is_layer:
        q, k, v = tensors["q"], tensors["k"], tensors["v"]
        return call_of(case, tensors, lambda: core(q, k, v))
    x = tensors["x"]
    *projections, w_o = (tensors[name] for name in WEIGHTS)
    split = (case.batch, case.q_len, -1, case.head_dim)

    def layer() -> Tensor:
        q, k, v = [linear(x, weight).view(split).transpose(1, 2) for weight in projections]
        if case.op == "step":
            k, v = tensors["k"], tensors["v"]
        return linear(core(q, k, v).transpose(1, 2).flatten(2), w_o)

    return call_of(case, tensors, layer)


def paths(case: Case, inputs: Tensors) -> Paths:
    tensors = as_tensors(case, inputs)
    causal, array = peer_mask(case, inputs)
    bias = None if array is None else as_tensor(array)
    dropout, group = case.dropout, case.heads // case.kv_heads
    if causal and case.option == "softcap":
        bias = torch.full((case.q_len, case.kv_len), -torch.inf).triu(1).to(tensors["q"].dtype)

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, bias, dropout, causal, enable_gqa=group > 1)

    def sdpa_with_sinks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        out, lse = flash(q, k, v, is_causal=causal, attn_mask=bias)
        return out.mul_(torch.sigmoid(lse - tensors["sinks"][:, None])[..., None])

    def softcapped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        by_kv_head = (case.batch, case.kv_heads, group * case.q_len, -1)
        scores = (q * (case.head_dim**-0.5 / SOFTCAP)).reshape(by_kv_head) @ k.mT
        scores = scores.view(*q.shape[:3], -1).tanh() * SOFTCAP
        weights = (scores if bias is None else scores.add_(bias)).softmax(-1)
        weights = torch.nn.functional.dropout(weights, dropout)
        return (weights.view(by_kv_head) @ v).view(q.shape)

    special = {"softcap": ("matmul", softcapped), "sinks": ("SDPA", sdpa_with_sinks)}
    name, core = special.get(case.option, ("SDPA", sdpa))
    return {name: lambda: around_core(case, tensors, core)}
