"""attn_implementation="multihead" against eager attention, on published models."""

import functools

import numpy as np
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.testing import assert_close

import multihead.transformers  # noqa: F401

GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCES = [
    "The keys to the old wooden cabinet in the hall, which nobody had opened for years, were",
    "Paris is the capital of",
    "Hello",
]
TOLERANCE = {"atol": 1e-3, "rtol": 1e-4}  # GPT-2's logits are near -100


@pytest.fixture(scope="module")
def load():
    @functools.lru_cache(maxsize=1)
    def load(auto_class, name):
        return auto_class.from_pretrained(
            name, attn_implementation="multihead", dtype=torch.float32
        )

    return load


def eager_and_ours(model, call):
    results = []
    for implementation in ("eager", "multihead"):
        model.set_attn_implementation(implementation)
        assert model.config._attn_implementation == implementation
        with torch.no_grad():
            results.append(call(model))
    return results


def tokenize(name, padding_side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=padding_side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(SENTENCES, padding=True, return_tensors="pt")


def test_bert(load):
    name = "google-bert/bert-base-uncased"
    inputs = tokenize(name, "right")
    expected, found = eager_and_ours(
        load(transformers.AutoModel, name), lambda model: model(**inputs, output_attentions=True)
    )
    assert_close(found.last_hidden_state, expected.last_hidden_state, atol=1e-4, rtol=1e-4)
    assert_close(found.attentions, expected.attentions, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "cache", "beams", "tokens"),
    [
        (GPT2, "dynamic", 1, 6),
        (GPT2, "static", 2, 6),
        *(
            pytest.param(name, cache, beams, 16, marks=pytest.mark.models)
            for name in (GPT2, SMOLLM)
            for cache in ("dynamic", "static")
            for beams in (1, 3)
        ),
    ],
)
def test_generation_with_left_padding(load, name, cache, beams, tokens):
    inputs = tokenize(name, "left")
    expected, found = eager_and_ours(
        load(transformers.AutoModelForCausalLM, name),
        lambda model: model.generate(
            **inputs,
            do_sample=False,
            num_beams=beams,
            max_new_tokens=tokens,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        ),
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **TOLERANCE)


@pytest.mark.models
def test_fine_tuning_gradients(load):
    inputs = tokenize(SMOLLM, "right")
    labels = inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100)

    @torch.enable_grad()
    def gradients(model):
        return torch.autograd.grad(model(**inputs, labels=labels).loss, list(model.parameters()))

    expected, found = eager_and_ours(load(transformers.AutoModelForCausalLM, SMOLLM), gradients)
    for ours, eager in zip(found, expected, strict=True):
        assert (ours - eager).norm() <= 1e-3 * eager.norm()


@pytest.mark.models
def test_vit(load):
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((224, 224))
    pixels = torch.tensor(np.asarray(photo)).permute(2, 0, 1)[None] / 127.5 - 1
    expected, found = eager_and_ours(
        load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224"),
        lambda model: model(pixels, output_attentions=True),
    )
    assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert_close(found.attentions, expected.attentions, atol=1e-4, rtol=0)


@pytest.mark.models
@pytest.mark.parametrize(("cache", "beams"), [("dynamic", 1), ("static", 1), ("dynamic", 3)])
def test_whisper(load, cache, beams):
    name = "openai/whisper-tiny"
    seconds = np.arange(48_000) / 16_000
    sounds = [np.sin(600 * seconds**2), np.sin(1400 * seconds) * np.sin(9 * seconds)]
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(sounds, sampling_rate=16_000, return_tensors="pt").input_features
    expected, found = eager_and_ours(
        load(transformers.AutoModelForSpeechSeq2Seq, name),
        lambda model: model.generate(
            features,
            language="en",
            num_beams=beams,
            min_new_tokens=12,
            max_new_tokens=12,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
        ),
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **TOLERANCE)
