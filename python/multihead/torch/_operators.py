"""Ties the library's forward and backward calls into autograd and torch.compile.

A registered operator costs more time per call than a small attention does, so eager code goes
through an autograd.Function, or straight to the library. All routes share one backward.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._outputs import Fields
from . import _routes
from ._launch import Returns

# The operators' schema for the keywords of `Options`. A tensor `q_offset` becomes `q_offsets`.
OPTION_TYPES = {
    "mask": "Tensor?",
    "causal": "bool?",
    "q_offset": "SymInt?",
    "q_offsets": "Tensor?",
    "window": "SymInt[]?",
    "kv_lens": "Tensor?",
    "scale": "float?",
    "softcap": "float?",
    "alibi": "Tensor?",
    "sinks": "Tensor?",
    "gates": "Tensor?",
    "dropout": "float?",
    "seed": "Tensor?",
    "q_starts": "Tensor?",
    "kv_starts": "Tensor?",
    "block_table": "Tensor?",
    "k_scales": "Tensor?",
    "v_scales": "Tensor?",
    "threads": "int?",
}


def normalize_options(options: Fields, like: Tensor) -> Fields:
    """Drops each None, and gives every other value the type that OPTION_TYPES has for it."""
    normal = {}
    for name, value in options.items():
        if name not in OPTION_TYPES:
            raise TypeError(f"unexpected keyword argument '{name}'")
        if value is None:
            continue
        if name == "q_offset" and not isinstance(value, int | torch.SymInt):
            name = "q_offsets"
        if name == "window":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"window must be (left, right), not {value!r}")
            value = [-1 if side is None else side for side in value]
        elif name == "seed" and not isinstance(value, Tensor):
            value = torch.tensor((int(value) + 2**63) % 2**64 - 2**63, device="cpu")
        elif OPTION_TYPES[name] == "Tensor?" and not isinstance(value, Tensor):
            per_head = name in ("alibi", "sinks", "gates")
            dtype = torch.promote_types(like.dtype, torch.float32) if per_head else None
            value = torch.tensor(value, dtype=dtype, device=like.device)
        elif OPTION_TYPES[name] == "float?" and isinstance(value, Tensor):
            if value.requires_grad:
                raise TypeError(f"{name} must be a number: it has no gradient")
            value = float(value)
        normal[name] = value
    return normal


@dataclass
class Operator:
    """One differentiable call, registered as torch.ops.multihead.<name> and <name>_backward."""

    name: str
    argument_types: dict[str, str]
    result: str  # the name of the main output
    saved: tuple[str, ...]  # what Returns.saved adds to the outputs
    backward_reads_result: bool
    forward: Callable[..., list[Tensor]]  # as in _launch
    backward: Callable[..., list[Tensor]]
    composite: Callable[[Fields, Fields, Returns], list[Tensor]]  # the same in PyTorch's operators
    choose: Callable[..., int] = _routes.choose
    device_types: str | None = "cpu"

    def __post_init__(self) -> None:
        types = self.argument_types | OPTION_TYPES
        self.input_names = tuple(types)
        self._saved_names = (self.result, "weights", *self.saved)
        self._given_names = (self.result, "lse", "weights")
        inputs = ", ".join(f"{kind} {name}" for name, kind in types.items())
        self.forward_op = _register(
            self.name,
            f"({inputs}, bool return_lse, bool return_weights, bool return_saved) -> Tensor[]",
            self._forward_flat,
            self.device_types,
        )
        self.backward_op = _register(
            f"{self.name}_backward",
            f"({inputs}, Tensor?[] saved, Tensor?[] given, str wanted) -> Tensor[]",
            self._backward_flat,
            self.device_types,
        )
        self.forward_op.register_autograd(self._backward_of_op, setup_context=self._remember_op)

    def __call__(
        self, route: int, arguments: Fields, options: Fields, lse: bool, weights: bool
    ) -> Sequence[Tensor]:
        """Returns the result and the further outputs. `options` are normalized."""
        returns = Returns(lse, weights, saved=bool(route & _routes.RECORDED))
        if route & _routes.TRACED:
            outputs = self.forward_op(*self._flatten(arguments, options), *returns)
            return outputs[: 1 + lse + weights]
        if route & _routes.RECORDED:
            inputs = arguments | options
            tracked = {n: x for n, x in inputs.items() if isinstance(x, Tensor) and x.requires_grad}
            return _Recorded.apply(
                self, (arguments, options, returns, [*tracked]), *tracked.values()
            )
        return self.forward(arguments, options, returns)

    def _flatten(self, arguments: Fields, options: Fields) -> list[Any]:
        inputs = arguments | options
        return [inputs.get(name) for name in self.input_names]

    def _split(self, flat: Sequence[Any]) -> tuple[Fields, Fields]:
        inputs = _present(self.input_names, flat[: len(self.input_names)])
        arguments = {name: inputs.pop(name) for name in self.argument_types if name in inputs}
        return arguments, inputs

    def _output_names(self, returns: Returns) -> list[str]:
        further = ["lse"] * returns.lse + ["weights"] * returns.weights
        return [self.result, *further, *(self.saved if returns.saved else ())]

    def _forward_flat(self, *flat: Any, launch: bool) -> list[Tensor]:
        return self.forward(*self._split(flat), Returns(*flat[-3:]), launch)

    def _backward_flat(self, *flat: Any, launch: bool) -> list[Tensor]:
        saved, given, wanted = flat[-3:]
        saved, given = _present(self._saved_names, saved), _present(self._given_names, given)
        return self.backward(*self._split(flat), saved, given, wanted.split(), launch)

    def _remember_op(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        returns = Returns(*inputs[-3:])
        self.remember(ctx, *self._split(inputs), returns, output)
        ctx.mark_non_differentiable(*output[1 + returns.lse + returns.weights :])

    def _backward_of_op(self, ctx: Any, gradients: Sequence[Tensor | None]) -> tuple[Any, ...]:
        needs = zip(self.input_names, ctx.needs_input_grad, strict=False)
        wanted = [name for name, needed in needs if needed is True]
        found = dict(zip(wanted, self.differentiate(ctx, gradients, wanted), strict=True))
        return (*map(found.get, self.input_names), None, None, None)

    def remember(
        self, ctx: Any, arguments: Fields, options: Fields, returns: Returns, outputs: list[Tensor]
    ) -> None:
        """Keeps what backward needs: tensors through autograd, which notices changes to them."""
        saved = dict(zip(self._output_names(returns), outputs, strict=True))
        saved.pop("lse", None)
        if not self.backward_reads_result:
            del saved[self.result]
        tensors, ctx.settings = saved, {}
        for name, value in (arguments | options).items():
            (tensors if isinstance(value, Tensor) else ctx.settings)[name] = value
        ctx.tensor_names, ctx.returns, ctx.result_shape = [*tensors], returns, outputs[0].shape
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)

    def differentiate(
        self, ctx: Any, gradients: Sequence[Tensor | None], wanted: Collection[str]
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of the inputs named in `wanted`, from those of the outputs."""
        options = dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True), **ctx.settings)
        arguments = {name: options.pop(name) for name in self.argument_types if name in options}
        saved = {name: options.pop(name) for name in self._saved_names if name in options}
        given = _present(self._output_names(ctx.returns), gradients)
        if not given:
            return [None] * len(wanted)
        return self.gradients(arguments, options, saved, given, wanted, ctx.result_shape)

    def gradients(
        self,
        arguments: Fields,
        options: Fields,
        saved: Fields,
        given: Fields,
        wanted: Collection[str],
        result_shape: Sequence[int],
    ) -> Sequence[Tensor | None]:
        """Runs backward by the route that the `given` gradients and autograd's state need."""
        route = self.choose(*given.values())
        if route & _routes.FOREIGN or torch.is_grad_enabled() or needs_composite(wanted):
            return self._differentiate_composite(arguments, options, given, wanted)
        if self.result not in given:
            like = next(iter(arguments.values()))
            given[self.result] = like.new_zeros(()).expand(result_shape)
        if "weights" not in given:
            saved.pop("weights", None)
        if "normalizer" not in saved:  # a graph that was captured for inference is being trained
            outputs = self.forward_op(*self._flatten(arguments, options), *Returns(saved=True))
            saved.update(zip(self.saved, outputs[1:], strict=True))
        if not route & _routes.TRACED:
            return self.backward(arguments, options, saved, given, wanted)
        return self.backward_op(
            *self._flatten(arguments, options),
            [saved.get(name) for name in self._saved_names],
            [given.get(name) for name in self._given_names],
            " ".join(wanted),
        )

    def _differentiate_composite(
        self, arguments: Fields, options: Fields, given: Fields, wanted: Collection[str]
    ) -> Sequence[Tensor | None]:
        """Gradients that PyTorch can differentiate again, or that are batched."""
        create_graph = torch.is_grad_enabled()
        returns = Returns("lse" in given, "weights" in given)
        with torch.enable_grad():
            inputs = []
            for name in wanted:
                # One tensor may be q, k and v at once. Each use needs a gradient of its own.
                fields = arguments if name in arguments else options
                fields[name] = fields[name].view_as(fields[name])
                inputs.append(fields[name])
            results = self.composite(arguments, options, returns)
        outputs = dict(zip(self._output_names(returns), results, strict=False))
        names = [name for name in given if outputs[name].requires_grad]
        if not names:
            return [None] * len(inputs)
        return torch.autograd.grad(
            [outputs[name] for name in names],
            inputs,
            [given[name] for name in names],
            create_graph=create_graph,
            allow_unused=True,
        )


def needs_composite(wanted: Collection[str]) -> bool:
    """Whether one of these inputs is one whose gradient the library does not compute."""
    return "alibi" in wanted or "gates" in wanted or "rotary_frequencies" in wanted


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, call: Any, *tracked: Tensor) -> tuple[Tensor, ...]:
        arguments, options, returns, ctx.wanted = call
        outputs = operator.forward(arguments, options, returns)
        ctx.operator = operator
        operator.remember(ctx, arguments, options, returns, outputs)
        return tuple(outputs[: 1 + returns.lse + returns.weights])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.operator.differentiate(ctx, gradients, ctx.wanted)


def _present(names: Sequence[str], values: Sequence[Any]) -> Fields:
    return {name: value for name, value in zip(names, values, strict=False) if value is not None}


def _register(
    name: str, schema: str, call: Callable[..., list[Tensor]], devices: str | None
) -> Any:
    operator = torch.library.custom_op(
        f"multihead::{name}",
        lambda *flat: call(*flat, launch=True),
        mutates_args=(),
        device_types=devices,
        schema=schema,
    )
    operator.register_fake(partial(call, launch=False))
    return operator
