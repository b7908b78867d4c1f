"""The mask function: says what is visible with flags and a padding row, not an L x L array."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as masking
from transformers.utils.import_utils import is_tracing

MaskFunction: TypeAlias = Callable[..., Any]

# The keys seen to the left and right of a query's position; None has no limit.
Window: TypeAlias = tuple[int | None, int | None]
EVERYTHING: Window = (None, None)
CAUSAL: Window = (None, 0)

# transformers builds a sliding window as a closure over its size and one of these.
_AND_MASK = masking.and_masks().__code__
_ONE_SIDED = masking.sliding_window_overlay(1).__code__
_TWO_SIDED = masking.sliding_window_bidirectional_overlay(1).__code__


class LazyMask(torch.Tensor):
    """Eager attention's float mask, (batch, 1, queries, keys), built only if something uses it.

    Our attention reads the description instead. But many models compute with the mask themselves,
    and some never call the attention function: those get the very values that they expect.

    visible: a boolean view of that shape, often of one row. Ignored if `all_visible`.
    window, q_offset: as in `multihead.Options`. They hide further keys.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, visible: torch.Tensor, dtype: torch.dtype, *_: Any) -> Self:
        return cls._make_wrapper_subclass(cls, visible.shape, dtype=dtype, device=visible.device)

    def __init__(
        self,
        visible: torch.Tensor,
        dtype: torch.dtype,
        all_visible: bool,
        window: Window,
        q_offset: int | None,
    ) -> None:
        self.visible = visible
        self.all_visible = all_visible
        self.window = window
        self.q_offset = q_offset
        self.array: torch.Tensor | None = None
        self.built = False  # if so, the model may have written to the array, which then decides

    def build(self) -> torch.Tensor:
        if self.array is None:
            queries, keys = self.visible.shape[-2:]
            offset = keys - queries if self.q_offset is None else self.q_offset
            visible, (left, right) = self.visible, self.window
            if left is not None:
                visible = visible.triu(offset - left)
            if right is not None:
                visible = visible.tril(offset + right)
            zero = visible.new_zeros((), dtype=self.dtype)
            self.array = torch.where(visible, zero, torch.finfo(self.dtype).min).contiguous()
            self.built = True
        return self.array

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.detach.default and not args[0].built:  # by checkpointing
            return cls(args[0].visible, *args[0].__tensor_flatten__()[1])
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return operator(*args, **kwargs)

    # These three are not dispatched.
    def tolist(self) -> list[Any]:
        return self.build().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.build().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.build().clone()

    # These two let torch.compile see through it.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["visible"], (self.dtype, self.all_visible, self.window, self.q_offset)

    @staticmethod
    def __tensor_unflatten__(tensors: Any, description: Any, *_: Any) -> "LazyMask":
        return LazyMask(tensors["visible"], *description)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask({tuple(self.shape)}, window={self.window}, q_offset={self.q_offset})"


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> torch.Tensor | None:
    """The mask function of `AttentionMaskInterface`. To a model, the result is that of eager."""
    shape = (batch_size, 1, q_length, kv_length)
    padding = masking.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length]
        if not is_tracing(padding) and padding.all():
            padding = None
    window_hides_nothing = local_size is None or kv_length < local_size
    if allow_is_bidirectional_skip and padding is None and window_hides_nothing:
        return None

    window = _window_of(mask_function)
    offset = q_offset - kv_offset
    # A static cache counts in a tensor. Reading it would recompile a model at every step.
    counted_in_tensor = isinstance(offset, torch.Tensor) and (q_length == 1 or is_tracing(offset))
    if window is None or (counted_in_tensor and window != EVERYTHING):
        visible = masking.sdpa_mask(
            batch_size=batch_size,
            q_length=q_length,
            kv_length=kv_length,
            q_offset=q_offset,  # type: ignore[arg-type]
            kv_offset=kv_offset,
            mask_function=mask_function,
            attention_mask=attention_mask,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return LazyMask(visible, dtype, False, EVERYTHING, None)  # type: ignore[arg-type]

    if padding is None:
        row = torch.ones((), dtype=torch.bool, device=device)
    else:
        row = padding[:, None, None].bool()
    by_default = window == EVERYTHING or offset == kv_length - q_length
    return LazyMask(
        row.expand(shape), dtype, padding is None, window, None if by_default else int(offset)
    )


def _window_of(function: MaskFunction) -> Window | None:
    """The window that a mask function amounts to, or None if it is not known to be one."""
    if function is masking.causal_mask_function:
        return CAUSAL
    if function is masking.bidirectional_mask_function:
        return EVERYTHING
    if getattr(function, "__code__", None) is not _AND_MASK or len(_captured(function)) != 2:
        return None
    overlay, base = _captured(function)
    code = getattr(overlay, "__code__", None)
    if code is _ONE_SIDED and base is masking.causal_mask_function:
        size = _captured(overlay)  # counts the query's own key
        return (size - 1, 0) if size > 0 else None
    if code is _TWO_SIDED and base is masking.bidirectional_mask_function:
        size = _captured(overlay)
        return (size, size) if size >= 0 else None
    return None


def _captured(closure: Any) -> Any:
    return closure.__closure__[0].cell_contents
