"""The scores that the attention kernel gathers, added up over sequences."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._types import STATISTICS, Probes
from ..torch import attention
from .model import ObservedModel, observed
from .tokens import Batch

# For each name, a value for each of the model's heads.
PerHead: TypeAlias = dict[str, NDArray[Any]]


def measure(model: ObservedModel, batches: Iterable[Batch]) -> tuple[PerHead, PerHead]:
    """Each score, or NaN, and the number of queries behind it."""
    totals = np.zeros((2, len(model.heads), len(STATISTICS)))
    for batch in batches:
        totals += _sums_and_counts(model, batch)
    with np.errstate(invalid="ignore"):
        scores = dict(zip(STATISTICS, (totals[0] / totals[1]).T, strict=True))
    # On a short text even a uniform head gives the first token much weight.
    chance = scores.pop("sink_chance")
    scores["sink"] = (scores["sink"] - chance) / (1 - chance)
    return scores, dict(zip(STATISTICS, totals[1].T, strict=True))


def _sums_and_counts(model: ObservedModel, batch: Batch) -> NDArray[Any]:
    rests_on_special = not model.causal and batch.special.any()
    probes = Probes(
        tokens=batch.ids,
        counted=~batch.special,
        sink_keys=batch.special if rests_on_special else None,
    )
    layers = []

    def observer(_call: int, *qkv: Tensor, **options: Any) -> Tensor:
        out, statistics = attention(*qkv, statistics=probes, **options)
        means, counts = statistics.means.numpy(), statistics.counts.numpy()
        layers.append([np.where(counts > 0, means * counts, 0).sum(0), counts.sum(0)])
        return out

    model.observe(batch.ids, observer)
    return np.concatenate(layers, axis=1)


def score_tokens(model: Any, input_ids: Any, special_tokens_mask: Any = None) -> PerHead:
    """Scores a model's heads on your own token ids, (batch, length) with no padding, in one pass.

    Returns previous, next, duplicate, induction, uniformity, sink and distance, each shaped
    (layers, heads). A score is NaN where no query counts towards it.

    special_tokens_mask: marks tokens that are left out as queries, and are an encoder's sinks.
    """
    ids = torch.atleast_2d(torch.as_tensor(input_ids))
    if ids.ndim != 2 or ids.numel() == 0 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"input_ids is {ids.dtype} {tuple(ids.shape)}; give (batch, length) ids")
    marks = torch.as_tensor(0 if special_tokens_mask is None else special_tokens_mask)
    with observed(model) as subject:
        if ids.min() < 0 or ids.max() >= subject.embeddings:
            raise ValueError(f"input_ids has ids outside the {subject.embeddings} embeddings")
        if subject.context is not None and ids.shape[1] > subject.context:
            raise ValueError(f"{ids.shape[1]} tokens exceed the context of {subject.context}")
        scores, _ = measure(subject, [Batch([], ids, marks.bool().expand_as(ids))])
    # Layers with fewer heads than the widest leave NaN.
    heads = np.array([count for _, count in subject.layers])
    present = np.arange(heads.max()) < heads[:, None]
    grids = {name: np.full(present.shape, np.nan) for name in scores}
    for name, grid in grids.items():
        grid[present] = scores[name]
    return grids
