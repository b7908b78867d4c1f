"""How often a head's strongest other word is the partner in a dependency arc."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..torch import attention, attention_weights
from .model import ObservedModel
from .tokens import Encoder, Tokens, batches
from .treebank import Sentence

# One layer's map of a sentence is held at a time, so its length has a limit of its own.
MAX_SENTENCE_TOKENS = 1024


@dataclass
class Tally:
    """The arcs of one relation: how many each head found, and how many span each offset."""

    found: Any = 0
    offsets: Counter[int] = field(default_factory=Counter)

    @property
    def pairs(self) -> int:
        return self.offsets.total()

    @property
    def accuracy(self) -> NDArray[Any]:
        return np.asarray(self.found / self.pairs)


@dataclass(frozen=True)
class EncodedSentence:
    sentence: Sentence
    tokens: Tokens
    owners: list[int]  # the word of each token, or -1


def encode(encoder: Encoder, sentences: Sequence[Sentence]) -> list[EncodedSentence]:
    return [EncodedSentence(s, *encoder.sentence(s.words)) for s in sentences if s.arcs]


def tally_arcs(
    model: ObservedModel, sentences: Sequence[EncodedSentence], task: str | None
) -> dict[str, Tally]:
    tallies: dict[str, Tally] = defaultdict(Tally)
    for batch in batches([encoded.tokens for encoded in sentences], task):
        chosen = [sentences[index] for index in batch.indices]
        strongest = _strongest_words(model, batch.ids, torch.tensor([s.owners for s in chosen]))
        for encoded, partners in zip(chosen, strongest, strict=True):
            for relation, query, key in encoded.sentence.arcs:
                if query not in encoded.owners or key not in encoded.owners:
                    continue  # the tokenizer dropped the word
                if model.causal and query < key:
                    query, key = key, query
                tallies[relation].found += (partners[:, query] == key).astype(np.int64)
                tallies[relation].offsets[key - query] += 1
    return dict(tallies)


def _strongest_words(model: ObservedModel, ids: Tensor, owners: Tensor) -> NDArray[Any]:
    """(batch, heads, words): the other word that each word gives most weight to, or -1."""
    words = max(int(owners.max()) + 1, 1)
    membership = (owners[:, None, :, None] == torch.arange(words)).float()
    layers = []

    def observer(_call: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        # Summing over a query word's pieces ranks the keys just as averaging does.
        by_word = membership.mT @ attention_weights(q, k, **options).float() @ membership
        by_word.diagonal(dim1=-2, dim2=-1).zero_()
        weight, word = by_word.max(-1)
        layers.append(word.where(weight > 0, -1))
        return attention(q, k, v, **options)

    model.observe(ids, observer)
    return torch.cat(layers, dim=1).numpy()
