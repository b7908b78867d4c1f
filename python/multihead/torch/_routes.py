"""Decides how a call reaches the library, or that it goes to PyTorch instead."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._outputs import Fields

kernels = _native.for_torch()

# A route is a sum of these, as in torch_tensors.c. With none, the extension is called directly.
FOREIGN = 1  # another device or layout, a tensor subclass, or a transform such as vmap
RECORDED = 2  # autograd must see the call
TRACED = 4  # a compiler or a dispatch mode must see the call, as a registered operator
AUTOCAST = 8

_TRACEABLE_TYPES = (Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)


def choose(*values: Any) -> int:
    """The route for a call on the tensors among `values`."""
    route: int = TRACED if is_dynamo_compiling() else kernels.route(*values)
    if route == TRACED:
        return choose_traced([value for value in values if isinstance(value, Tensor)])
    return route


def choose_traced(tensors: list[Tensor], device_type: str = "cpu") -> int:
    """The route through a registered operator, if one can take these tensors."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return FOREIGN
    for x in tensors:
        if type(x) not in _TRACEABLE_TYPES or x.device.type != device_type:
            return FOREIGN
        if x.layout != torch.strided or x.is_nested:
            return FOREIGN
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        return FOREIGN
    recorded = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    return TRACED | AUTOCAST | (RECORDED if recorded else 0)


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
