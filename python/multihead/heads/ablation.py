"""A language model's loss with chosen heads switched off."""

import re
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..torch import attention
from .model import ObservedModel
from .tokens import Tokens, batches

# A masked language model sees one token in seven masked, about the share that it was trained on.
_MASK_PERIOD = 7


def parse_heads(names: str) -> list[tuple[int, int]]:
    """ "5.1,7.10" gives [(5, 1), (7, 10)]."""
    if not isinstance(names, str):
        raise TypeError(f'name heads in a string, as "7.10": the number {names!r} is ambiguous')
    found = [re.fullmatch(r"(\d+)\.(\d+)", name.strip()) for name in names.split(",")]
    if not all(found):
        raise ValueError(f"{names!r} does not name heads; write LAYER.HEAD, as 5.1 or 5.1,6.9")
    return list(dict.fromkeys((int(match[1]), int(match[2])) for match in found if match))


def check_ablation(model: ObservedModel, off: Collection[tuple[int, int]], mask_id: Any) -> None:
    if model.model.get_output_embeddings() is None or (not model.causal and mask_id is None):
        raise ValueError(
            f"{type(model.model).__name__} is no causal or masked language model, so there is no "
            "loss for ablation to change"
        )
    layers = dict(model.layers)
    for layer, head in off:
        if layer not in layers:
            raise ValueError(f"there is no head {layer}.{head}: the last layer is {max(layers)}")
        if head >= layers[layer]:
            raise ValueError(
                f"there is no head {layer}.{head}: the last head is {layers[layer] - 1}"
            )


def mean_loss(
    model: ObservedModel,
    sequences: Sequence[Tokens],
    off: Collection[tuple[int, int]],
    *,
    skip: int,
    mask_id: int,
    task: str | None,
) -> float:
    """Nats per token, over each sequence's ordinary tokens after the first `skip`."""
    gates = [
        torch.tensor([float((layer, head) not in off) for head in range(heads)])
        for layer, heads in model.layers
    ]

    def gated(call: int, *qkv: Tensor, **options: Any) -> Tensor:
        return attention(*qkv, gates=gates[call], **options)

    total, count = 0.0, 0
    for batch in batches(sequences, task):
        ids, positions = batch.ids, torch.arange(batch.ids.shape[1])
        scored = ~batch.special & ((~batch.special).cumsum(1) > skip)
        rounds = (
            [scored & (positions > 0)]
            if model.causal
            else [scored & (positions % _MASK_PERIOD == phase) for phase in range(_MASK_PERIOD)]
        )
        for targets in filter(Tensor.any, rounds):
            if model.causal:
                logits = model.logits(ids, gated)[targets.roll(-1, 1)]
            else:
                logits = model.logits(ids.masked_fill(targets, mask_id), gated)[targets]
            total += float(cross_entropy(logits.float(), ids[targets], reduction="sum"))
            count += len(logits)
    if count == 0:
        raise ValueError("the text is too short to have a loss")
    return total / count
