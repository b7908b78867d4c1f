"""A whole study of a model's heads: which inputs it runs, and what each one scores."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from . import ablation, loading, patterns, probes, syntax
from .kinds import BASELINE_MARGIN, FEWEST_QUERIES, KINDS
from .model import ObservedModel, observed
from .report import Ablation, Head, Relation, Report
from .scores import PerHead, measure
from .tokens import Encoder, batches, count_ordinary
from .treebank import SUBJECT_VERB, Sentence, read_treebank

DEFAULT_MODEL = "openai-community/gpt2"
DEFAULT_WINDOW = 4096

_REPEAT_SCORES = ("previous", "next", "duplicate", "induction")

PathName: TypeAlias = str | os.PathLike[str]


def scan(
    model: Any = DEFAULT_MODEL,
    tokenizer: Any = None,
    *,
    text: str | Sequence[str] | Mapping[str, str] | None = None,
    conllu: PathName | None = None,
    held_out: PathName | None = None,
    ablate: str | Sequence[str] = (),
    window: int | None = None,
    dtype: str = "float32",
    draw: bool = True,
    progress: bool = False,
) -> Report:
    """Scores and labels every head. In a notebook, the result displays as an interactive page.

    model: a causal or encoder text model of transformers, or its name or folder.
    tokenizer: default: the one saved with the model.
    text: one text or several, perhaps by title, to use instead of the built-in token probes.
    conllu: a treebank, to use instead of the built-in sentences. Every relation in it is scored.
    held_out: a second treebank. Heads are then picked on `conllu` and scored on this one.
    ablate: heads to switch off: "5.1" alone, "5.1,6.9" together, or a list of such trials.
    window: how many tokens the model sees at once. A longer text runs in consecutive windows.
        Default: the model's context, up to 4,096.
    dtype: of a model that is loaded here.
    draw: also record the patterns that the page draws.
    progress: show progress on stderr.
    """
    texts = _titled(text)
    listed: Any = ablate if isinstance(ablate, list | tuple) else [ablate]
    trials = [ablation.parse_heads(names) for names in listed]
    if held_out is not None and conllu is None:
        raise ValueError("a held-out treebank needs another, conllu, to pick the heads on")
    treebanks = [(Path(path).name, read_treebank(path)) for path in (conllu, held_out) if path]

    if isinstance(model, str | os.PathLike):
        model = loading.load_model(model, dtype, with_loss=bool(trials))
    source = model.name_or_path
    with observed(model) as subject:
        tokenizer = loading.load_tokenizer(source) if tokenizer is None else tokenizer
        encoder = Encoder(tokenizer, _window(subject, window), subject.embeddings)
        for off in trials:
            ablation.check_ablation(subject, off, tokenizer.mask_token_id)

        survey = _Survey(subject, encoder, texts, treebanks, progress)
        survey.score_tokens()
        relations = survey.score_sentences()
        return Report(
            # A report is for sharing, so it names a folder without saying where that is.
            model=Path(source).resolve().name
            if source and os.path.isdir(source)
            else source or subject.kind,
            causal=subject.causal,
            heads=survey.labelled_heads(relations),
            sources=survey.sources,
            relations=relations,
            ablations=survey.ablate(trials) if trials else [],
            patterns=patterns.trace_patterns(subject, encoder, survey.texts) if draw else [],
        )


class _Survey:
    """Encodes every input at once, so that a bad one is refused before any long work."""

    def __init__(
        self,
        model: ObservedModel,
        encoder: Encoder,
        texts: dict[str, str],
        treebanks: list[tuple[str, list[Sentence]]],
        progress: bool,
    ) -> None:
        self.model, self.encoder, self.progress = model, encoder, progress
        self.scores: PerHead = {}
        self.counts: PerHead = {}
        self.accuracies: PerHead = {}
        self.sources: dict[str, str] = {}

        self.texts = texts or {"A built-in passage": probes.PASSAGE}
        self.windows = {title: encoder.windows(text) for title, text in self.texts.items()}
        for title, windows in self.windows.items():
            if not windows:
                raise ValueError(f"the tokenizer finds no token in {title}")
        self.prose = [tokens for windows in self.windows.values() for tokens in windows]
        self.prose_name = "a built-in passage"
        if texts:
            self.prose_name = next(iter(texts)) if len(texts) == 1 else f"{len(texts)} texts"
        self.repeats = [] if texts else probes.repeated_tokens(encoder, length=100, sequences=4)

        self.has_treebank = bool(treebanks)
        self.corpora = [(name, syntax.encode(encoder, found)) for name, found in treebanks]
        limit = min(encoder.window, syntax.MAX_SENTENCE_TOKENS)
        for name, sentences in self.corpora:
            for encoded in sentences:
                if len(encoded.tokens.ids) > limit:
                    raise ValueError(
                        f"{name} has a sentence of {len(encoded.tokens.ids)} tokens, past the "
                        f"limit of {limit}: {' '.join(encoded.sentence.words[:6])[:60]} ..."
                    )
        if not treebanks:
            generated = syntax.encode(encoder, probes.agreement_sentences())
            self.corpora = [("generated", [s for s in generated if len(s.tokens.ids) <= limit])]

    def score_tokens(self) -> None:
        described = f"{self.prose_name}, {count_ordinary(self.prose):,} tokens"
        if len(self.prose) > len(self.texts):
            described += (
                f", all read, in {len(self.prose)} windows of up to {self.encoder.window:,}"
            )
        self.scores, self.counts = measure(self.model, batches(self.prose, self._task("text")))
        self.sources = dict.fromkeys(self.scores, described)
        if self.repeats:
            scores, counts = measure(self.model, batches(self.repeats, self._task("repeats")))
            length = count_ordinary(self.repeats[:1]) // 2
            for name in _REPEAT_SCORES:
                self.scores[name], self.counts[name] = scores[name], counts[name]
                self.sources[name] = (
                    f"{len(self.repeats)} sequences of {length} random tokens, repeated"
                )

    def score_sentences(self) -> list[Relation]:
        tallies = [
            syntax.tally_arcs(self.model, s, self._task("sentences")) for _, s in self.corpora
        ]
        picking, scoring = tallies[0], tallies[-1]
        relations = []
        for name in sorted(picking.keys() & scoring.keys(), key=lambda n: (-scoring[n].pairs, n)):
            best, tally = int(picking[name].found.argmax()), scoring[name]
            offset = picking[name].offsets.most_common(1)[0][0]
            self.accuracies[name] = tally.accuracy
            layer, head = self.model.heads[best]
            accuracy, baseline = float(tally.accuracy[best]), tally.offsets[offset] / tally.pairs
            relations.append(
                Relation(name, tally.pairs, f"{layer}.{head}", accuracy, offset, baseline)
            )

        nothing = np.full(len(self.model.heads), np.nan)
        self.scores[SUBJECT_VERB] = self.accuracies.pop(SUBJECT_VERB, nothing)
        pairs = scoring[SUBJECT_VERB].pairs if SUBJECT_VERB in scoring else 0
        self.counts[SUBJECT_VERB] = np.full(len(self.model.heads), pairs)
        name, sentences = self.corpora[-1]
        self.sources[SUBJECT_VERB] = (
            f"{name}, {len(sentences):,} sentences"
            if self.has_treebank
            else f"{len(sentences)} generated sentences"
        )
        if len(self.corpora) > 1:
            self.sources[SUBJECT_VERB] += f", with heads and offsets picked on {self.corpora[0][0]}"
        return relations

    def labelled_heads(self, relations: list[Relation]) -> list[Head]:
        thresholds = {kind.label: kind.threshold for kind in KINDS}
        for relation in relations:
            if relation.name == SUBJECT_VERB:
                beats_offset = relation.baseline + BASELINE_MARGIN
                thresholds[SUBJECT_VERB] = max(thresholds[SUBJECT_VERB], beats_offset)
        return [
            Head(
                layer,
                head,
                [
                    kind.label
                    for kind in KINDS
                    if self.scores[kind.score][index] >= thresholds[kind.label]
                    and self.counts[kind.score][index] >= FEWEST_QUERIES
                ],
                _values(self.scores, index),
                _values(self.accuracies, index),
            )
            for index, (layer, head) in enumerate(self.model.heads)
        ]

    def ablate(self, trials: list[list[tuple[int, int]]]) -> list[Ablation]:
        inputs = [(self.prose_name, self.prose, 0)]
        if self.repeats:
            # Nothing predicts the first copy, or the first token of the second.
            skip = count_ordinary(self.repeats[:1]) // 2 + 1
            inputs.insert(0, ("the repeat of random tokens", self.repeats, skip))
        results = []
        for name, sequences, skip in inputs:
            whole, *losses = (
                ablation.mean_loss(
                    self.model,
                    sequences,
                    off,
                    skip=skip,
                    mask_id=self.encoder.tokenizer.mask_token_id,
                    task=self._task("loss"),
                )
                for off in [[], *trials]
            )
            for off, loss in zip(trials, losses, strict=True):
                names = [f"{layer}.{head}" for layer, head in off]
                results.append(Ablation(names, name, whole, loss, loss - whole))
        return results

    def _task(self, name: str) -> str | None:
        return name if self.progress else None


def _titled(text: str | Sequence[str] | Mapping[str, str] | None) -> dict[str, str]:
    if text is None:
        return {}
    if isinstance(text, str):
        texts = {"the text": text}
    elif isinstance(text, Mapping):
        texts = dict(text)
    else:
        texts = {f"text {number}": one for number, one in enumerate(text, 1)}
    if not texts:
        raise ValueError("the list of texts is empty")
    for title, one in texts.items():
        if not one.strip():
            raise ValueError(f"{title} is empty")
        if one.encode(errors="replace").decode() != one:
            raise ValueError(f"{title} is not valid Unicode")
    return texts


def _window(model: ObservedModel, wanted: int | None) -> int:
    if wanted is None:
        return min(model.context or DEFAULT_WINDOW, DEFAULT_WINDOW)
    if model.context is not None and wanted > model.context:
        raise ValueError(f"the window, {wanted}, exceeds the model's context of {model.context}")
    return wanted


def _values(per_head: PerHead, index: int) -> dict[str, float | None]:
    values = {name: float(array[index]) for name, array in per_head.items()}
    return {name: value if math.isfinite(value) else None for name, value in values.items()}
