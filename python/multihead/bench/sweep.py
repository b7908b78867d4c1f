"""Seeded shapes that nothing was tuned on, each small enough for the slowest peer."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from random import Random

from .cases import DTYPE_BYTES, Case

LONGEST = 16384
COMMON_HEAD_DIMS = (32, 40, 64, 64, 80, 96, 128, 128, 256)

# Peers compute hidden pairs too, and some keep every score.
MOST_FLOPS = 3e9
MOST_PAIRS = 2**24
MOST_ELEMENTS = 2**23
LONG_EVERY = 70  # this often comes one head over a long sequence, which is past those bounds

# An operation, how its lengths relate, and how often it comes.
FORMS = {
    ("forward", "self"): 32,
    ("forward", "decode"): 18,
    ("forward", "chunk"): 9,
    ("forward", "cross"): 9,
    ("backward", "self"): 11,
    ("backward", "cross"): 2,
    ("layer", "self"): 11,
    ("layer-backward", "self"): 4,
    ("step", "decode"): 4,
}
UNORDERED_MASKS = ("none", "none", "lengths", "padding", "random", "bias")
CAUSAL_MASKS = ("causal", "causal", "local", "dense-causal", "window", "documents")


def sweep(shapes: int, seed: int, threads: int) -> list[Case]:
    return list(islice(_cases(Random(seed), threads), shapes))


def _cases(random: Random, threads: int) -> Iterator[Case]:
    for number in count(1):
        if number % LONG_EVERY:
            ((op, form),) = random.choices(list(FORMS), list(FORMS.values()))
            while (case := _shrink(_draw(random, op, form))) is None:
                pass
        else:
            length = random.randint(LONGEST // 3, LONGEST)
            case = Case("forward", 1, 1, 1, length, length, _between(random, 8, 64), "causal")
        yield replace(
            case,
            name=f"sweep-{number}",
            family=case.op,
            dtype=random.choices(list(DTYPE_BYTES), (3, 2, 1))[0],
            threads=random.choice((1, threads, threads)),
        )


def _between(random: Random, lowest: int, highest: int) -> int:
    """Uniform on a logarithmic scale."""
    return int(math.exp(random.uniform(math.log(lowest), math.log(highest + 1))))


def _draw(random: Random, op: str, form: str) -> Case:
    # With one key the gradients of q and k are zero, which no relative error can judge.
    trains = op.endswith("backward")
    kv_len = _between(random, 8 if trains else 1, LONGEST)
    q_len = {
        "self": kv_len,
        "decode": 1 if op == "step" else min(random.choice((1, 1, 1, 2, 3, 5)), kv_len),
        "chunk": _between(random, 1, kv_len),
        "cross": _between(random, 1, LONGEST),
    }[form]
    head_dim = random.choice((random.choice(COMMON_HEAD_DIMS), _between(random, 8, 512)))
    kv_heads = _between(random, 1, 16)
    heads = kv_heads * random.choice((1, 1, 1, 1, 2, 3, 4, 8))
    sizes = _between(random, 1, 32), heads, kv_heads, q_len, kv_len, head_dim
    if op == "step":
        return Case(op, *sizes, "causal")

    mask = random.choice(UNORDERED_MASKS + (() if form == "cross" else CAUSAL_MASKS))
    if mask in ("local", "window"):
        mask += f"-{_between(random, 2, max(kv_len, 2))}"
    elif mask == "documents":
        mask += f"-{_between(random, 1, min(max(kv_len // 4, 1), 32))}"
    drops = trains and min(q_len, kv_len) >= 64 and random.random() < 0.5
    case = Case(op, *sizes, mask, dropout=0.1 if drops else 0.0)
    if case.is_layer:
        return case

    option = random.choice(("plain",) * 6 + ("softcap", "alibi", "sinks"))
    # Peers get ALiBi as a 16-bit array, too coarse for a query that sees only distant keys.
    sees_own_key = q_len <= kv_len and mask not in ("lengths", "padding")
    if (option == "alibi" and not sees_own_key) or (option == "sinks" and trains):
        option = "plain"
    return replace(case, option=option, layout=random.choice(("heads-first", "tokens-first")))


def _shrink(case: Case) -> Case | None:
    """Takes away sequences and heads until the case is within bounds."""
    while True:
        pairs = case.batch * case.heads * case.q_len * case.kv_len
        elements = case.batch * case.width * max(case.q_len, case.kv_len) + case.weight_count
        dense = case if case.op == "step" else replace(case, mask="none")
        if dense.flops <= MOST_FLOPS and pairs <= MOST_PAIRS and elements <= MOST_ELEMENTS:
            return case
        if case.batch > 1:
            case = replace(case, batch=case.batch // 2)
        elif case.kv_heads > 1:
            kv_heads = case.kv_heads // 2
            case = replace(case, heads=case.heads // case.kv_heads * kv_heads, kv_heads=kv_heads)
        else:
            return None
