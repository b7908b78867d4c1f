"""A case's random inputs, and the raw files in which tensors pass between processes."""

from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .cases import Array, Case

Tensors: TypeAlias = dict[str, Array]

WEIGHTS = ("W_q", "W_k", "W_v", "W_o")
ALIGNMENT = 64


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bf16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype({"f32": np.float32, "f16": np.float16}[name])


def input_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    """The shapes of the inputs, less a mask."""
    shapes: dict[str, tuple[int, ...]] = {}
    if case.is_layer:
        narrow = case.kv_heads * case.head_dim
        shapes["x"] = (case.batch, case.q_len, case.width)
        for name, rows in zip(WEIGHTS, (case.width, narrow, narrow, case.width), strict=True):
            shapes[name] = (rows, case.width)
    else:
        shapes["q"] = (case.batch, case.heads, case.q_len, case.head_dim)
    if not case.is_layer or case.op == "step":
        shapes["k"] = shapes["v"] = (case.batch, case.kv_heads, case.kv_len, case.head_dim)
    if case.is_training:
        shapes["d_out"] = shapes["x" if case.is_layer else "q"]
    if case.option == "sinks":
        shapes["sinks"] = (case.heads,)
    return shapes


def trained_inputs(case: Case) -> tuple[str, ...]:
    if not case.is_training:
        return ()
    return ("x", *WEIGHTS) if case.is_layer else ("q", "k", "v")


def output_shapes(case: Case) -> dict[str, tuple[int, ...]]:
    shapes = input_shapes(case)
    gradients = {f"d_{name}": shapes[name] for name in trained_inputs(case)}
    return {"out": shapes["x" if case.is_layer else "q"], **gradients}


def split_heads(case: Case, tokens: Any) -> Any:
    """(..., tokens, heads * dim) as (..., heads, tokens, dim), for an array or a tensor."""
    return tokens.reshape(*tokens.shape[:-1], -1, case.head_dim).swapaxes(-2, -3)


def join_heads(heads: Any) -> Any:
    tokens = heads.swapaxes(-2, -3)
    return tokens.reshape(*tokens.shape[:-2], -1)


def visible_pairs(case: Case, positions: Array) -> Array:
    """Booleans, (batch or 1, 1, queries or 1, keys)."""
    first, end = case.visible_keys(positions)
    keys = np.arange(case.kv_len)
    return ((keys >= first[..., None]) & (keys < end[..., None]))[:, None]


def score_bias(case: Case, inputs: Tensors, queries: Array | slice = slice(None)) -> Array | None:
    """The mask and ALiBi as one float32 array to add to the scores, or None if all zero."""
    positions = case.positions[queries]
    if case.mask in ("random", "bias"):
        mask = inputs["mask"][:, :, queries]
    else:
        mask = visible_pairs(case, positions)
    if case.mask == "bias":
        bias: Array = mask.astype(np.float32)
    else:
        bias = np.where(mask, np.float32(0), np.float32(-np.inf))
    if case.option == "alibi":
        distance = np.abs(positions[:, None] - np.arange(case.kv_len)).astype(np.float32)
        bias = bias - case.slopes[:, None, None] * distance
    return bias if bias.any() else None


def _uniform(random: np.random.Generator, shape: tuple[int, ...], deviation: float) -> Array:
    values = random.random(shape, np.float32)
    values -= 0.5
    values *= deviation * 12**0.5
    return values


def make_inputs(case: Case) -> Tensors:
    random = np.random.default_rng(list(case.shape.encode()))
    dtype = numpy_dtype(case.dtype)
    inputs = {
        name: _uniform(random, shape, case.width**-0.5 if name in WEIGHTS else 1).astype(
            dtype, copy=False
        )
        for name, shape in input_shapes(case).items()
    }
    if case.mask == "bias":
        inputs["mask"] = _uniform(random, _mask_shape(case), 1).astype(dtype, copy=False)
    elif case.mask == "random":
        inputs["mask"] = random.integers(2, size=_mask_shape(case), dtype=bool)
        inputs["mask"][..., -1] = True  # peers differ on a query that sees nothing
    elif case.has_mask_array:
        inputs["mask"] = visible_pairs(case, case.positions)
    if case.op == "step":
        # k and v end as the step leaves them, so a peer may attend to them without appending.
        for name in "kv":
            new = inputs["x"].astype(np.float32) @ inputs[f"W_{name}"].astype(np.float32).T
            inputs[name][:, :, -case.q_len :] = split_heads(case, new)
    return inputs


def _mask_shape(case: Case) -> tuple[int, ...]:
    if case.mask == "padding":
        return (case.batch, 1, 1, case.kv_len)
    return (1, case.heads if case.mask == "bias" else 1, case.q_len, case.kv_len)


def _is_transposed(case: Case, name: str, rank: int) -> bool:
    return case.layout == "tokens-first" and rank == 4 and name != "mask"


def save(case: Case, tensors: Tensors, folder: Path, suffix: str) -> None:
    for name, tensor in tensors.items():
        stored = tensor.swapaxes(1, 2) if _is_transposed(case, name, tensor.ndim) else tensor
        (folder / f"{name}.{suffix}").write_bytes(np.ascontiguousarray(stored).view(np.uint8).data)


def _load(case: Case, path: Path, shape: tuple[int, ...]) -> Array:
    name, size = path.stem, path.stat().st_size
    memory = np.empty(size + ALIGNMENT, np.uint8)  # aligned as a framework's own tensors are
    memory = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    with path.open("rb") as file:
        file.readinto(memory.data)
    is_boolean = name == "mask" and case.mask != "bias"
    values = memory.view(np.bool_ if is_boolean else numpy_dtype(case.dtype))
    if _is_transposed(case, name, len(shape)):
        return values.reshape(shape[0], shape[2], shape[1], shape[3]).swapaxes(1, 2)
    return values.reshape(shape)


def load_inputs(case: Case, folder: Path) -> Tensors:
    shapes = input_shapes(case) | ({"mask": _mask_shape(case)} if case.has_mask_array else {})
    return {name: _load(case, folder / f"{name}.in", shape) for name, shape in shapes.items()}


def take_outputs(case: Case, folder: Path) -> Tensors:
    """Reads the outputs as float32 and deletes their files, so none can pass for another's."""
    outputs = {}
    for name, shape in output_shapes(case).items():
        path = folder / f"{name}.out"
        outputs[name] = _load(case, path, shape).astype(np.float32, copy=False)
        path.unlink()
    return outputs
