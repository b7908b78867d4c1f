"""Attention split over the ranks of a `torch.distributed` process group, by heads or by tokens."""

from ._heads import HeadParallelAttention
from ._ring import ring_attention

__all__ = ["HeadParallelAttention", "ring_attention"]
