"""Ring attention on one-thread ranks of this machine, beside one such rank doing all the work.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 bench/ring.py

The one rank makes a plain call while the others wait. The exit status is 1 if the ranks reach less
than 85% of a linear speed-up, which is 1.7 for two.
"""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

import multihead.torch
from multihead.distributed import ring_attention


def timed(
    attention: Callable[..., torch.Tensor] | None, inputs: list[torch.Tensor]
) -> tuple[float, torch.Tensor | None]:
    """The seconds until the last rank is done, and this rank's output or gradient of k."""
    result = None
    dist.barrier()
    start = time.perf_counter()
    if attention is not None:
        result = attention(*inputs, causal=True)
        if result.requires_grad:
            result = torch.autograd.grad(result, inputs, inputs[0].detach())[1]
    dist.barrier()
    return time.perf_counter() - start, result


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--dim", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7, help="the best one counts")
    parser.add_argument("--backward", action="store_true", help="time forward plus backward")
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shape = (1, arguments.heads, arguments.tokens, arguments.dim)
    whole = [torch.randn(shape, requires_grad=arguments.backward) for _ in "qkv"]
    slice_start, slice_stop = (arguments.tokens * n // ranks for n in (rank, rank + 1))
    ways = {  # the call, and this rank's tokens
        "one rank": (multihead.torch.attention if rank == 0 else None, slice(None)),
        f"{ranks} ranks, slices": (ring_attention, slice(slice_start, slice_stop)),
        f"{ranks} ranks, stripes": (
            partial(ring_attention, striped=True),
            slice(rank, None, ranks),
        ),
    }

    best = dict.fromkeys(ways, float("inf"))
    for _ in range(arguments.rounds):
        for name, (attention, tokens) in ways.items():
            seconds, result = timed(attention, [x[:, :, tokens].contiguous() for x in whole])
            best[name] = min(best[name], seconds)
            if name == "one rank":
                expected = result
            elif expected is not None:
                torch.testing.assert_close(result, expected[:, :, tokens], atol=1e-4, rtol=1e-4)
    dist.destroy_process_group()
    if rank != 0:
        return 0

    work = "forward plus backward" if arguments.backward else "forward"
    print(f"causal {work}, float32, {shape}, {multihead.get_isa()} kernels\n")
    print("| | seconds | speed-up |\n|---|--:|--:|")
    alone = best["one rank"]
    for name, seconds in best.items():
        print(f"| {name} | {seconds:.2f} | {alone / seconds:.2f} |")
    return int(any(alone / seconds < 0.85 * ranks for seconds in list(best.values())[1:]))


if __name__ == "__main__":
    sys.exit(main())
