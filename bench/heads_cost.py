"""What head statistics cost: in the kernel, and in a whole scan of GPT-2 beside eager attention.

Each scan runs in a process of its own, so that peak memory can be told apart. Needs Linux.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import multihead

# Name: batch, heads, KV heads, length, dim, causal.
SHAPES = {
    "gpt2": (1, 12, 12, 1024, 64, True),
    "bert-512": (2, 12, 12, 512, 64, False),
    "grouped": (1, 16, 4, 2048, 128, True),
    "sentences": (32, 12, 12, 32, 64, False),
}
SCAN_TOKENS = 1024


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def text_like_ids(*shape: int) -> Any:
    """Ids that repeat about as often as words do."""
    return np.random.default_rng(0).zipf(1.2, shape) % 50_000


def compare_kernels(rounds: int) -> None:
    print(f"{'float32':10} {'plain ms':>9} {'with statistics':>16} {'ratio':>6}  (target: 1.5)")
    random = np.random.default_rng(0)
    for name, (batch, heads, kv_heads, length, dim, causal) in SHAPES.items():
        q = random.standard_normal((batch, heads, length, dim), np.float32)
        k, v = random.standard_normal((2, batch, kv_heads, length, dim), np.float32)
        plain = partial(multihead.attention, q, k, v, causal=causal)
        measuring = partial(plain, statistics=multihead.Probes(tokens=text_like_ids(batch, length)))
        times = [(seconds(plain), seconds(measuring)) for _ in range(rounds)]
        without, with_them = (statistics.median(column) for column in zip(*times, strict=True))
        print(f"{name:10} {without * 1e3:9.2f} {with_them * 1e3:16.2f} {with_them / without:6.2f}")


def eager_scores(model: Any, ids: Any) -> dict[str, Any]:
    """The scores of `multihead.heads.score_tokens`, from the full maps of a causal model."""
    import torch

    with torch.no_grad():
        maps = model(ids, output_attentions=True, use_cache=False).attentions
    tokens, place = ids[0], torch.arange(ids.shape[1])
    distance = place[:, None] - place
    duplicate = (tokens[:, None] == tokens) & (distance > 0)
    summed = {"duplicate": duplicate, "induction": duplicate.roll(1, 1), "distance": distance}
    factors = torch.stack([factor.flatten().float() for factor in summed.values()], 1)
    repeats = duplicate.any(1).sum()
    queries = torch.tensor([repeats, repeats, len(place)])
    visible = place[1:] + 1.0
    chance = (1 / visible).mean()

    layers = []
    for (weights,) in maps:
        entropy = -weights.clamp_min(1e-30).log_().mul_(weights).sum(-1)
        scores = dict(zip(summed, (weights.flatten(1) @ factors / queries).T, strict=True))
        scores["previous"] = weights.diagonal(-1, 1, 2).mean(1)
        scores["uniformity"] = (entropy[:, 1:] / visible.log()).mean(1)
        scores["sink"] = (weights[:, 1:, 0].mean(1) - chance) / (1 - chance)
        layers.append(scores)
    return {name: np.stack([layer[name] for layer in layers]) for name in layers[0]}


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def time_scan(eager: bool, rounds: int) -> tuple[float, int, dict[str, Any]]:
    """The best time, the bytes beyond the loaded model, and the scores."""
    import torch
    import transformers

    from multihead.heads import DEFAULT_MODEL, score_tokens

    transformers.logging.disable_progress_bar()
    # A scan runs GPT-2's GELU as one operation, so eager gets that too.
    model = transformers.AutoModel.from_pretrained(
        DEFAULT_MODEL, attn_implementation="eager", activation_function="gelu_pytorch_tanh"
    )
    ids = torch.from_numpy(text_like_ids(1, SCAN_TOKENS))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.sum()  # weights are mapped from their file, and count once they are read
    scan = partial(eager_scores if eager else score_tokens, model)
    scan(ids[:, :8])

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    scores = scan(ids)
    extra = memory("VmHWM") - before
    return min(seconds(partial(scan, ids)) for _ in range(rounds)), extra, scores


def compare_scans(rounds: int) -> None:
    results = []
    print(f"\n{f'GPT-2, {SCAN_TOKENS} tokens':20} {'seconds':>8} {'extra MB':>9}")
    for name in ("eager", "multihead"):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results.append(pool.apply(time_scan, (name == "eager", rounds)))
        print(f"{name:20} {results[-1][0]:8.2f} {results[-1][1] / 1e6:9.0f}", flush=True)
    (eager_time, eager_bytes, expected), (our_time, our_bytes, found) = results
    for name, scores in expected.items():
        np.testing.assert_allclose(found[name], scores, rtol=1e-3, atol=1e-4, err_msg=name)
    print(
        f"{eager_time / our_time:.2f} times as fast (target: 2), in "
        f"{our_bytes / eager_bytes:.2f} of the extra memory (target: 0.25); the scores agree"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["kernels", "scan"])
    parser.add_argument("--rounds", type=int, default=3, help="of scans; kernels get 7 times more")
    args = parser.parse_args()
    print(f"{multihead.get_isa()} kernels, {multihead.get_num_threads()} threads")
    if args.only != "scan":
        compare_kernels(7 * args.rounds)
    if args.only != "kernels":
        compare_scans(args.rounds)
