"""Runs every contender on one case: checks each path's outputs, then times alternating rounds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from .cases import Case
from .check import Checker
from .data import make_inputs, save, take_outputs
from .process import INTERFACES, PEERS, Crashed, Pool, Process

ROUND_SECONDS = 0.04
# A first call this long is the path's time: warming up would hardly change it.
ONLY_ONCE_SECONDS = 3
# A slow path sits out the later rounds once it has run this long for each that was asked for,
PATIENCE_SECONDS = 0.25
# and so does a peer's path that is this many times slower than another.
HOPELESS = 2


@dataclass
class Entry:
    """One path of one contender."""

    contender: str
    path: str = ""
    first_call: float | None = None
    rounds: list[float] = field(default_factory=list)
    widened: bool = False
    declined: str | None = None  # why it cannot do the case
    fault: str | None = None  # a wrong output or a crash

    @property
    def seconds(self) -> float | None:
        if self.fault is not None:
            return None
        return min(self.rounds, default=self.first_call)


def race(case: Case, contenders: Iterable[str], pool: Pool, rounds: int) -> list[Entry]:
    inputs = make_inputs(case)
    save(case, inputs, pool.folder, "in")
    checker = Checker(case, inputs)
    del inputs

    runners = [runner for name in contenders for runner in _load(case, name, pool, checker)]
    entries = [entry for entry, _ in runners]
    for turn in range(rounds):
        for entry, process in runners[:: -1 if turn % 2 else 1]:
            if _deserves_round(entry, entries, rounds):
                try:
                    entry.rounds.append(process.ask(f"time {ROUND_SECONDS}")["seconds"])
                except Crashed as crash:
                    entry.fault = f"crashed: {crash}"
    return entries


def _load(
    case: Case, contender: str, pool: Pool, checker: Checker
) -> Iterator[tuple[Entry, Process]]:
    for path in count():
        process = pool.process(contender, path)
        try:
            answer = process.ask(f"load {case.shape} {case.dtype} {case.threads} {path}")
        except Crashed as crash:
            answer = {"fault": f"crashed: {crash}"}
        more = answer.pop("more", False)
        entry = Entry(contender, first_call=answer.pop("seconds", None), **answer)
        if entry.first_call is not None:
            entry.fault = checker.fault(take_outputs(case, pool.folder))
        yield entry, process
        if not more:
            return


def _deserves_round(entry: Entry, entries: list[Entry], rounds: int) -> bool:
    if entry.seconds is None or entry.first_call is None:
        return False
    if not entry.rounds:
        return entry.first_call < ONLY_ONCE_SECONDS
    if sum(entry.rounds) > PATIENCE_SECONDS * rounds:
        return False
    if entry.contender in INTERFACES:
        return True
    rivals = (e for e in entries if e.contender in PEERS and e.widened <= entry.widened)
    return entry.seconds < HOPELESS * min(e.seconds for e in rivals if e.seconds is not None)
