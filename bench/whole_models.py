"""Whole transformers models with attn_implementation="multihead" beside "sdpa".

Both run on the same weights in one process and take turns call by call, since the difference at a
short context is smaller than a machine's drift. A ratio is the median over those pairs of calls.
The exit status is 1 if we are slower in any row by more than its noise.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.utils.logging import disable_progress_bar

import multihead
import multihead.transformers

IMPLEMENTATIONS = ("sdpa", "multihead")
CONTEXTS = {"openai-community/gpt2": [32, 1000], "HuggingFaceTB/SmolLM2-135M-Instruct": [32, 4096]}


class Race(NamedTuple):
    sdpa: float  # median seconds
    ours: float
    ratio: float  # sdpa's time over ours
    noise: float  # twice the standard error of the mean ratio


def race(model: Any, call: Callable[[], torch.Tensor], seconds: float) -> Race:
    def run(implementation: str) -> tuple[float, torch.Tensor]:
        model.set_attn_implementation(implementation)
        start = time.perf_counter()
        logits = call()
        return time.perf_counter() - start, logits.float()

    expected, found = (run(implementation)[1] for implementation in IMPLEMENTATIONS)
    if not (found - expected).norm() <= torch.finfo(model.dtype).eps ** 0.5 * expected.norm():
        sys.exit("the logits differ from those of sdpa")

    times: dict[str, list[float]] = {implementation: [] for implementation in IMPLEMENTATIONS}
    deadline = time.perf_counter() + seconds
    while len(times["sdpa"]) < 3 or time.perf_counter() < deadline:
        for implementation in IMPLEMENTATIONS[:: -1 if len(times["sdpa"]) % 2 else 1]:
            times[implementation].append(run(implementation)[0])
    ratios = [sdpa / ours for sdpa, ours in zip(*times.values(), strict=True)]
    noise = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    return Race(*map(statistics.median, (*times.values(), ratios)), noise)


@torch.inference_mode()
def measure(
    model: Any, batch: int, context: int, seconds: float
) -> Iterator[tuple[str, int, Race]]:
    """Yields each phase, the tokens that one call of it takes, and its times."""
    tokens = torch.randint(model.config.vocab_size, (batch, context + 1))
    padding = torch.arange(batch) * context // (2 * batch)  # on the left, up to half the context
    mask = torch.arange(context + 1) >= padding[:, None]
    cache = DynamicCache()

    def prefill() -> torch.Tensor:
        nonlocal cache
        cache = DynamicCache()
        return model(
            tokens[:, :-1], attention_mask=mask[:, :-1], cache=cache, logits_to_keep=1
        ).logits

    def step() -> torch.Tensor:
        logits = model(tokens[:, -1:], attention_mask=mask, cache=cache).logits
        cache.crop(-1)
        return logits

    yield "prefill", batch * context, race(model, prefill, seconds)
    assert cache.get_seq_length() == context
    yield "decode", batch, race(model, step, seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=list(CONTEXTS), help="causal language models"
    )
    parser.add_argument("--contexts", nargs="+", type=int, help="default: a short and a long one")
    parser.add_argument("--batch", type=int, default=1, help="above 1, the batch is left-padded")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=5, help="for each row, at least")
    arguments = parser.parse_args()

    disable_progress_bar()
    torch.manual_seed(0)
    threads, kernels = torch.get_num_threads(), multihead.get_isa()
    print(f"{arguments.dtype}, batch {arguments.batch}, {threads} threads, {kernels} kernels\n")
    print("| model | context | phase | sdpa, tokens/s | multihead, tokens/s | ratio |")
    print("|---|--:|---|--:|--:|--:|")
    slower = False
    for name in arguments.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=arguments.dtype)
        for context in arguments.contexts or CONTEXTS.get(name, [32, 1000]):
            for phase, tokens, result in measure(
                model, arguments.batch, context, arguments.seconds
            ):
                slower |= result.ratio + result.noise < 1
                print(
                    f"| {name.rpartition('/')[2]} | {context} | {phase} "
                    f"| {tokens / result.sdpa:.1f} | {tokens / result.ours:.1f} "
                    f"| {result.ratio:.2f} ± {result.noise:.2f} |",
                    flush=True,
                )
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
