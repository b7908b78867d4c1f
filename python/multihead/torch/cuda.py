"""The attention core on CUDA tensors, for those who ask for it by name.

These kernels have not run on hardware, so everything else in `multihead.torch` leaves CUDA tensors
to PyTorch. They are in libmultihead_cuda, which is built apart (see docs/cuda.md) and found by the
system's loader, or at the path in the environment variable MULTIHEAD_CUDA_LIBRARY.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from .._types import Options
from . import _composite, _launch, _routes
from ._operators import Operator, normalize_options

__all__ = ["attention"]

_DEVICE_TYPE = "cuda"


class _Context(ctypes.Structure):
    """mha_cuda_context."""

    _fields_ = (
        ("stream", ctypes.c_void_p),
        ("cublas", ctypes.c_void_p),
        ("workspace", ctypes.c_void_p),
        ("workspace_bytes", ctypes.c_size_t),
        ("measure_workspace", ctypes.c_void_p),
        ("fault", ctypes.c_void_p),
        ("reserved", ctypes.c_uint64 * 8),
    )


@cache
def _address_of(function: str) -> int | None:
    try:
        library = ctypes.CDLL(os.environ.get("MULTIHEAD_CUDA_LIBRARY", "libmultihead_cuda.so.0"))
    except OSError as error:
        raise ImportError(
            f"cannot load the CUDA back end ({error}): build it with cmake -DMHA_CUDA=ON, and "
            "install it or set MULTIHEAD_CUDA_LIBRARY to its path"
        ) from error
    return ctypes.cast(library[f"mha_cuda_{function}"], ctypes.c_void_p).value


@contextmanager
def _stream_on(device: torch.device) -> Iterator[int]:
    with torch.cuda.device(device):
        yield torch.cuda.current_stream().cuda_stream


def _call(function: str, q: Tensor, *others: Any) -> None:
    """Queues a call on PyTorch's stream, with working memory from PyTorch's allocator."""
    launch = partial(getattr(_routes.kernels, function), q, *others)
    needed = ctypes.c_size_t()
    context = _Context(measure_workspace=ctypes.addressof(needed))
    addresses = _address_of(function), _address_of("last_error"), ctypes.addressof(context)
    target = (*addresses, q.__dlpack_device__()[0])
    launch(target)
    with _stream_on(q.device) as stream:
        workspace = q.new_empty(needed.value, dtype=torch.uint8)
        context.stream, context.measure_workspace = stream, None
        context.workspace, context.workspace_bytes = workspace.data_ptr(), needed.value
        launch(target)


def _choose(*values: Any) -> int:
    return _routes.choose_traced([x for x in values if isinstance(x, Tensor)], _DEVICE_TYPE)


_operator = Operator(
    name="cuda_attention",
    argument_types={"q": "Tensor", "k": "Tensor", "v": "Tensor"},
    result="out",
    saved=("normalizer",),
    backward_reads_result=True,
    forward=partial(_launch.attention_forward, kernel=partial(_call, "attention")),
    backward=partial(_launch.attention_backward, kernel=partial(_call, "attention_backward")),
    composite=_composite.attention,
    choose=_choose,
    device_types=None,
)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[Options],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Any) -> Any:
    """`multihead.torch.attention` on our CUDA kernels. It is differentiable, and never waits for
    the GPU, so an index out of range gives NaN in its sequence instead of an exception.

    What the kernels do not support raises NotImplementedError.
    """
    for name, operand in (("q", q), ("k", k), ("v", v)):
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(operand).__name__}")
    if q.device.type != _DEVICE_TYPE:
        raise ValueError(f"q is on {q.device}, not on a GPU: use multihead.torch.attention")
    arguments = {"q": _routes.autocast(q), "k": _routes.autocast(k), "v": _routes.autocast(v)}
    options = normalize_options(options, q)
    tensors = {n: x for n, x in (arguments | options).items() if n != "seed" and torch.is_tensor(x)}
    for name, tensor in tensors.items():
        if tensor.device != q.device:
            raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")
    route = _choose(*tensors.values())
    if route & _routes.FOREIGN:
        raise NotImplementedError("the CUDA kernels need plain tensors, outside torch.func")
    if options.get("dropout") and _is_being_captured(q):
        raise NotImplementedError("dropout in a CUDA graph would drop the same weights each time")
    _routes.draw_seed(options)
    results = _operator(route, arguments, options, return_lse, False)
    return tuple(results) if return_lse else results[0]


def _is_being_captured(x: Tensor) -> bool:
    # A compiler sees the seed as a CPU tensor, and so keeps the call out of its CUDA graphs.
    return (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )
