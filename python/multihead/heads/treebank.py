"""Sentences with their dependency arcs, from CoNLL-U files."""

import io
import os
from typing import Any, NamedTuple

import conllu
from conllu.exceptions import ParseException

from .._files import read_text

# The subject arcs whose head is a verb. A treebank also hangs subjects on nouns and adjectives.
SUBJECT_VERB = "subject_verb"


class Arc(NamedTuple):
    relation: str
    dependent: int  # words count from 0
    head: int


class Sentence(NamedTuple):
    words: list[str]
    arcs: list[Arc]


def read_treebank(path: str | os.PathLike[str]) -> list[Sentence]:
    sentences: list[Sentence] = []
    file = io.StringIO(read_text(path))
    try:
        for rows in conllu.parse_incr(file):
            # Other ids mark the span of a contraction, or a word that is only implied.
            if words := [row for row in rows if not isinstance(row.get("id"), tuple)]:
                sentences.append(_sentence(words))
    except ParseException as error:
        line = file.getvalue()[: file.tell()].rstrip().count("\n") + 1
        raise ValueError(
            f"{path} is not CoNLL-U: in sentence {len(sentences) + 1}, which ends on line {line}: "
            f"{str(error)[:200]}"
        ) from error
    if not any(sentence.arcs for sentence in sentences):
        raise ValueError(f"{path} has no dependency arcs")
    return sentences


def _sentence(rows: list[Any]) -> Sentence:
    for number, row in enumerate(rows, 1):
        if row.get("id") != number:
            raise ParseException(f"word {number} has the id {row.get('id')}")
        if "deprel" not in row or "form" not in row:
            raise ParseException(f"word {number} has only {len(row)} columns")
        if row.get("head") not in range(len(rows) + 1) or row["head"] == number:
            raise ParseException(f"the head of word {number} is {row.get('head') or 'missing'}")

    arcs = []
    for dependent, row in enumerate(rows):
        if (head := row["head"] - 1) >= 0:
            arcs.append(Arc(row["deprel"], dependent, head))
            if row["deprel"].startswith("nsubj") and rows[head].get("upos") in ("VERB", "AUX"):
                arcs.append(Arc(SUBJECT_VERB, dependent, head))
    return Sentence([row["form"] for row in rows], arcs)
