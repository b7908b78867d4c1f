"""What a config.json says about attention. A field that changes the result is used or refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._layer import rotary_frequencies
from .._types import Options

# For each family, the model types that compute its attention, and their defaults in transformers.
_MODEL_TYPES: dict[str, dict[str, dict[str, Any]]] = {
    "BERT": {
        name: {}
        for name in ("bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert")
    },
    "GPT-2": {"gpt2": {}},
    "Llama": {
        "llama": {},
        "mistral": {"sliding_window": 4096},
        "mixtral": {"rope_theta": 1e6},
        "qwen2": {"sliding_window": 4096, "max_window_layers": 28},
        "granite": {"attention_multiplier": 1.0},
        "gemma": {"head_dim": 256},
        "gemma2": {
            "head_dim": 256,
            "sliding_window": 4096,
            "query_pre_attn_scalar": 256,
            "attn_logit_softcapping": 50.0,
        },
    },
}

# Fields that we do not compute, and the values at which they change nothing.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("absolute",),
    "pruned_heads": ({},),
    "quantization_config": (),
    "per_layer_config": ({},),
    "partial_rotary_factor": (1,),
    "use_bidirectional_attention": (False,),
    "is_causal": (True,),
    "rope_interleaved": (False,),
}

_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "nhead")


@dataclass
class Settings:
    """What the weights alone do not say about a layer."""

    heads: int
    options: Options = field(default_factory=Options)
    rotary_frequencies: NDArray[Any] | None = None


def read_settings(
    config: Mapping[str, Any], family: str, number: int, query_rows: int, heads: int | None
) -> Settings:
    """The settings of layer `number`, whose query projection gives `query_rows` values."""
    if family not in _MODEL_TYPES:
        # A transformers config beside such a file describes some other model.
        config = {} if "model_type" in config else config
    elif config:
        config = _with_defaults(config, family)
    elif family == "Llama":
        raise ValueError(
            "a Llama-style layer needs its config.json for the rotary positions; "
            "none is beside the weights, so name it with --config"
        )

    settings = Settings(_head_count(config, heads, query_rows))
    dim = query_rows // settings.heads
    if family == "BERT":
        settings.options["causal"] = _flag(config, "is_decoder", False)
    elif family == "GPT-2":
        scale = dim**-0.5 if _flag(config, "scale_attn_weights", True) else 1.0
        if _flag(config, "scale_attn_by_inverse_layer_idx", False):
            scale /= number + 1
        settings.options = {"causal": True, "scale": scale}
    elif family == "Llama":
        _add_llama_settings(settings, config, number, dim)
    else:
        settings.options["causal"] = any(_flag(config, n, False) for n in ("causal", "is_causal"))
        if _flag(config, "add_zero_attn", False):
            raise ValueError("the config sets add_zero_attn, which is not supported")
    return settings


def _with_defaults(config: Mapping[str, Any], family: str) -> dict[str, Any]:
    model_type, known = config.get("model_type"), _MODEL_TYPES[family]
    if not isinstance(model_type, str) or model_type not in known:
        raise ValueError(
            f"the config has model_type {model_type!r}, but tensors named like {family}'s are "
            f"supported only for {', '.join(known)}"
        )
    _refuse_unsupported(config)
    return known[model_type] | dict(config)


def _refuse_unsupported(fields: Mapping[str, Any]) -> None:
    for name, harmless in _HARMLESS.items():
        if fields.get(name) not in (None, *harmless):
            raise ValueError(f"the config sets {name} to {fields[name]!r}, which is not supported")


def _head_count(config: Mapping[str, Any], given: int | None, query_rows: int) -> int:
    stated = next((name for name in _HEAD_COUNTS if config.get(name) is not None), None)
    heads = given if stated is None else _positive(config, stated)
    if heads is None:
        raise ValueError(
            "the number of heads is not in the weights, and no config.json beside them gives it: "
            "pass --heads or --config"
        )
    if given not in (None, heads):
        raise ValueError(f"--heads is {given}, but the config has {stated} {heads}")
    if heads <= 0 or query_rows % heads or heads % 1:
        raise ValueError(f"{heads} heads do not divide the query projection's {query_rows} rows")
    return int(heads)


def _add_llama_settings(
    settings: Settings, config: Mapping[str, Any], number: int, dim: int
) -> None:
    if config.get("head_dim") not in (None, dim):
        raise ValueError(f"the config has head_dim {config['head_dim']}; the weights have {dim}")
    options, scale = settings.options, dim**-0.5
    if config["model_type"] == "granite":
        scale = _positive(config, "attention_multiplier")
    if config["model_type"] == "gemma2":
        scale = _positive(config, "query_pre_attn_scalar") ** -0.5
        if config["attn_logit_softcapping"] is not None:
            options["softcap"] = _positive(config, "attn_logit_softcapping")
    if _slides(config, number):
        options["window"] = (int(_positive(config, "sliding_window")) - 1, 0)
    settings.rotary_frequencies, magnitude = _rotary(config, dim)
    options.update({"causal": True, "scale": scale * magnitude**2})


def _slides(config: Mapping[str, Any], number: int) -> bool:
    model_type = config["model_type"]
    if model_type in ("llama", "granite", "gemma") or config.get("sliding_window") is None:
        return False
    if model_type == "qwen2" and not _flag(config, "use_sliding_window", False):
        return False
    if model_type != "mixtral" and (kinds := config.get("layer_types")) is not None:
        kind = kinds[number] if isinstance(kinds, list) and number < len(kinds) else None
        if kind not in ("sliding_attention", "full_attention"):
            raise ValueError(f"the config's layer_types gives {kind!r} for layer {number}")
        return kind == "sliding_attention"
    if model_type == "qwen2":
        return config["max_window_layers"] == 0 or number >= _positive(config, "max_window_layers")
    return model_type != "gemma2" or number % 2 == 0


def _rotary(config: Mapping[str, Any], dim: int) -> tuple[NDArray[Any], float]:
    """The frequencies, and the factor by which the rotation lengthens queries and keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"the config sets rope_parameters to {given!r}, which is not supported")
    _refuse_unsupported(given)
    trained = "original_max_position_embeddings"
    rope = {
        "rope_theta": config.get("rope_theta", 1e4),
        trained: config.get("max_position_embeddings"),
    }
    rope |= given | {name: config[name] for name in [trained] if name in config}

    base = _positive(rope, "rope_theta")
    frequencies = rotary_frequencies(dim, base)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies, 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise ValueError(f"the config sets rope_type to {kind!r}, which is not supported")

    # A longer context slows each pair by `factor`, in full (1), in part or not at all (0).
    factor, magnitude = _positive(rope, "factor"), 1.0
    slowed: Any = 1.0
    if kind == "llama3":
        turns = _positive(rope, trained) * frequencies / math.tau
        limits = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
        slowed = np.interp(turns, limits, (1, 0))
    elif kind == "yarn":
        slowed = _yarn_ramp(rope, _positive(rope, trained), base, dim)
        magnitude = _yarn_magnitude(rope, factor)
    return frequencies * (1 - slowed + slowed / factor), magnitude


def _yarn_ramp(rope: Mapping[str, Any], length: float, base: float, dim: int) -> NDArray[Any]:
    # The pairs that turn beta_fast and beta_slow times over the trained length.
    first, last = (
        dim / 2 * math.log(length / (math.tau * _positive(rope, name, turns)), base)
        for name, turns in (("beta_fast", 32), ("beta_slow", 1))
    )
    if _flag(rope, "truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return np.clip((np.arange(dim // 2) - first) / (last - first or 1e-3), 0, 1)


def _yarn_magnitude(rope: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (1 + growth * _positive(rope, n) for n in ("mscale", "mscale_all_dim"))
        return _positive(rope, "attention_factor", above / below)
    return _positive(rope, "attention_factor", 1 + growth)


def _positive(config: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = default if config.get(name) is None else config[name]
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"the config has {name} {value!r}; it must be a positive number")
    return value


def _flag(config: Mapping[str, Any], name: str, default: bool) -> bool:
    value = config.get(name, default)
    if value not in (True, False, None):
        raise ValueError(f"the config has {name} {value!r}; it must be true or false")
    return bool(value)
