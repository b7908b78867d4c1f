"""Every node test of ONNX's Attention operator, with ONNX's own comparison and tolerances."""

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.case.node import attention  # noqa: F401 (importing it adds the cases)
from onnx.backend.test.runner import Runner

import multihead

# collect_testcases() would first generate the cases of every other operator. The "expanded"
# variants are left out: they are graphs of other operators, on the same data.
CASES = [
    case
    for case in node_cases._NodeTestCases
    if [node.op_type for node in case.model.graph.node] == ["Attention"]
]


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def scores(q, k, **options):
    """The library never forms the scores, but its weights and log-sum-exp give them back."""
    q, k = q.astype(np.float64), k.astype(np.float64)
    _, lse, weights = multihead.attention(
        q, k, None, return_lse=True, return_weights=True, **options
    )
    with np.errstate(divide="ignore"):
        return np.log(weights) + lse[..., None]


def onnx_attention(
    q,
    k,
    v,
    mask=None,
    past_k=None,
    past_v=None,
    kv_lens=None,
    *,
    is_causal=0,
    scale=None,
    softcap=None,
    q_num_heads=None,
    kv_num_heads=None,
    left_window_size=-1,
    right_window_size=-1,
    qk_matmul_output_mode=0,
    softmax_precision=None,  # ours is never below f32
):
    joined_heads = q.ndim == 3
    if joined_heads:
        q = split_heads(q, q_num_heads)
        k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    q_offset = 0 if kv_lens is None else None
    if past_k is not None:
        q_offset = past_k.shape[2]
        k, v = np.concatenate([past_k, k], axis=2), np.concatenate([past_v, v], axis=2)
    if mask is not None:  # it may stop short of the last keys, which are then hidden
        missing = [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])]
        mask = np.pad(mask, missing, constant_values=False if mask.dtype == bool else -np.inf)

    scaled = {"scale": scale}
    capped = scaled | {"softcap": softcap}
    masked = capped | {
        "mask": mask,
        "causal": bool(is_causal),
        "window": tuple(None if n < 0 else n for n in (left_window_size, right_window_size)),
        "q_offset": q_offset,
        "kv_lens": kv_lens,
    }
    y = multihead.attention(q, k, v, **masked)
    if joined_heads:
        y = y.swapaxes(1, 2).reshape(len(y), y.shape[2], -1)
    if qk_matmul_output_mode == 3:
        _, stage = multihead.attention(q, k, v, return_weights=True, **masked)
    else:
        stage = scores(q, k, **(scaled, capped, masked)[qk_matmul_output_mode]).astype(q.dtype)
    return y, k, v, stage


def test_the_cases_are_found():
    assert len(CASES) >= 64


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name.removeprefix("test_"))
def test_node(case):
    (node,) = case.model.graph.node
    ((given, expected),) = case.data_sets
    given = iter(given)
    inputs = [next(given) if name else None for name in node.input]
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    outputs = onnx_attention(*inputs, **attributes)

    named = [output for name, output in zip(node.output, outputs, strict=False) if name]
    Runner.assert_similar_outputs(expected, named, rtol=case.rtol, atol=case.atol)
