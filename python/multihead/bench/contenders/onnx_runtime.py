"""ONNX Runtime's attention operators, each on the layout that it prefers, with bound buffers."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import; a benchmark reports to nobody

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from ..cases import SOFTCAP, Array, Case
from ..data import WEIGHTS, Tensors, join_heads, split_heads
from ..process import allowed_cpus
from . import Call, Paths, peer_mask

VERSION = onnxruntime.__version__
MICROSOFT = "com.microsoft"
FATAL_ONLY = 4
CPUS = allowed_cpus()

onnxruntime.set_default_logger_severity(FATAL_ONLY)


def _element_type(array: Array) -> int:
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def _placeholder(name: str, array: Array) -> onnx.TensorProto:
    """A constant whose values are handed over in memory, which spares serialising them."""
    return onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=_element_type(array),
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value=name)],
    )


def _session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = FATAL_ONLY
    # It pins its pool only if it chooses the number of threads itself, and never the caller.
    if 1 < threads <= len(CPUS):
        os.sched_setaffinity(0, CPUS[:1])
        pinned = ";".join(str(cpu + 1) for cpu in CPUS[1:threads])  # it counts from 1
        options.add_session_config_entry("session.intra_op_thread_affinities", pinned)
    return options


class _Graph:
    """A model for one case, with the arrays that its inputs and outputs are bound to."""

    def __init__(self, case: Case, inputs: Tensors) -> None:
        self.case, self.inputs = case, inputs
        self.dtype = inputs["x" if case.is_layer else "q"].dtype
        self.nodes: list[onnx.NodeProto] = []
        self.constants: Tensors = {}
        self.fed: Tensors = {}
        self.written: Tensors = {}
        self.causal, self._bias = peer_mask(case, inputs)

    def feed(self, name: str, array: Array) -> str:
        self.fed[name] = np.ascontiguousarray(array)
        return name

    def constant(self, name: str, array: Array) -> str:
        self.constants[name] = np.ascontiguousarray(array)
        return name

    def add(self, op: str, inputs: list[str], *more_outputs: str, **attributes: Any) -> str:
        name = f"node{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name, *more_outputs], **attributes))
        return name

    def project(self, source: str, weight: str) -> str:
        matrix = self.constant(weight, self.inputs[weight])
        return self.add("FusedMatMul", [source, matrix], domain=MICROSOFT, transB=1)

    def tokens(self, name: str) -> str:
        """q, k or v of the queries' own tokens, as (batch, tokens, heads * dim)."""
        if self.case.is_layer:
            return self.project(self.feed("x", self.inputs["x"]), f"W_{name}")
        return self.feed(f"new_{name}", join_heads(self.inputs[name][:, :, -self.case.q_len :]))

    def bias(self) -> str:
        if self._bias is None:
            return ""
        shape = (*self._bias.shape[:2], self.case.q_len, self.case.kv_len)
        return self.feed("bias", np.broadcast_to(self._bias, shape))

    def finish(self, heads: str, joined: bool = True) -> Call:
        case = self.case
        name = self.project(heads, "W_o") if case.is_layer else heads
        shape = (case.batch, case.q_len, case.width) if joined else self.inputs["q"].shape
        out = self.written[name] = np.empty(shape, self.dtype)
        session, widened = self._start()
        binding = session.io_binding()
        for bind, arrays in (binding.bind_input, self.fed), (binding.bind_output, self.written):
            for name, array in arrays.items():
                bind(name, "cpu", 0, _element_type(array), array.shape, array.ctypes.data)

        def outputs(_: None, keep_alive: _Graph = self) -> Tensors:
            return {"out": split_heads(case, out) if joined and not case.is_layer else out}

        return Call(partial(session.run_with_iobinding, binding), outputs, widened=widened)

    def _start(self) -> tuple[Any, bool]:
        """The session, and whether it casts to float32 for want of an operator."""
        fed, written = (
            [helper.make_tensor_value_info(n, _element_type(a), a.shape) for n, a in arrays.items()]
            for arrays in (self.fed, self.written)
        )
        constants = [_placeholder(name, array) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "attention", fed, written, constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        options = _session_options(self.case.threads)
        if values := [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in self.constants.values()]:
            options.add_external_initializers(list(self.constants), values)
        if self.case.dtype != "f32":
            options.optimized_model_filepath = "optimized.onnx"
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        if self.case.dtype == "f32":
            return session, False
        nodes = onnx.load(options.optimized_model_filepath).graph.node
        return session, any(node.op_type == "Cast" for node in nodes)


def _softcap(case: Case) -> float:
    return SOFTCAP if case.option == "softcap" else 0.0


def _standard(graph: _Graph) -> Call:
    case = graph.case
    attributes = {"is_causal": int(graph.causal), "softcap": _softcap(case)}
    if case.is_layer:
        qkv = [graph.tokens(name) for name in "qkv"]
        attributes |= {"q_num_heads": case.heads, "kv_num_heads": case.kv_heads}
    else:
        qkv = [graph.feed(name, graph.inputs[name]) for name in "qkv"]
    return graph.finish(graph.add("Attention", [*qkv, graph.bias()], **attributes), case.is_layer)


def _multi_head(graph: _Graph) -> Call:
    case = graph.case
    kv = [graph.tokens(n) if case.op == "layer" else graph.feed(n, graph.inputs[n]) for n in "kv"]
    inputs = [graph.tokens("q"), *kv, "", "", graph.bias()]
    attributes = {"num_heads": case.heads, "unidirectional": int(graph.causal)}
    return graph.finish(graph.add("MultiHeadAttention", inputs, domain=MICROSOFT, **attributes))


def _group_query(graph: _Graph) -> Call:
    """Appends the newest tokens to a cache in place, and attends to that."""
    case = graph.case
    for name in "kv":
        shape = (case.batch, case.kv_heads, case.kv_len, case.head_dim)
        cache = np.array(graph.inputs.get(name, np.zeros(shape, graph.dtype)), order="C")
        graph.written[f"present_{name}"] = graph.fed[f"past_{name}"] = cache
    flagged = case.mask_kind in ("causal", "local") and case.option != "alibi"
    inputs = [
        *(graph.tokens(name) for name in "qkv"),
        *("past_k", "past_v"),
        graph.feed("last_key", np.full(case.batch, case.kv_len - 1, np.int32)),
        graph.feed("keys", np.array([case.kv_len], np.int32)),
        *("", "", ""),
        "" if flagged else graph.bias(),
        graph.feed("sinks", graph.inputs["sinks"]) if case.option == "sinks" else "",
    ]
    attributes = {"num_heads": case.heads, "kv_num_heads": case.kv_heads, "softcap": _softcap(case)}
    if flagged and case.mask_kind == "local":
        attributes["local_window_size"] = case.mask_size
    if not flagged and case.q_len > 1:
        attributes["causal"] = 0
    outputs = ("present_k", "present_v")
    return graph.finish(
        graph.add("GroupQueryAttention", inputs, *outputs, domain=MICROSOFT, **attributes)
    )


def _fused_projections(graph: _Graph) -> Call:
    case = graph.case
    weights = np.concatenate([graph.inputs[name] for name in WEIGHTS[:3]]).T
    inputs = [
        graph.feed("x", graph.inputs["x"]),
        graph.constant("W_qkv", weights),
        graph.constant("b_qkv", np.zeros(3 * case.width, graph.dtype)),
        *("", ""),
        graph.bias(),
    ]
    attributes = {"num_heads": case.heads, "unidirectional": int(graph.causal)}
    return graph.finish(graph.add("Attention", inputs, domain=MICROSOFT, **attributes))


def paths(case: Case, inputs: Tensors) -> Paths:
    if case.is_training:
        return {}
    classic = case.heads == case.kv_heads and case.option in ("plain", "alibi")
    operators: list[tuple[str, Callable[[_Graph], Call], bool]] = [
        ("Attention", _standard, case.option != "sinks" and case.op != "step"),
        ("MultiHeadAttention", _multi_head, classic and case.op != "step"),
        ("GroupQueryAttention", _group_query, case.q_len <= case.kv_len),
        ("fused Attention", _fused_projections, classic and case.op == "layer"),
    ]

    def build(operator: Callable[[_Graph], Call]) -> Call:
        if case.dtype == "bf16":
            _require_bf16()
        return operator(_Graph(case, inputs))

    return {name: partial(build, operator) for name, operator, applies in operators if applies}


def _require_bf16() -> None:
    """Spares building a large model to learn that it cannot run."""
    for kernel in onnxruntime.capi._pybind_state.get_all_opkernel_def():
        is_attention = kernel.op_name in ("Attention", "MultiHeadAttention", "GroupQueryAttention")
        on_cpu = kernel.provider == "CPUExecutionProvider"
        if is_attention and on_cpu and "bfloat16" in str(kernel.type_constraints):
            return
    raise NotImplementedError("no attention operator for bf16")
