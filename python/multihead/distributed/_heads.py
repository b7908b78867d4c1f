"""The head-parallel layer: each rank computes its heads' share of the output, and they add up."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from ..torch import MultiHeadAttention
from ._group import Group

_HEAD_AXES = {"mask": -3, "alibi": -1, "sinks": -1, "gates": -1}
_KV_PROJECTIONS = ("W_k", "W_v")
_PER_HEAD_RESULTS = ("return_lse", "return_weights", "statistics")


def _share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


def _heads_of(rank: int, ranks: int, heads: int, kv_heads: int) -> tuple[range, range]:
    """A rank's query heads and KV heads. With too few KV heads, ranks hold copies of one."""
    group = heads // kv_heads
    if kv_heads >= ranks:
        kv = _share(kv_heads, rank, ranks)
        return range(kv.start * group, kv.stop * group), kv
    kv_head = rank * kv_heads // ranks
    holders = [other for other in range(ranks) if other * kv_heads // ranks == kv_head]
    part = _share(group, holders.index(rank), len(holders))
    first = kv_head * group
    return range(first + part.start, first + part.stop), range(kv_head, kv_head + 1)


class HeadParallelAttention(torch.nn.Module):
    """`multihead.torch.MultiHeadAttention`, with the heads divided among the ranks of `group`.

    Every rank gives the same arguments and inputs, and gets the whole output. `local` is the layer
    of this rank's `heads` and `kv_heads`. The state dict is that of the undivided layer, so
    `state_dict()` gathers, and every rank must call it.
    """

    def __init__(
        self,
        d_model: int,
        n_heads: int,
        *,
        group: dist.ProcessGroup | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._group = Group(group)
        shapes_only: dict[str, Any] = {**settings, "device": "meta"}
        whole = MultiHeadAttention(d_model, n_heads, **shapes_only)
        self._shapes = {name: tuple(p.shape) for name, p in whole.named_parameters()}
        self._common = {
            "the layer": whole.extra_repr(),
            "the weights' dtype": whole.W_q.weight.dtype,
            "the weights' shapes": self._shapes,
        }
        own_seed = int(torch.randint(1 << 62, ()))
        seed, *_ = self._group.agree("HeadParallelAttention", self._common, own_seed)
        rank, ranks = self._group.rank, self._group.size
        if n_heads < ranks:
            raise ValueError(
                f"n_heads is {n_heads}, which leaves some of the {ranks} ranks no head"
            )
        if "rotary_frequencies" in self._shapes:
            raise NotImplementedError("`rotary_frequencies` cannot be a parameter here")

        self.n_heads, self.n_kv_heads = n_heads, whole.n_kv_heads
        self.heads, self.kv_heads = _heads_of(rank, ranks, n_heads, whole.n_kv_heads)
        settings |= {"n_kv_heads": len(self.kv_heads), "head_dim": whole.head_dim}
        with torch.random.fork_rng(
            []
        ):  # unequal shares would put the ranks' generators out of step
            self.local = MultiHeadAttention(d_model, len(self.heads), **settings)
        if rank != 0:
            self.local.W_o.register_parameter("bias", None)  # it joins the sum once
        self._initialize(seed)
        self.register_state_dict_post_hook(_gather_state)
        self.register_load_state_dict_pre_hook(_slice_state)

    def _place(self, name: str) -> tuple[slice, ...]:
        """Where this rank's parameter lies in the undivided one."""
        heads = self.kv_heads if name.startswith(_KV_PROJECTIONS) else self.heads
        features = slice(heads.start * self.local.head_dim, heads.stop * self.local.head_dim)
        return {"W_o.weight": (slice(None), features), "W_o.bias": ()}.get(name, (features,))

    @torch.no_grad()
    def _initialize(self, seed: int) -> None:
        """As `nn.Linear` would fill the undivided weights: heads differ, and copies are equal."""
        for name, parameter in self.local.named_parameters():
            bound = self._shapes[name.replace("bias", "weight")][1] ** -0.5
            heads = self.kv_heads if name.startswith(_KV_PROJECTIONS) else self.heads
            own_seed = hash((seed, list(self._shapes).index(name), heads.start)) % (1 << 63)
            parameter.uniform_(-bound, bound, generator=torch.Generator().manual_seed(own_seed))

    def forward(
        self, x: torch.Tensor, mask: torch.Tensor | None = None, **options: Any
    ) -> torch.Tensor:
        """As the undivided layer's, and returns y alone. A `cache` holds this rank's KV heads."""
        for name in _PER_HEAD_RESULTS:
            if options.pop(name, None):
                raise NotImplementedError(f"`{name}` is not gathered from the ranks")
        given = sorted({"x": x, "mask": mask, **options}.items())  # gradients are summed in order
        arguments = {name: value for name, value in given if value is not None}
        copies = self._padded_copies()
        common = self._common | {name: _describe(value) for name, value in arguments.items()}
        common |= {"the copies that train": [*copies], "training": self.training}
        self._group.agree("HeadParallelAttention.forward", common)

        trained = {name: value for name, value in arguments.items() if _is_trained(value)} | copies
        if trained:
            summed = _SumGradients.apply(self._group, common, *trained.values())
            arguments |= zip(trained, summed, strict=True)
        weights = {name: arguments.pop(name)[self._place(name)] for name in copies}
        for name in arguments.keys() & _HEAD_AXES:
            arguments[name] = self._own_heads(name, arguments[name])
        if arguments.get("dropout", self.training and self.local.dropout):
            # Ranks often share PyTorch's seed, and their heads must not share masks.
            seed = arguments["seed"] if "seed" in arguments else torch.randint(1 << 62, ())
            arguments["seed"] = hash((int(seed), self._group.rank)) % (1 << 63)

        if weights:
            share = torch.func.functional_call(self.local, weights, (), arguments)
        else:
            share = self.local(**arguments)
        return _Sum.apply(self._group, share)

    def _padded_copies(self) -> dict[str, torch.Tensor]:
        """The trained parameters that several ranks hold, in place among zeros, ready to sum."""
        copies = {}
        if self.n_kv_heads < self._group.size:
            for name, parameter in self.local.named_parameters():
                if name.startswith(_KV_PROJECTIONS) and _is_trained(parameter):
                    copies[name] = parameter.new_zeros(self._shapes[name])
                    copies[name][self._place(name)] = parameter
        return copies

    def _own_heads(self, name: str, values: Any) -> Any:
        values = values if isinstance(values, torch.Tensor) else torch.tensor(np.asarray(values))
        axis = _HEAD_AXES[name]
        if values.ndim < -axis or values.shape[axis] == 1:
            return values
        if values.shape[axis] != self.n_heads:
            raise ValueError(f"{name} has {values.shape[axis]} heads, not 1 or {self.n_heads}")
        return values.narrow(axis, self.heads.start, len(self.heads))

    def extra_repr(self) -> str:
        return f"heads {self.heads.start} to {self.heads.stop - 1} of {self.n_heads}"


def _is_trained(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled()


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {tuple(value.shape)}" + " with requires_grad" * _is_trained(value)
    if isinstance(value, list | np.ndarray):
        return f"shape {np.shape(value)}"
    return value if isinstance(value, int | float | tuple) else type(value).__name__


def _gather_state(layer: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    layer._group.agree("HeadParallelAttention.state_dict", layer._common | {"the name": prefix})
    dtype = layer.local.W_q.weight.dtype
    # Of the ranks that hold copies of a KV head, the one with its first query head gives it.
    gives_kv = layer.heads.start % (layer.n_heads // layer.n_kv_heads) == 0
    for name, shape in layer._shapes.items():
        whole = torch.zeros(shape, dtype=dtype)
        if name == "W_o.bias" and layer._group.rank != 0:
            part = None
        else:
            part = state.pop(f"{prefix}local.{name}").detach()
        if part is not None and (gives_kv or not name.startswith(_KV_PROJECTIONS)):
            whole[layer._place(name)] = part
        state[prefix + name] = layer._group.sum(whole).to(dtype)


def _slice_state(
    layer: Any,
    state: dict[str, Any],
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    own = dict(layer.local.named_parameters())
    for name, shape in layer._shapes.items():
        whole, part = state.pop(prefix + name, None), own.get(name)
        if whole is None:
            missing.append(prefix + name)
        elif whole.shape != shape:
            errors.append(f"size mismatch for {prefix}{name}: {tuple(whole.shape)}, not {shape}")
        elif part is not None:
            part = whole[layer._place(name)].detach().clone(memory_format=torch.contiguous_format)
        if part is not None:
            state[f"{prefix}local.{name}"] = part


class _Sum(torch.autograd.Function):
    """Adds the ranks' shares. All ranks go on to the same loss, so each has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, group: Group, share: torch.Tensor) -> torch.Tensor:
        return group.sum(share).to(share.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, gradient


class _SumGradients(torch.autograd.Function):
    """Passes on tensors that several ranks use, and adds up those ranks' gradients."""

    @staticmethod
    def forward(
        ctx: Any, group: Group, common: Mapping[str, Any], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.group, ctx.common = group, common
        return tensors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.group.agree("the backward of HeadParallelAttention", ctx.common)
        return None, None, *(ctx.group.sum(g).to(g.dtype) for g in gradients)
