"""PyTorch's compiled FlexAttention, for masks that hide whole blocks."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..cases import Case
from ..data import Tensors
from . import Call, Paths
from .pytorch import around_core, as_tensors

VERSION = torch.__version__


def _call(case: Case, inputs: Tensors) -> Call:
    tensors = as_tensors(case, inputs)
    first, end = (
        torch.from_numpy(keys).expand(case.batch, case.q_len).contiguous()
        for keys in case.visible_keys(case.positions)
    )

    def is_visible(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[sequence, query]) & (key < end[sequence, query])

    blocks = create_block_mask(is_visible, case.batch, None, case.q_len, case.kv_len, device="cpu")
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
    return {"compiled": lambda: _call(case, inputs)}
