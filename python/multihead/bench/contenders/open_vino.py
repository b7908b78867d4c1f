"""OpenVINO's ScaledDotProductAttention, with its precision set to the dtype under test."""

import sys
from itertools import count
from typing import Any

# Importing the model converter sends telemetry. OpenVINO does without it when the import fails.
# ruff: noqa: E402
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import numpy as np
import openvino as ov
import openvino.opset13 as ops

from ..cases import Array, Case
from ..data import Tensors, output_shapes
from . import Call, Paths, peer_mask

VERSION = ov.__version__.partition("-")[0]
TYPES = {"f32": ov.Type.f32, "bf16": ov.Type.bf16, "f16": ov.Type.f16}

# A stateful model's cache grows with each call. It is reset before it has grown by this share.
CACHE_GROWTH = 1 / 64


class _Model:
    """A model for one case, with the tensors that feed it."""

    def __init__(self, case: Case, inputs: Tensors, stateful: bool) -> None:
        self.case, self.inputs, self.stateful = case, inputs, stateful
        self.type = TYPES[case.dtype]
        self.parameters: list[Any] = []
        self.fed: list[Any] = []
        self.assigns: list[Any] = []

    def tensor(self, array: Array) -> Any:
        tensor = ov.Tensor(self.type, array.shape)
        tensor.data.view(array.dtype)[:] = array  # it shows bfloat16 as float16
        return tensor

    def feed(self, tensor: Any) -> Any:
        self.fed.append(tensor)
        self.parameters.append(ops.parameter(tensor.shape, tensor.element_type))
        return self.parameters[-1]

    def project(self, source: Any, weight: str) -> Any:
        return ops.matmul(source, ov.op.Constant(self.tensor(self.inputs[weight])), False, True)

    def heads(self) -> list[Any]:
        """q, k and v as (batch, heads, length, dim); k and v of the new tokens only if stateful."""
        case = self.case
        if case.is_layer:
            x = self.feed(self.tensor(self.inputs["x"]))
            split = np.array([0, 0, -1, case.head_dim])
            tokens = [ops.reshape(self.project(x, f"W_{name}"), split, True) for name in "qkv"]
            return [ops.transpose(each, np.array([0, 2, 1, 3])) for each in tokens]
        new = slice(-case.q_len if self.stateful else 0, None)
        arrays = self.inputs["q"], self.inputs["k"][:, :, new], self.inputs["v"][:, :, new]
        return [self.feed(self.tensor(array)) for array in arrays]

    def append(self, name: str, new: Any, beams: Any) -> Any:
        """The pattern that the CPU plug-in fuses with attention into its KV cache kernel."""
        case, info = self.case, ov.op.util.VariableInfo()
        info.data_shape = ov.PartialShape([-1, case.kv_heads, -1, case.head_dim])
        info.data_type, info.variable_id = self.type, name
        variable = ov.op.util.Variable(info)
        empty = ov.op.Constant(
            self.type, ov.Shape([case.batch, case.kv_heads, 0, case.head_dim]), []
        )
        past = ops.gather(ops.read_value(empty, variable), beams, np.int64(0))
        present = ops.concat([past, new], 2)
        self.assigns.append(ops.assign(present, variable))
        return present

    def repeat_heads(self, node: Any) -> Any:
        case = self.case
        if case.heads == case.kv_heads:
            return node
        repeats = np.array([1, 1, case.heads // case.kv_heads, 1, 1], np.int32)
        grouped = ops.broadcast(ops.unsqueeze(node, np.int32(2)), repeats, None, "BIDIRECTIONAL")
        return ops.reshape(grouped, np.array([0, case.heads, -1, case.head_dim], np.int32), True)

    def build(self) -> Any:
        case = self.case
        q, k, v = self.heads()
        if self.stateful:
            beams = self.feed(ov.Tensor(np.arange(case.batch, dtype=np.int32)))
            k, v = self.append("k", k, beams), self.append("v", v, beams)
        causal, bias = peer_mask(case, self.inputs)
        mask = None if bias is None else self.feed(self.tensor(bias))
        k, v = self.repeat_heads(k), self.repeat_heads(v)
        out = ops.scaled_dot_product_attention(q, k, v, mask, causal=causal)
        if case.is_layer:
            tokens = ops.transpose(out, np.array([0, 2, 1, 3]))
            out = self.project(ops.reshape(tokens, np.array([0, 0, case.width]), True), "W_o")
        return ov.Model([ops.result(out)], self.assigns, self.parameters)


def _call(case: Case, inputs: Tensors, stateful: bool) -> Call:
    model = _Model(case, inputs, stateful)
    config = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": case.threads,
        "INFERENCE_PRECISION_HINT": model.type,
        "KV_CACHE_PRECISION": model.type,
    }
    compiled = ov.Core().compile_model(model.build(), "CPU", config)
    request = compiled.create_infer_request()
    for index, tensor in enumerate(model.fed):
        request.set_input_tensor(index, tensor)

    past = case.kv_len - case.q_len
    caches = {n: model.tensor(inputs[n][:, :, :past]) for n in "kv" if stateful and past}
    calls, calls_per_reset = count(), max(int(case.kv_len * CACHE_GROWTH) // case.q_len, 1)

    def reset_cache() -> None:
        if stateful and next(calls) % calls_per_reset == 0:
            request.reset_state()
            for state in request.query_state() if past else ():
                state.state = caches[state.name]

    def outputs(_: Any) -> Tensors:
        dtype = inputs["x" if case.is_layer else "q"].dtype
        values = request.get_output_tensor().data.view(dtype)
        return {"out": values.reshape(output_shapes(case)["out"])}

    widened = compiled.get_property("INFERENCE_PRECISION_HINT") != model.type
    return Call(lambda: request.infer(share_outputs=True), outputs, reset_cache, widened)


def paths(case: Case, inputs: Tensors) -> Paths:
    if case.is_training or case.option in ("softcap", "sinks"):
        return {}
    found: Paths = {}
    decodes = case.q_len == 1 and case.mask in ("none", "causal") and case.option == "plain"
    # Without state it would repeat a grouped cache for every query head, at each step.
    if case.op != "step" and not (decodes and case.heads != case.kv_heads):
        found["SDPA"] = lambda: _call(case, inputs, stateful=False)
    if decodes or (case.q_len == case.kv_len and case.mask == "causal"):
        found["stateful SDPA"] = lambda: _call(case, inputs, stateful=True)
    return found
