"""The KV cache on NumPy arrays."""

import threading
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from . import _native, _outputs
from ._attention import Array, draw_seed, empty
from ._types import Options, Probes


class CacheContents(NamedTuple):
    """Read-only views of a cache's own memory. They follow every later change."""

    k: Array  # (pages, kv_heads, page_size, dim)
    v: Array
    k_scales: Array | None  # (pages, kv_heads, page_size), for int8
    v_scales: Array | None
    block_table: Array  # (sequences, pages per sequence); -1 where unused
    lengths: Array  # (sequences)


class KVCache:
    """Keys and values of a batch of growing sequences.

    capacity: the most tokens in one sequence.
    page_size: tokens in a page. Default: `capacity`, so that a sequence is contiguous.
    pages: pages in the pool. Default: enough to fill every sequence.
    dtype: a float dtype, or int8 for 8 bits and one scale for each row of a head.

    A call that fails, with `CacheFullError` or otherwise, leaves the cache as it was.
    """

    def __init__(
        self,
        sequences: int,
        kv_heads: int,
        dim: int,
        capacity: int,
        *,
        value_dim: int | None = None,
        page_size: int | None = None,
        pages: int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self._handle = _native.cache_create(
            sequences, kv_heads, dim, value_dim or 0, capacity, page_size or 0, pages or 0, dtype
        )
        # The extension releases the GIL, and the library leaves it to us to order changes.
        self._lock = threading.Lock()
        self.capacity = capacity
        self.contents = CacheContents(*_native.cache_view(self._handle))

    @property
    def lengths(self) -> Array:
        """The number of tokens that each sequence holds now."""
        return self.contents.lengths.copy()

    def append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike | None = None) -> None:
        """Appends k and v, (sequences, kv_heads, tokens, dim).

        With `counts`, each sequence takes only that many of its first tokens.
        """
        with self._lock:
            _native.cache_append(self._handle, k, v, counts)

    def truncate(self, lengths: ArrayLike) -> None:
        """Shortens the sequences to `lengths`: one for all, or one for each. 0 empties them."""
        with self._lock:
            _native.cache_truncate(self._handle, lengths)

    def reorder(self, sources: ArrayLike) -> None:
        """Makes sequence i what sequence `sources[i]` was, for beam search or a shared prefix."""
        with self._lock:
            _native.cache_reorder(self._handle, sources)

    def attention(
        self,
        q: ArrayLike,
        *,
        return_lse: bool = False,
        return_weights: bool = False,
        return_normalizer: bool = False,
        statistics: Probes | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """`multihead.attention` of q, (sequences, heads, queries, dim) or packed, over the cache.

        Pass `causal=True` when q holds more than one token of a sequence.
        """
        fields: _outputs.Fields = dict(options)
        draw_seed(fields)
        with self._lock:
            if not (return_lse or return_weights or return_normalizer or statistics is not None):
                return _native.cache_attention(self._handle, q, fields)
            q = np.asarray(q)
            further = _outputs.add_outputs(
                fields,
                empty,
                q,
                q.shape[:-1],
                int(self.contents.lengths.max(initial=0)),
                lse=return_lse,
                weights=return_weights,
                normalizer=return_normalizer,
                probes=statistics,
            )
            return (_native.cache_attention(self._handle, q, fields), *further)

    def __repr__(self) -> str:
        return (
            f"KVCache(lengths={self.lengths.tolist()}, capacity={self.capacity}, "
            f"dtype={self.contents.k.dtype})"
        )
