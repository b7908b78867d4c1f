"""Texts as the token sequences that a model takes, and those as batches."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

_BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Tokens:
    """One sequence. `pieces` joined together, less the special tokens, give the text back."""

    ids: list[int]
    pieces: list[str]
    special: list[bool]


def count_ordinary(sequences: Sequence[Tokens]) -> int:
    return sum(tokens.special.count(False) for tokens in sequences)


class Encoder:
    """A tokenizer, for a model that takes `window` tokens at a time."""

    def __init__(self, tokenizer: Any, window: int, embeddings: int) -> None:
        self.tokenizer, self.window, self._embeddings = tokenizer, window, embeddings
        reserved = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        self.ordinary_ids = sorted(
            id for id in tokenizer.get_vocab().values() if id < embeddings and id not in reserved
        )
        if len(self.ordinary_ids) < 2:
            raise ValueError("the model's tokenizer has no vocabulary: are its files missing?")
        if not tokenizer.is_fast:
            raise ValueError(f"{type(tokenizer).__name__} cannot map tokens back to the text")

        marked = tokenizer("a", return_special_tokens_mask=True)
        ids, special = marked["input_ids"], marked["special_tokens_mask"]
        if 0 not in special:
            raise ValueError("the model's tokenizer gives no token for plain text")
        self._before: list[int] = ids[: special.index(0)]
        self._after: list[int] = ids[len(ids) - special[::-1].index(0) :]
        self.room = window - len(self._before) - len(self._after)
        if self.room < 4:
            raise ValueError(f"a window of {window} tokens is too short to measure anything")

    def frame(self, ids: list[int], pieces: list[str], start: bool = False) -> Tokens:
        """Adds the tokenizer's special tokens. With `start`, one always comes first."""
        before, after = self._before, self._after
        if start and not before:
            starts = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id)
            before = [id for id in starts if id is not None and id < self._embeddings][:1]
        names = self.tokenizer.convert_ids_to_tokens
        framed = before + ids + after
        if max(framed) >= self._embeddings:
            raise ValueError(
                f"the tokenizer gives the id {max(framed)}, but the model has only "
                f"{self._embeddings} embeddings"
            )
        special = [True] * len(before) + [False] * len(ids) + [True] * len(after)
        return Tokens(framed, names(before) + pieces + names(after), special)

    def windows(self, text: str, limit: int | None = None) -> list[Tokens]:
        """The whole text, in consecutive sequences that fit the window, and `limit` if given."""
        ids, pieces, _ = self._split(text)
        size = min(self.room, limit or self.room)
        return [
            self.frame(ids[first : first + size], pieces[first : first + size])
            for first in range(0, len(ids), size)
        ]

    def sentence(self, words: Sequence[str]) -> tuple[Tokens, list[int]]:
        """The tokens, and the word that each belongs to, or -1.

        A start token takes the weight that resting heads would put on the first word.
        """
        ids, pieces, ends = self._split(" ".join(words))
        tokens = self.frame(ids, pieces, start=True)
        word_ends = [end - 1 for end in accumulate(len(word) + 1 for word in words)]
        owners = (bisect_left(word_ends, end) for end in ends)
        return tokens, [-1 if special else next(owners) for special in tokens.special]

    def _split(self, text: str) -> tuple[list[int], list[str], list[int]]:
        found = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        # Byte tokens can share a character. The first of them shows it.
        ends = list(accumulate((end for _, end in found["offset_mapping"]), max))
        pieces = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        return found["input_ids"], pieces, ends


@dataclass(frozen=True)
class Batch:
    indices: list[int]  # of its sequences
    ids: Tensor
    special: Tensor


def batches(sequences: Sequence[Tokens], task: str | None) -> Iterator[Batch]:
    """Groups sequences of equal length, which need no padding. `task` names a progress bar."""
    by_length = defaultdict(list)
    for index, tokens in enumerate(sequences):
        by_length[len(tokens.ids)].append(index)
    total = sum(len(tokens.ids) for tokens in sequences)
    with tqdm(
        desc=task,
        total=total,
        disable=task is None,
        mininterval=1,
        bar_format="{desc}: {n}/{total} tokens, {elapsed} gone, {remaining} left",
    ) as progress:
        for length, indices in by_length.items():
            size = max(1, _BATCH_TOKENS // length)
            for first in range(0, len(indices), size):
                chosen = indices[first : first + size]
                ids = torch.tensor([sequences[index].ids for index in chosen])
                yield Batch(chosen, ids, torch.tensor([sequences[i].special for i in chosen]))
                progress.update(ids.numel())
