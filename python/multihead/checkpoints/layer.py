"""A checkpoint's layer, ready to call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._layer import MultiHeadAttention
from .._types import Options
from .config import read_settings
from .layouts import find_module, read_projections
from .storage import Checkpoint, Location


@dataclass(frozen=True)
class CheckpointLayer:
    """A layer together with the options that its model always runs it with."""

    layer: MultiHeadAttention
    options: Options
    family: str
    name: str
    files: tuple[Path, ...]

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        attention_mask: ArrayLike | None = None,
        causal: bool = False,
        key_input: ArrayLike | None = None,
        value_input: ArrayLike | None = None,
    ) -> NDArray[Any]:
        """Applies the layer to x, (batch, length, width) or (length, width), in x's dtype.

        mask: broadcast to (batch, heads, queries, keys). Boolean: True attends. Float: added.
        attention_mask: (batch, keys), as a tokenizer gives it: 1 for a token, 0 for padding.
        causal: hide later tokens, in a model that does not do so anyway.
        """
        x = keys = self._states("the input", x, "W_q")
        if key_input is not None:
            key_input = keys = self._states("the key input", key_input, "W_k", x.dtype)
        if value_input is not None:
            value_input = self._states("the value input", value_input, "W_v", x.dtype)
        if mask is not None:
            mask = _unambiguous(np.asarray(mask), x)
        if attention_mask is not None:
            mask = _hide_padding(mask, np.asarray(attention_mask), keys)
        options: Any = self.options | ({"causal": True} if causal else {})
        return self.layer(x, mask, key_input=key_input, value_input=value_input, **options)

    def _states(
        self, role: str, values: ArrayLike, projection: str, dtype: Any = None
    ) -> NDArray[Any]:
        array = np.asarray(values)
        width = self.layer.parameters[f"{projection}.weight"].shape[1]
        if array.dtype.name not in ("float32", "float64", "float16", "bfloat16"):
            raise ValueError(
                f"{role} has the dtype {array.dtype}; it must hold hidden states, in float32, "
                "float64 or float16"
            )
        if array.ndim not in (2, 3) or array.shape[-1] != width:
            raise ValueError(
                f"{role} has the shape {array.shape}; this layer takes (batch, length, {width}) "
                f"or (length, {width})"
            )
        return np.asarray(array, dtype)

    def __str__(self) -> str:
        layer = self.layer
        traits = [f"{layer.n_heads} heads of size {layer.head_dim}"]
        if layer.n_kv_heads != layer.n_heads:
            traits.append(f"{layer.n_kv_heads} KV heads")
        if layer.rotary_frequencies is not None:
            traits.append("rotary")
        traits += [name for name in ("causal", "window", "softcap") if self.options.get(name)]
        return f"{self.family} layer {self.name}".rstrip() + f": {', '.join(traits)}"


def load_layer(
    checkpoint: Location,
    layer: int | str | None = None,
    *,
    heads: int | None = None,
    config: Location | None = None,
) -> CheckpointLayer:
    """Reads one attention layer.

    checkpoint: a weights file, a model folder or the name of a model on the Hugging Face hub.
    layer: its number, from 0, or its module's name. Not needed if there is only one.
    heads: the number of heads, if no config gives it.
    config: a config.json, or a folder or model that has one. Default: the one beside the weights.
    """
    saved = Checkpoint(checkpoint, config)
    module = find_module(saved, layer)
    family = module.layout.family
    state = read_projections(saved, module)
    settings = read_settings(saved.config, family, module.number, len(state["W_q.weight"]), heads)
    built = MultiHeadAttention.from_state_dict(
        state, settings.heads, rotary_frequencies=settings.rotary_frequencies
    )
    return CheckpointLayer(built, settings.options, family, module.name, tuple(saved.files))


def _unambiguous(mask: NDArray[Any], x: NDArray[Any]) -> NDArray[Any]:
    """Refuses the masks that broadcasting or adding would silently misread."""
    padding_hint = "if it marks padding, pass it as --attention-mask"
    if mask.dtype != bool and mask.dtype.kind != "f":
        raise ValueError(f"the mask has the dtype {mask.dtype}, not bool or float; {padding_hint}")
    if x.ndim == 3 and mask.ndim in (2, 3) and len(mask) == len(x) > 1:
        raise ValueError(
            f"the mask has the shape {mask.shape}, whose first axis may or may not be the batch: "
            f"give it four axes (batch, heads, queries, keys), or, {padding_hint}"
        )
    if mask.dtype != bool and mask.size and mask.max() == 1 and np.isin(mask, (0, 1)).all():
        raise ValueError(
            "the mask holds only 0.0 and 1.0, but a float mask is added to the scores and these "
            f"would hide nothing: save it as bool, or, {padding_hint}"
        )
    return mask


def _hide_padding(mask: Any, attention_mask: NDArray[Any], keys: NDArray[Any]) -> NDArray[Any]:
    shape = keys.shape[:-1]
    if np.atleast_2d(attention_mask).shape != (1, *shape)[-2:]:
        raise ValueError(f"the attention mask has the shape {attention_mask.shape}, not {shape}")
    if attention_mask.dtype.kind not in "biuf" or not np.isin(attention_mask, (0, 1)).all():
        raise ValueError("the attention mask must hold only 1, for a token, and 0, for padding")
    is_token = attention_mask.reshape(shape).astype(bool)[..., None, None, :]
    if mask is None:
        return is_token
    return np.where(is_token, mask, False if mask.dtype == bool else -np.inf)
