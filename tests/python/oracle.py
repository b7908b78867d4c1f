"""Attention by the formula, in float64, one query at a time. It shares nothing with the package."""

import numpy as np


def attention(
    q,
    k,
    v,
    *,
    mask=True,
    causal=False,
    q_offset=None,
    window=(None, None),
    kv_lens=None,
    scale=None,
    softcap=None,
    alibi=0.0,
    sinks=-np.inf,
    gates=1.0,
):
    """Returns out, lse and weights for q, k and v of shape (..., heads, length, dim)."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    *batch, heads, queries, dim = q.shape
    kv_heads, keys = k.shape[-3:-1]
    k, v = (np.broadcast_to(x, (*batch, *x.shape[-3:])) for x in (k, v))
    mask = np.asarray(mask)
    bias = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64)
    bias = np.broadcast_to(bias, (*batch, heads, queries, keys))
    kv_lens = np.broadcast_to(keys if kv_lens is None else kv_lens, batch)
    q_offset = np.broadcast_to(kv_lens - queries if q_offset is None else q_offset, batch)
    alibi, sinks, gates = (np.broadcast_to(x, (*batch, heads)) for x in (alibi, sinks, gates))
    left, right = (np.inf if side is None else side for side in window)

    out = np.zeros((*q.shape[:-1], v.shape[-1]))
    lse, weights = np.zeros(q.shape[:-1]), np.zeros(bias.shape)
    for row in np.ndindex(q.shape[:-1]):
        sequence, head = row[:-2], row[:-1]
        kv_head = (*sequence, row[-2] // (heads // kv_heads))
        ahead = np.arange(keys) - (row[-1] + q_offset[sequence])
        seen = (bias[row] != -np.inf) & (np.arange(keys) < kv_lens[sequence])
        seen &= (-left <= ahead) & (ahead <= (0 if causal else right))

        scores = k[kv_head][seen] @ q[row] * (dim**-0.5 if scale is None else scale)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores += bias[row][seen] - alibi[head] * np.abs(ahead[seen])
        lse[row] = np.logaddexp.reduce(np.append(scores, sinks[head]))
        weights[row][seen] = np.exp(scores - lse[row])
        out[row] = gates[head] * weights[row][seen] @ v[kv_head][seen]
    return out, lse, weights


def rotate(x, positions, frequencies, interleaved):
    """Turns the pairs of x, (..., heads, tokens, dim), as complex numbers."""
    n = len(frequencies)
    real, imaginary = (
        (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    )
    turn = np.exp(1j * np.asarray(positions)[..., None, :, None] * frequencies)
    turned, x = (x[..., real] + 1j * x[..., imaginary]) * turn, x.copy()
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    return x


def layer(
    state,
    heads,
    x,
    key_input=None,
    value_input=None,
    frequencies=None,
    interleaved=False,
    positions=None,
    **options,
):
    """Returns y, lse and weights for the parameters in `state`."""

    def project(name, tokens):
        weight = np.asarray(state[f"{name}.weight"], np.float64)
        bias = np.asarray(state.get(f"{name}.bias", 0), np.float64)
        return np.asarray(tokens, np.float64) @ weight.T + bias

    def split(tokens, count):
        return tokens.reshape(*tokens.shape[:-1], count, -1).swapaxes(-2, -3)

    if key_input is None:
        key_input, options = x, {"q_offset": 0, **options}
    q, k = project("W_q", x), project("W_k", key_input)
    v = project("W_v", key_input if value_input is None else value_input)
    kv_heads = k.shape[-1] * heads // q.shape[-1]
    q, k, v = split(q, heads), split(k, kv_heads), split(v, kv_heads)
    if frequencies is not None:
        positions = np.arange(q.shape[-2]) if positions is None else positions
        q, k = (rotate(part, positions, frequencies, interleaved) for part in (q, k))
    out, lse, weights = attention(q, k, v, **options)
    return project("W_o", out.swapaxes(-2, -3).reshape(*x.shape[:-1], -1)), lse, weights


_random = np.random.default_rng(1)
_visible = _random.random((2, 1, 5, 7)) < 0.6
_visible[0, 0, 2] = False  # a query that sees nothing

# One of each option, for 2 sequences of 4 heads, 5 queries and 7 keys.
OPTIONS = {
    "plain": {},
    "boolean mask": {"mask": _visible},
    "float mask": {"mask": _random.standard_normal((4, 1, 7))},
    "float mask that hides": {"mask": np.where(_visible, _random.random((2, 1, 5, 7)), -np.inf)},
    "causal": {"causal": True},
    "offset": {"causal": True, "q_offset": -1},
    "offsets": {"causal": True, "q_offset": [0, 3]},
    "window": {"window": (2, 1)},
    "open window": {"window": (None, 1)},
    "key lengths": {"kv_lens": [3, 7], "causal": True},
    "scale": {"scale": -0.7},
    "softcap": {"softcap": 0.8},
    "alibi": {"alibi": _random.random(4)},
    "sinks": {"sinks": _random.standard_normal(4)},
    "gates": {"gates": np.array([[1.0, 0.0, 0.5, -2.0]] * 2)},
    "all at once": {
        "mask": _random.standard_normal((5, 7)),
        "causal": True,
        "window": (3, None),
        "kv_lens": [6, 7],
        "softcap": 2.0,
        "alibi": _random.random(4),
        "sinks": _random.standard_normal((2, 4)),
        "gates": _random.random(4),
    },
}
