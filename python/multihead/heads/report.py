"""What a scan found, as Python objects, text, JSON, a page and a picture."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from .kinds import KINDS
from .page import render_frame, render_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_HEADS_LISTED = 8
_MOST_RELATIONS_LISTED = 20


@dataclass(frozen=True)
class Head:
    """A score is None where no token counted towards it. `relations` come from a treebank."""

    layer: int
    head: int
    labels: list[str]
    scores: dict[str, float | None]
    relations: dict[str, float | None]

    @property
    def name(self) -> str:
        return f"{self.layer}.{self.head}"


@dataclass(frozen=True)
class Relation:
    """The best head for a dependency relation, beside the best fixed offset in words."""

    name: str
    pairs: int
    head: str
    accuracy: float
    offset: int
    baseline: float


@dataclass(frozen=True)
class Ablation:
    """The loss, in nats per token, with all heads and without these."""

    heads: list[str]
    source: str
    loss: float
    ablated_loss: float
    change: float


@dataclass(frozen=True)
class Pattern:
    """The strongest keys of each head and query, (heads, queries, n), on the start of a text."""

    title: str
    pieces: list[str]
    special: list[bool]
    keys: NDArray[Any]
    weights: NDArray[Any]
    omitted: int = 0  # tokens of the text that come after
    query: int | None = None  # the token to show first, if one is of special interest


@dataclass(frozen=True, repr=False)
class Report:
    """`report["5.1"]` is that head. `sources` says what each score was measured on."""

    model: str
    causal: bool
    heads: list[Head]
    sources: dict[str, str]
    relations: list[Relation]
    ablations: list[Ablation]
    patterns: list[Pattern] = field(compare=False)

    def __getitem__(self, name: str) -> Head:
        return {head.name: head for head in self.heads}[name]

    def ranked(self, score: str) -> list[Head]:
        """The heads that have this score, or this relation, highest first."""
        values = [(head, (head.relations | head.scores)[score]) for head in self.heads]
        known = [(head, value) for head, value in values if value is not None]
        return [head for head, _ in sorted(known, key=lambda pair: -pair[1])]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the patterns, ready for JSON."""
        lists = ("heads", "relations", "ablations")
        return {"model": self.model, "causal": self.causal, "sources": self.sources} | {
            name: [asdict(item) for item in getattr(self, name)] for name in lists
        }

    def to_html(self) -> str:
        """One page that needs no network."""
        return render_page(self.to_dict(), self.patterns)

    def to_figure(self) -> "Figure":
        """A matplotlib figure: the kinds, and a layer by head grid for each score."""
        from .figure import draw_figure

        return draw_figure(self)

    def _repr_html_(self) -> str:
        return render_frame(self.to_html())

    def __repr__(self) -> str:
        sections = (self._kinds(), self._relations(), self._ablations(), self._sources())
        layers = len({head.layer for head in self.heads})
        title = f"{self.model}: {len(self.heads)} heads in {layers} layers, named LAYER.HEAD"
        return "\n\n".join([title, *("\n".join(lines) for lines in sections if lines)])

    def _kinds(self) -> list[str]:
        lines = []
        for kind in KINDS:
            if self.causal and kind.label == "next":
                continue
            ranked = self.ranked(kind.score)
            listed = [f"{h.name} ({h.scores[kind.score]:.2f})" for h in ranked]
            count = sum(kind.label in head.labels for head in ranked)
            found = "  ".join(listed[: min(count, _MOST_HEADS_LISTED)])
            if count > _MOST_HEADS_LISTED:
                found += f"  and {count - _MOST_HEADS_LISTED} more"
            if not count:
                found = (
                    f"none here; the highest is {listed[0]}"
                    if listed
                    else "no token to measure it on"
                )
            baselines = (
                f" (best fixed offset: {relation.baseline:.2f})"
                for relation in self.relations
                if relation.name == kind.score
            )
            lines += [f"{kind.label}: {kind.meaning}{''.join(baselines)}", f"    {found}"]
        return lines

    def _relations(self) -> list[str]:
        if not self.heads[0].relations:
            return []
        lines = [f"{'relation':14} {'pairs':>6} {'head':>6} {'accuracy':>9}   fixed offset"]
        lines += [
            f"{r.name:14} {r.pairs:6} {r.head:>6} {r.accuracy:9.1%}   "
            f"{r.baseline:6.1%} ({r.offset:+})"
            for r in self.relations[:_MOST_RELATIONS_LISTED]
        ]
        if (rest := len(self.relations) - _MOST_RELATIONS_LISTED) > 0:
            lines.append(f"and {rest} rarer ones, in the JSON and the page")
        return lines

    def _ablations(self) -> list[str]:
        return [
            f"without {', '.join(trial.heads)}: loss {trial.loss:.3f} -> {trial.ablated_loss:.3f} "
            f"({trial.change:+.3f}) on {trial.source}"
            for trial in self.ablations
        ]

    def _sources(self) -> list[str]:
        scores = defaultdict(list)
        for score, source in self.sources.items():
            scores[source].append(score)
        return [
            "measured on",
            *(f"    {', '.join(names)}: {source}" for source, names in scores.items()),
        ]
