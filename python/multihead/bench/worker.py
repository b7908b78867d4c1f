"""The process of one path of a contender: `python -m multihead.bench.worker MODULE`.

It prints {"version"}, then answers each line of its input with a line of JSON:

load SHAPE DTYPE THREADS PATH
    Builds that path, numbered from 0, on the files NAME.in of the working directory, runs it
    once and writes NAME.out. Answers {"seconds", "path", "widened", "more"}, where "more" says
    that another path follows, or {"declined", "more"}.
time SECONDS
    Calls the path for that long, and at least once. Answers {"seconds"}: the median call's.
peak DTYPE THREADS
    Answers {"flops"}: the multiply-add peak. The C driver lacks this one.
"""

import importlib
import json
import os
import statistics
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import multihead

from .cases import Case
from .contenders import Call
from .data import load_inputs, numpy_dtype, save


def time_round(call: Call, seconds: float) -> float:
    run, prepare = call.run, call.prepare
    times: list[float] = []
    deadline = perf_counter() + seconds
    while True:
        prepare()
        begin = perf_counter()
        run()
        end = perf_counter()
        times.append(end - begin)
        if end >= deadline:
            return statistics.median_low(times)


class Worker:
    def __init__(self, module: str) -> None:
        self.contender = importlib.import_module(f"{__package__}.contenders.{module}")
        self._call: Call | None = None

    def load(self, shape: str, dtype: str, threads: str, path: str) -> dict[str, Any]:
        case, index = Case.parse(shape, dtype=dtype, threads=int(threads)), int(path)
        self._call = None
        paths = self.contender.paths(case, load_inputs(case, Path()))
        if not paths:
            return {"declined": ""}
        name, build = list(paths.items())[index]
        reply = {"path": name, "more": index + 1 < len(paths)}
        try:
            call = build()
            call.prepare()
            begin = perf_counter()
            result = call.run()
            seconds = perf_counter() - begin
        except Exception as error:  # each library has exceptions of its own for what it lacks
            return reply | {"declined": " ".join(str(error).split()) or type(error).__name__}
        save(case, call.outputs(result), Path(), "out")
        self._call = call
        return reply | {"seconds": seconds, "widened": call.widened}

    def time(self, seconds: str) -> dict[str, Any]:
        assert self._call
        return {"seconds": time_round(self._call, float(seconds))}

    def peak(self, dtype: str, threads: str) -> dict[str, Any]:
        multihead.set_num_threads(int(threads))
        return {"flops": max(multihead.measure_peak(numpy_dtype(dtype)) for _ in range(2))}


def main(module: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is no reply
    worker = Worker(module)
    print(json.dumps({"version": str(worker.contender.VERSION)}), file=replies)
    for line in sys.stdin:
        request, *arguments = line.split()
        print(json.dumps(getattr(worker, request)(*arguments)), file=replies)


if __name__ == "__main__":
    main(sys.argv[1])
