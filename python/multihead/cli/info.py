"""`multihead info`: the CPU, the kernels and the threads."""

import argparse
import os
import platform
import re
from pathlib import Path

import multihead


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"model name\s*: (.+)", cpuinfo.read_text())
    return named[1].strip() if named else platform.processor() or platform.machine()


def run(args: argparse.Namespace) -> int:
    peaks = (
        f"{multihead.measure_peak(dtype) / 1e9:.0f} GFLOP/s in {dtype}"
        for dtype in ("float32", "bfloat16")
    )
    facts = {
        "version": multihead.__version__,
        "cpu": f"{cpu_name()} ({platform.machine()}, {os.cpu_count()} logical cores)",
        "kernels": f"{multihead.get_isa()} (available: {', '.join(multihead.available_isas())})",
        "threads": multihead.get_num_threads(),
        "peak": ", ".join(peaks),
    }
    for name, value in facts.items():
        print(f"{name:8} {value}")
    return 0
