"""Each head's strongest keys on short texts, for the page to draw."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._types import Probes
from ..torch import attention
from .model import ObservedModel
from .probes import SAMPLE_SENTENCE, repeated_tokens
from .report import Pattern
from .tokens import Encoder, Tokens, count_ordinary

# The weights kept for the texts, over all heads and queries. This bounds the page's size.
_BUDGET = 450_000
_PROBE_BUDGET = 100_000

_MOST_TEXTS = 4
_MOST_TOKENS = 1024
_FEWEST_KEYS = 3


def trace_patterns(
    model: ObservedModel, encoder: Encoder, texts: Mapping[str, str]
) -> list[Pattern]:
    """The start of the first few texts, and a small example of each built-in probe."""
    budget = _BUDGET // min(len(texts), _MOST_TEXTS)
    longest = max(16, min(_MOST_TOKENS, budget // (len(model.heads) * _FEWEST_KEYS)))
    patterns = []
    for title, text in islice(texts.items(), _MOST_TEXTS):
        start, *rest = encoder.windows(text, longest)
        patterns.append(replace(_trace(model, start, title, budget), omitted=count_ordinary(rest)))

    (repeats,) = repeated_tokens(encoder, length=12, sequences=1)
    patterns.append(_trace(model, repeats, "Random tokens, repeated", _PROBE_BUDGET))

    sentence, owners = encoder.sentence(SAMPLE_SENTENCE.words)
    ((_, subject, verb),) = SAMPLE_SENTENCE.arcs
    word = verb if model.causal else subject
    if len(sentence.ids) <= encoder.window and word in owners:
        pattern = _trace(model, sentence, "Subject and verb", _PROBE_BUDGET)
        patterns.append(replace(pattern, query=owners.index(word)))
    return patterns


def _trace(model: ObservedModel, tokens: Tokens, title: str, budget: int) -> Pattern:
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
    return Pattern(title, tokens.pieces, tokens.special, *found)
