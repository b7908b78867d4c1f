"""Checks a contender's outputs: a sample against the formula, and all against the first's."""

from typing import Any

import numpy as np

from .cases import SOFTCAP, Array, Case
from .data import WEIGHTS, Tensors, join_heads, score_bias, split_heads

# Of the relative error. The bound for float32 also catches a peer that rounds to 16 bits inside.
TOLERANCE = {"f32": 1e-4, "f16": 1e-2, "bf16": 5e-2}
SAMPLED_QUERIES = 48


class Checker:
    def __init__(self, case: Case, inputs: Tensors) -> None:
        self._case = case
        self._sample = (_layer_sample if case.is_layer else _core_sample)(case, inputs)
        self._first: Tensors | None = None

    def fault(self, outputs: Tensors) -> str | None:
        """What is wrong with `outputs`, if anything."""
        tolerance = TOLERANCE[self._case.dtype]
        lowest, highest = 0.0, tolerance
        if self._case.dropout:  # each contender drops other weights, which is noise of known size
            noise = (self._case.dropout / (1 - self._case.dropout)) ** 0.5
            lowest, highest = noise / 3, noise * 2
        for name, (index, expected) in self._sample.items():
            error = np.linalg.norm(outputs[name][index] - expected) / np.linalg.norm(expected)
            if not lowest <= error <= highest:
                return f"{name} has a relative error of {error:.2g}"

        first = self._first or outputs
        for name, values in outputs.items():
            difference = np.abs(values - first[name]).max()
            allowed = np.inf if self._case.dropout else 2 * tolerance * np.abs(first[name]).max()
            if not difference < allowed:
                return f"{name} differs from the first contender's by {difference:.2g}"
        self._first = first
        return None


def _attend(case: Case, q: Array, k: Array, v: Array, **given: Any) -> Tensors:
    """The formula and its gradients in float64, on (heads, length, dim) of one sequence."""
    kv_heads, scale = len(k), case.head_dim**-0.5
    q, k, v = (tensor.astype(np.float64) for tensor in (q, k, v))
    k, v = k[:, None], v[:, None]

    def grouped(tensor: Array) -> Array:
        return tensor.reshape(kv_heads, -1, *tensor.shape[1:])

    def flat(tensor: Array) -> Array:
        return tensor.reshape(-1, *tensor.shape[2:])

    scores = flat(grouped(q) @ k.swapaxes(-1, -2)) * scale
    slope: Array | float = scale
    if case.option == "softcap":
        scores = SOFTCAP * np.tanh(scores / SOFTCAP)
        slope = scale * (1 - (scores / SOFTCAP) ** 2)
    scores += given["bias"]
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    weights /= weights.sum(-1, keepdims=True) + np.exp(given["sinks"] - top)
    out = flat(grouped(weights) @ v)
    if given["d_out"] is None:
        return {"out": out}

    d_out = given["d_out"].astype(np.float64)
    d_weights = flat(grouped(d_out) @ v.swapaxes(-1, -2))
    d_scores = grouped(weights * (d_weights - (d_out * out).sum(-1, keepdims=True)) * slope)
    return {
        "out": out,
        "d_q": flat(d_scores @ k),
        "d_k": (d_scores.swapaxes(-1, -2) @ grouped(q)).sum(1),
        "d_v": (grouped(weights).swapaxes(-1, -2) @ grouped(d_out)).sum(1),
    }


def _choose(case: Case, inputs: Tensors, heads: slice) -> tuple[int, Array, dict[str, Any]]:
    """A sequence, some of its queries, and what is added to their scores."""
    sequence = case.batch // 2
    count = case.q_len if case.is_training else min(case.q_len, SAMPLED_QUERIES)
    queries = np.linspace(0, case.q_len - 1, count).round().astype(np.int64)
    bias = score_bias(case, inputs, queries)
    full = (case.batch, case.heads, count, case.kv_len)
    sinks = inputs.get("sinks", np.full(case.heads, -np.inf)).astype(np.float64)
    terms = {
        "bias": 0 if bias is None else np.broadcast_to(bias, full)[sequence, heads],
        "sinks": sinks[heads, None, None],
    }
    return sequence, queries, terms


def _core_sample(case: Case, inputs: Tensors) -> dict[str, tuple[Any, Array]]:
    """The heads that share the last KV head."""
    heads, kv_head = slice(-(case.heads // case.kv_heads), None), slice(-1, None)
    sequence, queries, terms = _choose(case, inputs, heads)
    by_query = (slice(sequence, sequence + 1), heads, queries)
    by_key = (slice(sequence, sequence + 1), kv_head)
    d_out = inputs["d_out"][by_query][0] if case.is_training else None
    q, k, v = inputs["q"][by_query][0], inputs["k"][by_key][0], inputs["v"][by_key][0]
    results = _attend(case, q, k, v, d_out=d_out, **terms)
    return {
        name: (by_key if name in ("d_k", "d_v") else by_query, values)
        for name, values in results.items()
    }


def _layer_sample(case: Case, inputs: Tensors) -> dict[str, tuple[Any, Array]]:
    sequence, queries, terms = _choose(case, inputs, slice(None))
    w_q, w_k, w_v, w_o = (inputs[name].astype(np.float32, copy=False) for name in WEIGHTS)
    x = inputs["x"][sequence].astype(np.float32)
    q = split_heads(case, x[queries] @ w_q.T)
    if case.op == "step":
        k, v = inputs["k"][sequence], inputs["v"][sequence]
    else:
        k, v = split_heads(case, x @ w_k.T), split_heads(case, x @ w_v.T)
    d_out = None
    if case.is_training:
        d_out = split_heads(case, inputs["d_out"][sequence].astype(np.float32) @ w_o)
    results = _attend(case, q, k, v, d_out=d_out, **terms)
    joined = {name: join_heads(values).astype(np.float32) for name, values in results.items()}
    sample: dict[str, tuple[Any, Array]] = {"out": ((sequence, queries), joined["out"] @ w_o.T)}
    if case.is_training:
        sample["d_x"] = (sequence, joined["d_q"] @ w_q + joined["d_k"] @ w_k + joined["d_v"] @ w_v)
    return sample
