"""Decides how a call reaches the library, or that it goes to PyTorch instead."""

from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from .. import _native
from .._outputs import Fields

kernels = _native.for_torch(torch)

# A route is a sum of these; with none, the extension is called directly. The first three are also
# the bits of survey() in torch_tensors.c.
FOREIGN = 1  # another device or layout, a tensor subclass, or a transform such as vmap
RECORDED = 2  # autograd must see the call
UNEQUAL_BATCHES = 4  # the first three tensors may differ before their last two axes
TRACED = 8  # a compiler or a dispatch mode must see the call, as a registered operator
AUTOCAST = 16

_TRACEABLE_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def choose(*values: Any) -> int:
    """The route for a call on the tensors among `values`."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return FOREIGN
    if is_compiling() or _len_torch_dispatch_stack():
        return _choose_traced([value for value in values if isinstance(value, Tensor)])
    if _is_tracing():  # TorchScript's traces are made to run where this package is absent
        return FOREIGN
    route: int = kernels.survey(*values)
    if route & RECORDED and not torch.is_grad_enabled():
        route -= RECORDED
    return route | AUTOCAST if _is_any_autocast_enabled() else route


def _choose_traced(tensors: list[Tensor]) -> int:
    for x in tensors:
        if type(x) not in _TRACEABLE_TYPES or x.device.type != "cpu":
            return FOREIGN
        if x.layout != torch.strided or x.is_nested:
            return FOREIGN
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        return FOREIGN
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return TRACED | UNEQUAL_BATCHES | AUTOCAST | (RECORDED if recorded else 0)


def autocast(x: Any) -> Any:
    """Casts an operand as autocast would for a matrix product."""
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dtype == torch.float64:
        return x
    device = x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return x
    return x.to(torch.get_autocast_dtype(device))


def draw_seed(options: Fields) -> None:
    """Takes dropout's seed from PyTorch's generator, which checkpointing saves and restores."""
    if options.get("dropout") and options.get("seed") is None:
        options["seed"] = torch.randint(2**63 - 1, (), device="cpu")
