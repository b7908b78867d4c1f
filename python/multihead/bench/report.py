"""A run as Markdown that also reads well in a terminal."""

from collections.abc import Iterable, Iterator
from typing import Literal

from .cases import DTYPE_BYTES
from .process import INTERFACES, PEERS
from .results import F16_OVER_F32, TARGETS, Result, Run, goal, mean

TITLES = {
    "c": "ours: C",
    "numpy": "ours: NumPy",
    "torch": "ours: torch",
    "pytorch": "PyTorch",
    "flex": "Flex",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
WORST_SHOWN = 12


def render(run: Run) -> str:
    body = _workloads(run) if run.sweep_seed is None else _sweep(run)
    return "\n\n".join([_machine(run), *body, *_faults(run)]) + "\n"


def progress(result: Result) -> str:
    case, peer = result.case, result.fastest_peer()
    line = f"{case.name:16} {case.dtype:4} {_milliseconds(result.ours()):>8} ms {_share(result):>9}"
    if peer and result.ours():
        line += f"  {_number(result.ratio()):>5}x {TITLES[peer.contender]} {peer.path}"
    return line + ("  FAULT" if result.faults else "")


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: list[str]) -> str:
        first, *others = zip(cells, widths, strict=True)
        padded = [first[0].ljust(first[1]), *(cell.rjust(width) for cell, width in others)]
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *rows]))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}" if value < 10 else f"{value:.1f}"


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.0f}" if seconds >= 0.0995 else f"{seconds * 1e3:#.3g}"


def _share(result: Result) -> str:
    ours = result.ours()
    bound = "read" if result.is_memory_bound else "FMA"
    return f"{result.limit / ours:.0%} {bound}" if ours else "-"


def _time(result: Result, contender: str) -> str:
    if path := result.best_path(contender):
        return f"({_milliseconds(path.seconds)})" if path.widened else _milliseconds(path.seconds)
    return "fault" if any(entry.contender == contender for entry in result.faults) else "-"


def _against(value: float | None, bound: float, side: Literal["least", "most"] = "least") -> str:
    missed = value is not None and (value < bound if side == "least" else value > bound)
    return ("missed: " if missed else "") + _number(value)


def _present(run: Run, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in run.versions]


def _machine(run: Run) -> str:
    threads = max(result.case.threads for result in run.results)
    peaks = {r.case.dtype: r.peak for r in run.results if r.case.threads == threads}
    peak = ", ".join(f"{peaks[d] / 1e9:.0f} in {d}" for d in DTYPE_BYTES if d in peaks)
    peers = [f"{TITLES[name]} {run.versions[name]}" for name in _present(run, PEERS)]
    return (
        f"{run.cpu}, {threads} thread{'s' * (threads > 1)}, {run.isa} kernels. "
        f"Peak GFLOP/s: {peak}.\nPeers: {', '.join(peers) or 'none'}."
    )


def _workloads(run: Run) -> Iterator[str]:
    for dtype in TARGETS:
        if results := run.of(dtype):
            yield f"### {dtype}"
            if any(result.ratio() for result in results):
                yield from _families(run, dtype)
            yield from _cases(run, results)
    if results := run.of("f16"):
        yield "### f16"
        if run.of("f32"):
            yield from _f16(run)
        if not run.of("f32") or any(result.ratio() for result in results):
            yield from _cases(run, results)


def _family_mean(results: list[Result], interface: str, needed: float) -> str:
    """Only a mean over all the cases can be set against the goal."""
    ratios = [result.ratio(interface) for result in results if result.ratio()]
    if all(ratios):
        return _against(mean(ratios), needed)
    return f"{_number(mean(ratios))} ({sum(map(bool, ratios))} of {len(ratios)})"


def _families(run: Run, dtype: str) -> Iterator[str]:
    interfaces, rows = _present(run, INTERFACES), []
    for family, target in TARGETS[dtype].items():
        if results := run.of(dtype, family):
            needed = goal(target, results)
            limit = mean([result.limit_ratio for result in results])
            means = [_family_mean(results, name, needed) for name in interfaces]
            share = mean([r.limit / ours for r in results if (ours := r.ours())])
            bounds = [f"{target:g}", _number(limit), _number(needed)]
            rows.append([family, *bounds, *means, f"{share:.0%}" if share else "-"])
    yield "The fastest peer's time over ours, as geometric means:"
    titles = [TITLES[name] for name in interfaces]
    yield table(["family", "target", "limit", "goal", *titles, "of limit"], rows)
    results = run.of(dtype, "all")
    if any(entry.widened for result in results for entry in result.entries):
        overall = mean([result.ratio(widened=True) for result in results])
        yield f"Counting also the peers that switch to f32, all is {_number(overall)}."


def _cases(run: Run, results: list[Result]) -> Iterator[str]:
    contenders = _present(run, INTERFACES) + _present(run, PEERS)
    rows = [
        [r.case.name, *(_time(r, name) for name in contenders), _against(r.ratio(), 1), _share(r)]
        for r in results
    ]
    yield "Milliseconds. A dash marks a case that is not run, and brackets a switch to f32:"
    yield table(["case", *map(TITLES.__getitem__, contenders), "ratio", "of limit"], rows)
    if rates := [f"{r.case.name} {r.bandwidth / 1e9:.0f}" for r in results if r.bandwidth]:
        yield f"Read bandwidth at each case's size, in GB/s: {', '.join(rates)}."


def _f16(run: Run) -> Iterator[str]:
    in_f32 = {result.case.name: result.ours() for result in run.of("f32")}
    rows = []
    for family in TARGETS["f32"]:
        ratios = {
            result.case.name: half / single
            for result in run.of("f16", family)
            if (half := result.ours()) and (single := in_f32.get(result.case.name))
        }
        if ratios:
            worst = max(ratios, key=ratios.__getitem__)
            values = mean(list(ratios.values())), ratios[worst]
            rows.append([family, *(_against(v, F16_OVER_F32, "most") for v in values), worst])
    yield f"Our time in f16 over ours in f32. The target is {F16_OVER_F32} at most."
    yield table(["family", "mean", "worst", "worst case"], rows)


def _sweep(run: Run) -> Iterator[str]:
    interfaces = _present(run, INTERFACES)
    titles = [TITLES[name] for name in interfaces]

    def lowest(result: Result) -> float:
        return min(filter(None, map(result.ratio, interfaces)))

    raced = sorted((result for result in run.results if result.ratio()), key=lowest)
    groups = {dtype: [r for r in raced if r.case.dtype == dtype] for dtype in DTYPE_BYTES}
    for op in sorted({result.case.op for result in raced}):
        groups[op] = [result for result in raced if result.case.op == op]
    rows = [
        [
            name,
            str(len(results)),
            *(_number(mean([r.ratio(interface) for r in results])) for interface in interfaces),
            str(sum(lowest(result) < 1 for result in results)),
        ]
        for name, results in (groups | {"all": raced}).items()
        if results
    ]
    yield (
        f"Seed {run.sweep_seed}: {len(run.results)} shapes, of which a peer can do {len(raced)}. "
        "The fastest peer's time over ours, as geometric means:"
    )
    yield table(["group", "shapes", *titles, "below 1"], rows)

    rows = [
        [
            f"{result.case.shape} {result.case.dtype} {result.case.threads}",
            _milliseconds(result.ours()),
            TITLES[peer.contender],
            *(_number(result.ratio(interface)) for interface in interfaces),
        ]
        for result in raced[:WORST_SHOWN]
        if (peer := result.fastest_peer())
    ]
    yield "The worst:"
    yield table(["shape, dtype and threads", "our ms", "fastest peer", *titles], rows)


def _faults(run: Run) -> Iterator[str]:
    lines = [
        f"- {result.case.shape} {result.case.dtype}: "
        f"{f'{TITLES[entry.contender]} {entry.path}'.strip()}: {entry.fault or entry.declined}"
        for result in run.results
        for entry in result.faults
    ]
    if lines:
        yield "Left out for a fault:"
        yield "\n".join(lines)
