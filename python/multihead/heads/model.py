"""A transformers model whose attention calls come to us."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import NewGELUActivation

from .._files import first_line
from .._types import STATISTICS, Probes
from ..torch import attention
from ..transformers import attention_options, make_mask
from .loading import check_supported

# observer(call, q, k, v, **options) stands in for `attention`. Calls count from 0 in each pass.
Observer: TypeAlias = Callable[..., Tensor]

_IMPLEMENTATION = "multihead_heads"
_current: ContextVar[Observer] = ContextVar(
    "observer", default=lambda module, *qkv, **options: attention(*qkv, **options)
)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    options = attention_options(module, query, key, attention_mask, **kwargs)
    out = _current.get()(module, query, key, value, **options)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(_IMPLEMENTATION, _attend)
AttentionMaskInterface.register(_IMPLEMENTATION, make_mask)


class _LastLayerSeen(Exception):
    """Ends a pass once the rest of it can change no attention."""


class ObservedModel:
    """layers: the number and the count of heads of each layer, in the order that they attend."""

    def __init__(self, model: Any) -> None:
        self.model = model
        numbers: list[Any] = []
        head_counts: list[int] = []
        sees_next: list[bool] = []

        def discover(module: Any, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            if q.ndim != 4 or q.shape[-2] != ids.shape[1] or k.shape[-2] != ids.shape[1]:
                raise ValueError("it attends over something other than its tokens")
            out, statistics = attention(q, k, v, statistics=Probes(), **options)
            numbers.append(getattr(module, "layer_idx", None))
            head_counts.append(q.shape[1])
            sees_next.append(bool(statistics.counts[..., STATISTICS.index("next")].any()))
            return out

        ids = torch.arange(3)[None]
        try:
            _run(model.base_model, ids, discover)
        except Exception as error:
            raise ValueError(f"{self.kind} cannot be run on text: {first_line(error)}") from error
        if not numbers:
            raise ValueError(f"{self.kind} has no layer that uses the attention interface")
        if len(numbers) > getattr(model.config.get_text_config(), "num_hidden_layers", math.inf):
            raise ValueError(f"{self.kind} attends more than once in a layer, so L.H names no head")
        if None in numbers or len(set(numbers)) < len(numbers):  # as when layers share a module
            numbers = list(range(len(numbers)))
        self.layers: list[tuple[int, int]] = list(zip(numbers, head_counts, strict=True))
        self.causal = not any(sees_next)

    @property
    def kind(self) -> str:
        return str(self.model.config.model_type)

    @property
    def heads(self) -> list[tuple[int, int]]:
        """(layer, head) for each place along the head axis of our results."""
        return [(layer, head) for layer, heads in self.layers for head in range(heads)]

    @property
    def embeddings(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes at once, if it has a limit."""
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        embeddings = getattr(self.model.base_model, "embeddings", None)
        padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
        # RoBERTa's positions start after its padding index.
        return limit if limit is None or padding is None else limit - padding - 1

    def observe(self, ids: Tensor, observer: Observer) -> None:
        """Runs the model as far as its last attention."""
        calls = count()

        def numbered(_module: Any, *qkv: Tensor, **options: Any) -> Tensor:
            out = observer(call := next(calls), *qkv, **options)
            if call + 1 == len(self.layers):
                raise _LastLayerSeen
            return out

        with suppress(_LastLayerSeen):
            _run(self.model.base_model, ids, numbered)

    def logits(self, ids: Tensor, observer: Observer) -> Tensor:
        calls = count()
        result = _run(self.model, ids, lambda _, *qkv, **kw: observer(next(calls), *qkv, **kw))
        return result.logits


def _run(module: Any, ids: Tensor, stand_in: Observer) -> Any:
    token = _current.set(stand_in)
    try:
        with torch.no_grad():
            return module(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                use_cache=False,
                output_attentions=False,
                return_dict=True,
            )
    finally:
        _current.reset(token)


@contextmanager
def observed(model: Any) -> Iterator[ObservedModel]:
    """Borrows the model, and gives it back as it was."""
    check_supported(type(model), model.config)
    if model.device.type != "cpu":
        raise ValueError(f"the model is on {model.device}; move it with model.cpu()")
    configs = {"": model.config} | {
        name: getattr(model.config, name) for name in model.config.sub_configs
    }
    implementations = {
        name: config._attn_implementation for name, config in configs.items() if config
    }
    training = [module for module in model.modules() if module.training]
    # GPT-2 spells its GELU in eight passes over memory, which take a fifth of a scan.
    gelus = [
        m for m in model.modules() if type(m) is NewGELUActivation and "forward" not in vars(m)
    ]
    for gelu in gelus:
        vars(gelu)["forward"] = partial(torch.nn.functional.gelu, approximate="tanh")
    try:
        model.set_attn_implementation(_IMPLEMENTATION)
        yield ObservedModel(model.eval())
    finally:
        for gelu in gelus:
            del gelu.forward
        model.set_attn_implementation(implementations)
        for module in training:
            module.training = True
