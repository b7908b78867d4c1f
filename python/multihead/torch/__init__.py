"""Multi-head attention on PyTorch tensors: differentiable, and a drop-in for PyTorch's own."""

from .._types import Gradients, Options, Probes, Statistics
from ._attention import attention, scaled_dot_product_attention
from ._convert import ConvertedAttention, convert
from ._layer import MultiHeadAttention
from ._parts import attention_backward, attention_forward, attention_weights, merge

__all__ = [
    "ConvertedAttention",
    "Gradients",
    "MultiHeadAttention",
    "Options",
    "Probes",
    "Statistics",
    "attention",
    "attention_backward",
    "attention_forward",
    "attention_weights",
    "convert",
    "merge",
    "scaled_dot_product_attention",
]
