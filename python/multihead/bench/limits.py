"""The machine's physical limits: multiply-add peak and read bandwidth."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier
from time import perf_counter

import numpy as np

import multihead

from .cases import Array
from .data import numpy_dtype

ATTEMPTS = 8
BYTES_PER_ATTEMPT = 2**28


def peak_flops(dtype: str, threads: int) -> float:
    multihead.set_num_threads(threads)
    try:
        return multihead.measure_peak(numpy_dtype(dtype))
    finally:
        multihead.set_num_threads(None)


@cache
def read_bandwidth(size: int, threads: int) -> float:
    """Bytes a second when `size` bytes are read again and again, from whichever cache holds them.

    NumPy's maximum of integers is a vector loop that does little but load, without the GIL.
    """
    repeats = max(BYTES_PER_ATTEMPT // size, 1)
    parts = [np.ones(size // threads // 4, np.int32) for _ in range(threads)]
    barrier = Barrier(threads)

    def read(part: Array) -> tuple[float, float]:
        repeated = np.broadcast_to(part, (repeats, part.size))
        barrier.wait()
        begin = perf_counter()
        repeated.max(axis=1)
        return begin, perf_counter()

    with ThreadPoolExecutor(threads) as pool:
        seconds = min(np.ptp(list(pool.map(read, parts))) for _ in range(ATTEMPTS))
    return float(size * repeats / seconds)
