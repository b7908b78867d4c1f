"""The machine's read bandwidth, which is the limit for decoding."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier
from time import perf_counter

import numpy as np

from .process import allowed_cpus

ATTEMPTS = 24
BYTES_PER_ATTEMPT = 2**28


@cache
def read_bandwidth(size: int, threads: int) -> float:
    """Bytes a second when `size` bytes are read again and again, from whichever cache holds them.

    NumPy's maximum of integers is a vector loop that does little but load, without the GIL.
    """
    repeats = max(BYTES_PER_ATTEMPT // size, 1)
    barrier, cpus = Barrier(threads), allowed_cpus()
    parts = [np.ones(size // threads // 4, np.int32) for _ in range(threads)]

    def read(thread: int) -> tuple[float, float]:
        if cpus:
            os.sched_setaffinity(0, [cpus[thread % len(cpus)]])  # of this thread alone
        repeated = np.broadcast_to(parts[thread], (repeats, parts[thread].size))
        barrier.wait()
        begin = perf_counter()
        repeated.max(axis=1)
        return begin, perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        seconds = min(np.ptp(list(pool.map(read, range(threads)))) for _ in range(ATTEMPTS))
    return float(size * repeats / seconds)
