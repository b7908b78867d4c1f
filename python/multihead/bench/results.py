"""What a run measured, and the ratios that follow from it."""

import json
from dataclasses import asdict, dataclass
from statistics import geometric_mean

from .cases import Case
from .process import INTERFACES, PEERS
from .race import Entry

# The fastest peer's time over ours. "all" spans the families before it.
_FAMILIES = ("layer", "dense", "causal", "masked", "small", "decode", "train", "all", "generation")
TARGETS = {
    "f32": dict(zip(_FAMILIES, (1.15, 1.5, 1.85, 3.2, 2, 3, 3.5, 2, 1), strict=True)),
    "bf16": dict(zip(_FAMILIES, (1.7, 3.3, 3, 8, 4, 8, 5, 4, 1), strict=True)),
}
SHARE_OF_LIMIT = 0.85  # the target instead, where that one is past the physical limit
F16_OVER_F32 = 1.1


def _fastest(entries: list[Entry]) -> Entry | None:
    timed = (entry for entry in entries if entry.seconds)
    return min(timed, key=lambda entry: entry.seconds or 0, default=None)


@dataclass(frozen=True)
class Result:
    case: Case
    entries: list[Entry]
    peak: float  # FLOP/s
    bandwidth: float | None  # bytes a second, measured for decoding only

    def best_path(self, contender: str) -> Entry | None:
        """Its fastest in the case's own dtype, or else its fastest."""
        entries = [entry for entry in self.entries if entry.contender == contender]
        return _fastest([entry for entry in entries if not entry.widened]) or _fastest(entries)

    def fastest_peer(self, widened: bool = False) -> Entry | None:
        return _fastest([e for e in self.entries if e.contender in PEERS and e.widened <= widened])

    def ours(self, interface: str | None = None) -> float | None:
        """Our seconds; by default through the first interface that ran the case."""
        paths = map(self.best_path, [interface] if interface else INTERFACES)
        return next((path.seconds for path in paths if path), None)

    def ratio(self, interface: str | None = None, widened: bool = False) -> float | None:
        peer, ours = self.fastest_peer(widened), self.ours(interface)
        return peer.seconds / ours if peer and peer.seconds and ours else None

    @property
    def is_memory_bound(self) -> bool:
        return self.limit > self.case.flops / self.peak

    @property
    def limit(self) -> float:
        """The least time that the hardware allows."""
        reading = self.case.bytes_to_read / self.bandwidth if self.bandwidth else 0
        return max(self.case.flops / self.peak, reading)

    @property
    def limit_ratio(self) -> float | None:
        peer = self.fastest_peer()
        return peer.seconds / self.limit if peer and peer.seconds else None

    @property
    def faults(self) -> list[Entry]:
        """Wrong outputs and crashes, and errors from this library."""
        return [e for e in self.entries if e.fault or (e.declined and e.contender in INTERFACES)]


@dataclass(frozen=True)
class Run:
    cpu: str
    isa: str
    versions: dict[str, str]  # of each contender that took part
    sweep_seed: int | None
    results: list[Result]

    def of(self, dtype: str, family: str | None = None) -> list[Result]:
        def belongs(case: Case) -> bool:
            in_all = family == "all" and case.family != "generation"
            return case.dtype == dtype and (in_all or family in (None, case.family))

        return [result for result in self.results if belongs(result.case)]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Run":
        run = json.loads(text)
        results = [
            Result(Case(**r["case"]), [Entry(**e) for e in r["entries"]], r["peak"], r["bandwidth"])
            for r in run.pop("results")
        ]
        return cls(results=results, **run)


def mean(ratios: list[float | None]) -> float | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return geometric_mean(known) if known else None


def goal(target: float, results: list[Result]) -> float:
    """The target, or a share of the limit where the hardware cannot reach the target."""
    limit = mean([result.limit_ratio for result in results])
    return target if limit is None or target <= limit else SHARE_OF_LIMIT * limit
