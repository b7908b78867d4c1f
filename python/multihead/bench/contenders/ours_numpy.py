"""This library, on NumPy arrays."""

from typing import Any

import multihead

from ..cases import SOFTCAP, Case
from ..data import WEIGHTS, Tensors
from . import Call, Paths

VERSION = multihead.__version__


def options_of(case: Case, inputs: Tensors) -> dict[str, Any]:
    options: dict[str, Any] = {name: inputs[name] for name in ("mask", "sinks") if name in inputs}
    if case.mask_kind in ("causal", "local"):
        options["causal"] = True
    if case.mask_kind == "local":
        options["window"] = (case.mask_size - 1, 0)
    if case.mask == "lengths":
        options["kv_lens"] = case.lengths
    if case.option == "softcap":
        options["softcap"] = SOFTCAP
    if case.option == "alibi":
        options["alibi"] = case.slopes
    if case.dropout:
        options["dropout"] = case.dropout
    return options


def _core(case: Case, inputs: Tensors) -> Call:
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    options = options_of(case, inputs)
    if not case.is_training:
        return Call(lambda: multihead.attention(q, k, v, **options), lambda out: {"out": out})

    def train() -> Tensors:
        out, normalizer = multihead.attention(q, k, v, return_normalizer=True, seed=1, **options)
        d = multihead.attention_backward(
            q, k, v, out, normalizer, inputs["d_out"], seed=1, **options
        )
        return {"out": out, "d_q": d.q, "d_k": d.k, "d_v": d.v}

    return Call(train, dict)


def _layer(case: Case, inputs: Tensors) -> Call:
    x, options = inputs["x"], options_of(case, inputs)
    layer = multihead.MultiHeadAttention(
        case.width, case.heads, n_kv_heads=case.kv_heads, dtype=x.dtype
    )
    layer.parameters.update({f"{name}.weight": inputs[name] for name in WEIGHTS})
    if case.op == "layer":
        return Call(lambda: layer(x, **options), lambda out: {"out": out})

    cache = layer.new_cache(case.batch, case.kv_len)
    cache.append(inputs["k"], inputs["v"])
    return Call(
        lambda: layer(x, cache=cache, **options),
        lambda out: {"out": out},
        prepare=lambda: cache.truncate(case.kv_len - case.q_len),
    )


def paths(case: Case, inputs: Tensors) -> Paths:
    if case.op == "layer-backward":
        return {}
    multihead.set_num_threads(case.threads)
    return {"": lambda: (_layer if case.is_layer else _core)(case, inputs)}
