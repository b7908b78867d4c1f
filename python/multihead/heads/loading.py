"""Loading a model and its tokenizer, or saying why it cannot be studied."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers

from .._files import WEIGHT_SUFFIXES, check_content, first_line, is_hub_name


def check_supported(model_class: type[Any], config: Any) -> None:
    kind = config.model_type or model_class.__name__
    if getattr(config, "is_encoder_decoder", False):
        raise ValueError(
            f"{kind} is an encoder-decoder model; only causal and encoder models are supported"
        )
    if model_class.main_input_name != "input_ids":
        raise ValueError(f"{kind} is not a text model: it takes {model_class.main_input_name}")
    if not model_class._can_set_attn_implementation():
        raise ValueError(
            f"{kind} computes attention in its own code, not through the attention interface "
            "of transformers, so its heads cannot be observed"
        )


def load_model(name: str | os.PathLike[str], dtype: str, with_loss: bool) -> Any:
    """Refuses an unsupported model before it downloads the weights."""
    if not is_hub_name(name):
        if not (Path(name) / "config.json").is_file():
            raise ValueError(f"{name} is not a model folder with a config.json")
        for file in Path(name).glob("model*"):
            if file.suffix in WEIGHT_SUFFIXES:
                check_content(file)
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    model_class = _model_class(config, with_loss)
    check_supported(model_class, config)
    with _loading(name):
        model, loaded = model_class.from_pretrained(
            name, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
    if missing := sorted(key for key in loaded["missing_keys"] if "pooler." not in key):
        purpose = "as a language model, which ablation needs" if with_loss else "in full"
        raise ValueError(f"{name} is not saved {purpose}: it lacks {', '.join(missing[:3])}")
    return model


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    if not name:
        raise ValueError("the model was not loaded by name, so pass its `tokenizer` too")
    with _loading(f"the tokenizer of {name}"):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def is_masked_language_model(config: Any) -> bool:
    is_decoder = getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder


def _model_class(config: Any, with_loss: bool) -> type[Any]:
    classes = transformers.MODEL_MAPPING
    if with_loss:
        classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if is_masked_language_model(config):
            classes = transformers.MODEL_FOR_MASKED_LM_MAPPING
    with _loading(f"a {config.model_type} model"):
        found: Any = classes.get(type(config), None)
    if found is None:
        kind = "a language model, which ablation needs" if with_loss else "a model of its own"
        raise ValueError(f"transformers does not load {config.model_type} as {kind}")
    return found[0] if isinstance(found, tuple) else found


@contextmanager
def _loading(name: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot load {name}: {first_line(error)}") from error
