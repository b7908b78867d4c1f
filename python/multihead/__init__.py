"""Multi-head attention on NumPy arrays. `multihead.torch` has the same for PyTorch."""

from ._attention import attention, attention_backward, attention_weights, merge
from ._cache import CacheContents, KVCache
from ._layer import MultiHeadAttention, rotary_frequencies
from ._native import (
    CacheFullError,
    __version__,
    available_isas,
    get_isa,
    get_num_threads,
    measure_peak,
    release_memory,
    set_isa,
    set_num_threads,
)
from ._types import STATISTICS, Gradients, Options, Probes, Statistics

__all__ = [
    "STATISTICS",
    "CacheContents",
    "CacheFullError",
    "Gradients",
    "KVCache",
    "MultiHeadAttention",
    "Options",
    "Probes",
    "Statistics",
    "__version__",
    "attention",
    "attention_backward",
    "attention_weights",
    "available_isas",
    "get_isa",
    "get_num_threads",
    "measure_peak",
    "merge",
    "release_memory",
    "rotary_frequencies",
    "set_isa",
    "set_num_threads",
]
