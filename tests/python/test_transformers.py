"""attn_implementation="multihead" against eager attention, on small random-weight models."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import multihead.transformers
from multihead.transformers._mask import LazyMask

SIZES = {
    "vocab_size": 97,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,  # large weights, so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
DECODERS = {
    "plain": ("gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}),
    "grouped": ("llama", GROUPED),
    "window": ("mistral", GROUPED | {"sliding_window": 4}),
    "softcap": ("gemma2", GROUPED | {"sliding_window": 4, "attn_logit_softcapping": 0.5}),
    "sinks": ("gpt_oss", GROUPED | EXPERTS | {"sliding_window": 4}),
    "chunks": (
        "llama4_text",
        GROUPED | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 48},
    ),
}
TOKENS = torch.randint(2, 97, (3, 11), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.arange(11) >= torch.tensor([[0], [3], [9]])
RIGHT_PADDED = LEFT_PADDED.flip(1)
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def eager_and_ours(auto_class, model_type, settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | settings)
    eager = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager")
    ours = auto_class.from_config(config, attn_implementation="multihead")
    ours.load_state_dict(eager.state_dict())
    return eager.eval(), ours.eval()


def decoders(name, **settings):
    model_type, usual = DECODERS[name]
    return eager_and_ours(AutoModelForCausalLM, model_type, usual | settings)


def gradients(model, **inputs):
    model.zero_grad()
    model(**inputs).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.fixture
def calls(monkeypatch):
    """The options of every call that reaches the library."""
    seen, attention = [], multihead.torch.attention

    def record(q, k, v, **options):
        seen.append(options)
        return attention(q, k, v, **options)

    monkeypatch.setattr(multihead.transformers._attention, "attention", record)
    return seen


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("mask", [None, LEFT_PADDED, RIGHT_PADDED], ids=["full", "left", "right"])
@torch.no_grad()
def test_logits_and_weights(name, mask, calls):
    eager, ours = decoders(name)
    real = torch.ones_like(LEFT_PADDED) if mask is None else mask
    expected = eager(TOKENS, attention_mask=mask, output_attentions=True)

    assert_close(ours(TOKENS, attention_mask=mask).logits[real], expected.logits[real], **TOLERANCE)
    assert len(calls) == 2
    found = ours(TOKENS, attention_mask=mask, output_attentions=True).attentions
    for weights, eager_weights in zip(found, expected.attentions, strict=True):
        assert_close(
            weights.transpose(1, 2)[real], eager_weights.transpose(1, 2)[real], **TOLERANCE
        )


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("mask", "search"),
    [(None, {}), (LEFT_PADDED, {"num_beams": 3}), (LEFT_PADDED, {"prefill_chunk_size": 4})],
    ids=["greedy", "beams", "chunked-prefill"],
)
def test_generation(name, cache, mask, search):
    expected, found = (
        model.generate(
            TOKENS,
            attention_mask=torch.ones_like(TOKENS) if mask is None else mask.long(),
            max_new_tokens=5,
            cache_implementation=cache,
            output_logits=True,
            return_dict_in_generate=True,
            **search,
        )
        for model in decoders(name)
    )
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, **TOLERANCE)


@pytest.mark.parametrize("name", DECODERS)
def test_gradients(name):
    inputs = {"input_ids": TOKENS, "attention_mask": RIGHT_PADDED}
    labels = TOKENS.masked_fill(~RIGHT_PADDED, -100)
    expected, found = (gradients(m.train(), **inputs, labels=labels) for m in decoders(name))
    assert_close(found, expected, **TOLERANCE)


@pytest.mark.parametrize("name", ["plain", "grouped"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("output_attentions", [False, True])
def test_checkpointing_repeats_the_dropout(name, reentrant, output_attentions, calls):
    _, model = decoders(name, **{"attn_pdrop" if name == "plain" else "attention_dropout": 0.5})
    inputs = {"input_ids": TOKENS, "labels": TOKENS, "output_attentions": output_attentions}
    torch.manual_seed(1)
    expected = gradients(model.train(), **inputs)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)

    assert_close(gradients(model, **inputs), expected, **TOLERANCE)
    assert all(options["dropout"] == 0.5 and "mask" not in options for options in calls)


@pytest.mark.parametrize("name", ["grouped", "window"])
@pytest.mark.parametrize(
    "by", [["position_ids"], ["starts"], ["position_ids", "starts"]], ids="+".join
)
@torch.no_grad()
def test_packed_sequences_are_as_if_alone(name, by):
    eager, ours = decoders(name)
    starts = torch.tensor([0, 7, 8, 11], dtype=torch.int32)
    packing = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts} if "starts" in by else {}
    if "position_ids" in by:
        packing["position_ids"] = torch.cat([torch.arange(n) for n in starts.diff()])[None]
    alone = [eager(part).logits for part in TOKENS[:1].split([7, 1, 3], dim=1)]
    found = ours(TOKENS[:1], use_cache=False, **packing).logits
    assert_close(found, torch.cat(alone, dim=1), **TOLERANCE)


@pytest.mark.parametrize("mask", [None, RIGHT_PADDED], ids=["full", "padded"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("bert", {}),
        ("modernbert", {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 1}),
        ("llama", GROUPED | {"is_causal": False}),
    ],
    ids=["bert", "two-sided-window", "bidirectional-decoder"],
)
@torch.no_grad()
def test_encoders(model_type, settings, mask, calls):
    real = torch.ones_like(RIGHT_PADDED) if mask is None else mask
    expected, found = (
        model(TOKENS, attention_mask=mask).last_hidden_state[real]
        for model in eager_and_ours(AutoModel, model_type, settings)
    )
    assert_close(found, expected, **TOLERANCE)
    assert len(calls) == 2


@pytest.mark.parametrize("model_type", ["falcon", "opt"])
@torch.no_grad()
def test_weights_of_models_that_keep_output_attentions_to_themselves(model_type):
    models = eager_and_ours(AutoModel, model_type, {})
    expected, found = (model(TOKENS, output_attentions=True).attentions for model in models)
    assert_close(found, expected, **TOLERANCE)


def test_checkpointing_a_model_that_passes_no_keywords_down():
    settings = {"image_size": 8, "patch_size": 2, "attention_dropout": 0.5}
    _, model = eager_and_ours(AutoModel, "siglip_vision_model", settings)
    pixels, results = torch.randn(2, 3, 8, 8), []
    for _ in range(2):
        torch.manual_seed(1)
        output = model.train()(pixels, output_attentions=True)
        loss = output.pooler_output.square().mean() + output.attentions[1].square().mean()
        results.append(torch.autograd.grad(loss, list(model.parameters())))
        model.activation_checkpointing_enable({"use_reentrant": False})
    assert_close(*results, **TOLERANCE)


def test_position_bias_and_cross_attention(calls):
    settings = {
        "num_decoder_layers": 2,
        "d_kv": 8,
        "d_ff": 48,
        "dropout_rate": 0.0,
        "decoder_start_token_id": 0,
    }
    models = eager_and_ours(AutoModelForSeq2SeqLM, "t5", settings)
    inputs = {"input_ids": TOKENS, "attention_mask": RIGHT_PADDED.long()}

    expected, found = (gradients(m, **inputs, labels=TOKENS[:, :6].clone()) for m in models)
    assert_close(found, expected, **TOLERANCE)
    assert calls
    expected, found = (m.generate(**inputs, max_new_tokens=4, num_beams=2) for m in models)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("bloom", {}), ("xglm", {"ffn_dim": 48}), ("doge", {"num_key_value_heads": 2})],
)
@pytest.mark.parametrize("mask", [None, LEFT_PADDED], ids=["full", "padded"])
@torch.no_grad()
def test_models_that_compute_with_the_mask_get_eagers(model_type, settings, mask):
    real = torch.ones_like(LEFT_PADDED) if mask is None else mask
    expected, found = (
        model(TOKENS, attention_mask=None if mask is None else mask.long()).logits[real]
        for model in eager_and_ours(AutoModelForCausalLM, model_type, settings)
    )
    assert_close(found, expected, **TOLERANCE)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_no_square_mask_is_built(cache, calls, monkeypatch):
    monkeypatch.delattr(LazyMask, "build")
    _, model = decoders("softcap")
    model.generate(
        TOKENS, attention_mask=LEFT_PADDED.long(), max_new_tokens=2, cache_implementation=cache
    )
    assert [options.get("window") for options in calls[:2]] == [(3, 0), None]
    for options in calls:
        assert "mask" not in options or options["mask"].untyped_storage().nbytes() <= 3 * 13


@pytest.mark.parametrize("name", ["softcap", "sinks"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_half_precision(name, dtype, autocast):
    def logits(model):
        return model(TOKENS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED]

    models = decoders(name)
    exact = logits(models[0])
    with torch.autocast("cpu", dtype, enabled=autocast):
        results = [logits(model if autocast else model.to(dtype)) for model in models]
    eager_error, error = ((result - exact).abs().median() for result in results)
    assert 0 < error <= 2 * eager_error


def test_switching_a_loaded_model(calls):
    eager, _ = decoders("grouped")
    expected = eager(TOKENS).logits
    eager.set_attn_implementation("multihead")
    assert_close(eager(TOKENS).logits, expected, **TOLERANCE)
    assert len(calls) == 2


def test_compiled_training():
    eager, ours = decoders("window", num_hidden_layers=1)
    ours.compile(fullgraph=True, backend="aot_eager")
    labels = TOKENS.masked_fill(~RIGHT_PADDED, -100)
    inputs = {
        "input_ids": TOKENS,
        "attention_mask": RIGHT_PADDED,
        "labels": labels,
        "use_cache": False,
    }
    assert_close(gradients(ours, **inputs), gradients(eager, **inputs), **TOLERANCE)


def test_compiled_steps_share_one_graph():
    eager, ours = decoders("grouped", num_hidden_layers=1)
    graphs = []
    ours.forward = torch.compile(
        ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    settings = {
        "attention_mask": LEFT_PADDED.long(),
        "max_new_tokens": 6,
        "cache_implementation": "static",
    }
    assert torch.equal(ours.generate(TOKENS, **settings), eager.generate(TOKENS, **settings))
    assert len(graphs) == 2  # the prompt's, and the steps'
