"""PyTorch's compiled FlexAttention, for masks that hide whole blocks."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..cases import Case
from ..data import Tensors
from . import Call, Paths
from .pytorch import around_core, as_tensors

VERSION = torch.__version__
BLOCK_SIZES = (64, 128)


def _mask_rule(case: Case) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    """Whether (sequence, head, query, key) is visible, in arithmetic where that can say it."""
    past = case.kv_len - case.q_len
    match case.mask_kind:
        case "lengths" | "padding":
            lengths = torch.from_numpy(case.lengths)
            return lambda b, h, i, j: j < lengths[b]
        case "local" | "window":
            size = case.mask_size
            return lambda b, h, i, j: (j <= i + past) & (j > i + past - size)
        case "documents":
            first = torch.from_numpy(case.visible_keys(case.positions)[0][0])
            return lambda b, h, i, j: (j <= i + past) & (j >= first[i])
    return lambda b, h, i, j: j <= i + past


def _call(case: Case, inputs: Tensors, block_size: int) -> Call:
    tensors = as_tensors(case, inputs)
    sizes = case.batch, None, case.q_len, case.kv_len
    blocks = create_block_mask(_mask_rule(case), *sizes, device="cpu", BLOCK_SIZE=block_size)
    grouped = case.heads != case.kv_heads
    torch.compiler.reset()  # or enough shapes would reach the limit on recompilations
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def core(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return compiled(q, k, v, block_mask=blocks, enable_gqa=grouped)

    call = around_core(case, tensors, core)
    call.run()  # compiles, or finds the kernel in PyTorch's cache on disk
    return call


def paths(case: Case, inputs: Tensors) -> Paths:
    # SDPA skips the blocks behind its causal flag itself, and in less time.
    hides_blocks = case.mask not in ("none", "causal", "random", "bias") and case.q_len > 1
    if case.op != "forward" or case.option != "plain" or not hides_blocks:
        return {}
    return {f"blocks of {size}": partial(_call, case, inputs, size) for size in BLOCK_SIZES}
