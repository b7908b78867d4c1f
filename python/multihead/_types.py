"""The options and results that the NumPy and PyTorch interfaces share."""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeAlias, TypedDict, TypeVar

Array = TypeVar("Array")

# An array or tensor, or a list of numbers.
Values: TypeAlias = Any

# In the order of mha_statistic, where each is defined.
STATISTICS = (
    "previous",
    "next",
    "duplicate",
    "induction",
    "uniformity",
    "sink",
    "sink_chance",
    "distance",
)


class LayerOptions(TypedDict, total=False):
    """The `Options` that a layer takes as keywords, beside its `mask`."""

    causal: bool | None
    q_offset: int | Values | None
    window: tuple[int | None, int | None] | None
    kv_lens: Values | None
    scale: float | None
    softcap: float | None
    alibi: Values | None
    sinks: Values | None
    gates: Values | None
    dropout: float | None
    seed: int | None
    q_starts: Values | None
    kv_starts: Values | None
    threads: int | None


class Options(LayerOptions, total=False):
    """The keywords of every call that attends. None means the default.

    Shapes broadcast from the right, and "..." stands for the batch axes of q.

    mask: (..., heads, queries, keys). Boolean: True attends. Float: added, and -inf hides.
    causal: hide the keys after the query's position.
    q_offset: an int or (...) ints. Query i has the key position i + q_offset. By default the
        last query meets the last valid key; PyTorch's `is_causal` is offset 0.
    window: (left, right), the keys seen on each side of the query's own. None has no limit.
    kv_lens: (...) ints. Keys from this index on are never read.
    scale: multiplies the scores. Default: 1 / sqrt(dim of q).
    softcap: score = softcap * tanh(score / softcap).
    alibi: (..., heads) slopes. Adds -slope * |position - key|.
    sinks: (..., heads) logits that join each softmax and have no value.
    gates: (..., heads) factors on the heads' outputs. 0 turns a head off.
    dropout: the share of weights set to zero.
    seed: decides which weights are dropped. Default: a new one for each call.
    q_starts, kv_starts: (n + 1) ints, where the n sequences of a packed batch start and end.
    block_table: (..., pages per sequence) ints, for k and v stored as
        (pages, kv_heads, page_size, dim). Needs `kv_lens`. Forward only.
    k_scales, v_scales: one float32 for each row of int8 k and v. Forward only.
    threads: for this call alone.
    """

    mask: Values | None
    block_table: Values | None
    k_scales: Values | None
    v_scales: Values | None


@dataclass(frozen=True, kw_only=True)
class Probes:
    """What to measure of each head while attention runs. `Probes()` gives the means alone.

    tokens: (..., keys) ids, for the duplicate and induction statistics.
    sink_keys: (..., keys) booleans, for the sink statistic. Default: key 0.
    counted: (..., queries) booleans. False leaves a query out of the means.
    pair_keys: (..., queries, n) keys whose weights are wanted. A negative entry gives 0.
    top: how many of each query's strongest keys are wanted.
    """

    tokens: Values | None = None
    sink_keys: Values | None = None
    counted: Values | None = None
    pair_keys: Values | None = None
    top: int = 0


@dataclass(frozen=True)
class Statistics(Generic[Array]):
    """What `Probes` asked for. `statistics["induction"]` is that mean, shaped (..., heads).

    means: (..., heads, len(STATISTICS)) float64. NaN where no query counted.
    counts: shaped like `means`, the number of queries behind each.
    pair_weights: (..., heads, queries, n), the weights on `Probes.pair_keys`.
    top_keys, top_weights: (..., heads, queries, top), strongest first. Spare places hold -1 and 0.
    """

    means: Array
    counts: Array
    pair_weights: Array | None = None
    top_keys: Array | None = None
    top_weights: Array | None = None

    def __getitem__(self, name: str) -> Array:
        if name not in STATISTICS:
            raise KeyError(f"{name!r} is not one of {', '.join(STATISTICS)}")
        means: Any = self.means
        return means[..., STATISTICS.index(name)]


class Gradients(NamedTuple, Generic[Array]):
    """Gradients of a loss, each shaped like the input that it is named after."""

    q: Array
    k: Array
    v: Array
    mask: Array | None
    sinks: Array | None
