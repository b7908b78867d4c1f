"""This library, on PyTorch tensors."""

from typing import Any

import numpy as np
import torch

import multihead.torch

from ..cases import Case
from ..data import WEIGHTS, Tensors
from . import Call, Paths
from .ours_numpy import options_of
from .pytorch import as_tensor, as_tensors, call_of

VERSION = multihead.__version__


def _call(case: Case, inputs: Tensors) -> Call:
    tensors = as_tensors(case, inputs)
    options: dict[str, Any] = {
        name: as_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in options_of(case, inputs).items()
    }
    if not case.is_layer:
        q, k, v = tensors["q"], tensors["k"], tensors["v"]
        return call_of(case, tensors, lambda: multihead.torch.attention(q, k, v, **options))

    with torch.device("meta"):
        layer = multihead.torch.MultiHeadAttention(
            case.width, case.heads, n_kv_heads=case.kv_heads, dropout=options.pop("dropout", 0.0)
        )
    for name in WEIGHTS:
        tensors[name] = getattr(layer, name).weight = torch.nn.Parameter(tensors[name])
    x = tensors["x"]
    return call_of(case, tensors, lambda: layer(x, **options))


def paths(case: Case, inputs: Tensors) -> Paths:
    return {} if case.op == "step" else {"": lambda: _call(case, inputs)}
