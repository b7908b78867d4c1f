"""`multihead bench`: times this library beside whichever peers are installed."""

import argparse
import signal
import sys
from collections import defaultdict
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import multihead

from ..cli.files import check_outputs, whole_file
from ..cli.info import cpu_name
from ..cli.signals import handled_by
from . import report
from .bandwidth import read_bandwidth
from .cases import DTYPE_BYTES, Case, workloads
from .process import INTERFACES, PEERS, Pool, missing_packages
from .race import race
from .results import Result, Run
from .sweep import sweep

SWEEP_SHAPES = 210
DECODING_FAMILIES = ("decode", "generation")

# The switches of this library, PyTorch, and the two libraries that PyTorch multiplies with.
HELD_TO_AVX2 = {
    "MHA_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    families = list(dict.fromkeys(case.family for case in workloads()))
    add = parser.add_argument
    add(
        "--case",
        nargs="+",
        help="workloads by name, or shapes such as forward,1,12,12,1000,1000,64,causal "
        "(op,batch,heads,kv_heads,q_len,kv_len,head_dim,mask)",
    )
    add("--family", nargs="+", choices=families, metavar="FAMILY", help=", ".join(families))
    add("--dtype", nargs="+", choices=list(DTYPE_BYTES), help="default: all")
    add("--peer", nargs="*", choices=list(PEERS), help="default: all that are installed")
    add("--interface", nargs="+", choices=list(INTERFACES), help="ways to call us; default: all")
    add("--driver", type=Path, help="the mha_bench program, which the c interface needs")
    add("--threads", type=_positive, help="default: all")
    add("--rounds", type=_positive, default=3, help="turns that each contender gets; default: 3")
    add("--avx2", action="store_true", help="hold us and PyTorch to AVX2, without the other peers")
    add(
        "--sweep",
        nargs="?",
        type=_positive,
        const=SWEEP_SHAPES,
        metavar="SHAPES",
        help=f"random shapes instead of the workloads; default: {SWEEP_SHAPES} of them",
    )
    add("--seed", type=int, default=15, help="of the sweep; default: 15")
    add("--json", type=Path, metavar="FILE", help="also save every measurement")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if this library gave a wrong result or failed. A missed target is no failure."""
    check_outputs([args.json], [args.driver])
    if args.avx2:
        multihead.set_isa("avx2")
    cases, contenders = _cases(args), _contenders(args)
    with (
        handled_by(_leave, signal.SIGINT, signal.SIGTERM, signal.SIGHUP),
        Pool(args.driver, HELD_TO_AVX2 if args.avx2 else {}) as pool,
    ):
        results = _measure(cases, contenders, pool, args)
    seed = args.seed if args.sweep else None
    measured = Run(cpu_name(), multihead.get_isa(), pool.versions, seed, results)
    if args.json:
        with whole_file(args.json) as file:
            file.write(measured.to_json().encode())
    print(report.render(measured), end="")
    return any(entry.contender in INTERFACES for result in results for entry in result.faults)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive whole number")
    return int(text)


def _leave(number: int, _frame: object) -> NoReturn:
    """Unwinds, which ends the workers and removes their files."""
    sys.exit(128 + number)


def _cases(args: argparse.Namespace) -> list[Case]:
    threads = args.threads or multihead.get_num_threads()
    dtypes = args.dtype or [d for d in DTYPE_BYTES if d != "bf16" or find_spec("ml_dtypes")]
    if "bf16" in dtypes and not find_spec("ml_dtypes"):
        raise ImportError("bf16 needs the package ml_dtypes")
    if args.sweep:
        if args.case or args.family:
            raise ValueError("--case and --family choose workloads, which --sweep replaces")
        cases = [case for case in sweep(args.sweep, args.seed, threads) if case.dtype in dtypes]
    else:
        chosen = [_named(text) for text in args.case] if args.case else workloads()
        cases = [
            replace(case, dtype=dtype, threads=threads)
            for case in chosen
            if not args.family or case.family in args.family
            for dtype in dtypes
        ]
    if not cases:
        raise ValueError("no case passes all the filters")
    return cases


def _named(text: str) -> Case:
    if "," in text:
        return Case.parse(text, name=text)
    by_name = {case.name: case for case in workloads()}
    if text not in by_name:
        raise ValueError(f"there is no workload {text!r}; there are {', '.join(by_name)}")
    return by_name[text]


def _contenders(args: argparse.Namespace) -> list[str]:
    """Peers come first, so that the whole of our output is compared with one of theirs."""
    for name in (args.peer or []) + (args.interface or []):
        if missing := missing_packages(name):
            raise ImportError(f"{name} needs: pip install {' '.join(missing)}")
    if args.driver and not args.driver.is_file():
        raise ValueError(f"--driver {args.driver} is not a file")
    if "c" in (args.interface or []) and not args.driver:
        raise ValueError("the c interface needs --driver; `make bench` builds and passes it")

    possible = [name for name in PEERS if not args.avx2 or name in ("pytorch", "flex")]
    if unheld := [name for name in args.peer or [] if name not in possible]:
        raise ValueError(f"--avx2 cannot hold {' or '.join(unheld)} to AVX2")
    # Flex compiles for about ten seconds a shape, so a sweep has it only on request.
    usual = [name for name in possible if not (args.sweep and name == "flex")]
    peers = usual if args.peer is None else args.peer
    interfaces = args.interface or [name for name in INTERFACES if name != "c" or args.driver]
    return [name for name in dict.fromkeys(peers + interfaces) if not missing_packages(name)]


def _measure(
    cases: list[Case], contenders: list[str], pool: Pool, args: argparse.Namespace
) -> list[Result]:
    results = []
    peaks: dict[tuple[str, int], float] = defaultdict(
        float
    )  # the best seen, as load only lowers it
    for number, case in enumerate(cases, 1):
        key = case.dtype, case.threads
        peaks[key] = max(peaks[key], pool.peak_flops(*key))
        decodes = case.family in DECODING_FAMILIES
        bandwidth = read_bandwidth(case.bytes_to_read, case.threads) if decodes else None
        # The target for f16 is our own f32, so peers join it only on request.
        alone = case.dtype == "f16" and not args.sweep and not args.peer
        names = [name for name in contenders if name in INTERFACES or not alone]
        results.append(Result(case, race(case, names, pool, args.rounds), peaks[key], bandwidth))
        print(f"{number:3}/{len(cases)} {report.progress(results[-1])}", file=sys.stderr)
    return [
        replace(result, peak=peaks[result.case.dtype, result.case.threads]) for result in results
    ]
