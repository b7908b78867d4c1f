"""Runs a function on several ranks that talk over the loopback interface."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
HANG_SECONDS = 120

# Importing these takes seconds, so it happens once, in the process that the ranks are forked from.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])


def _rank_main(pipe, store, rank, ranks, function, arguments):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    timeout = timedelta(seconds=HANG_SECONDS / 2)
    dist.init_process_group("gloo", f"file://{store}", timeout, ranks, rank)
    try:
        pipe.send((function(rank, ranks, *arguments), None))
    except BaseException:
        pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
    pipe.recv()  # leaving now would cut off the ranks that are still at work


def run_ranks(ranks, function, *arguments):
    """Returns each rank's function(rank, ranks, *arguments), or "died". Fails if one raises."""
    processes, pipes, results = [], [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                pipe, other_end = _context.Pipe()
                job = (other_end, f"{folder}/store", rank, ranks, function, arguments)
                process = _context.Process(target=_rank_main, args=job)
                process.start()
                other_end.close()
                processes.append(process)
                pipes.append(pipe)
            while busy := [pipe for pipe in pipes if pipe not in results]:
                finished = wait(busy, HANG_SECONDS)
                assert finished, "the ranks hang"
                try:
                    results[finished[0]], failure = finished[0].recv()
                except EOFError:
                    results[finished[0]], failure = "died", None
                assert failure is None, failure
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[pipe] for pipe in pipes]


def check_on_ranks(ranks, function, *arguments):
    """Runs a function that asserts, and that every rank must finish."""
    assert run_ranks(ranks, function, *arguments) == [None] * ranks
