"""Each head's strongest keys on a short text, for pictures."""

from typing import Any

import torch
from torch import Tensor

from .._types import Probes
from ..torch import attention
from .model import ObservedModel
from .report import Pattern
from .tokens import Tokens

# The weights that one pattern keeps, over all heads and queries. It bounds the page's size.
BUDGET = 450_000
_FEWEST_KEYS = 3


def longest_pattern(model: ObservedModel, budget: int) -> int:
    return max(16, min(1024, budget // (len(model.heads) * _FEWEST_KEYS)))


def trace(
    model: ObservedModel, tokens: Tokens, title: str, budget: int, omitted: int = 0
) -> Pattern:
    length = len(tokens.ids)
    probes = Probes(top=max(1, min(length, budget // (len(model.heads) * length))))
    keys, weights = [], []

    def observer(_call: int, *qkv: Tensor, **options: Any) -> Tensor:
        out, statistics = attention(*qkv, statistics=probes, **options)
        keys.append(statistics.top_keys[0])
        weights.append(statistics.top_weights[0])
        return out

    model.observe(torch.tensor([tokens.ids]), observer)
    found = torch.cat(keys).numpy(), torch.cat(weights).numpy()
    return Pattern(title, tokens.pieces, tokens.special, *found, omitted)
