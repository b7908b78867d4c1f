"""`multihead run` and `load_layer` against the eager attention of transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from multihead.checkpoints import load_layer

SIZES = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 8, "max_position_embeddings": 128}
TRAINED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **TRAINED}
YARN = {"rope_type": "yarn", **TRAINED}

CONFIGS = [
    ("bert", {"intermediate_size": 8}),
    ("bert", {"intermediate_size": 8, "is_decoder": True, "add_cross_attention": True}),
    ("roberta", {"intermediate_size": 8}),
    ("xlm-roberta", {"intermediate_size": 8}),
    ("camembert", {"intermediate_size": 8}),
    ("electra", {"intermediate_size": 8}),
    ("distilbert", {"hidden_dim": 8}),
    ("gpt2", {}),
    ("gpt2", {"scale_attn_weights": False, "add_cross_attention": True}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True}),
    ("llama", GROUPED),
    ("llama", GROUPED | {"head_dim": 20, "attention_bias": True}),
    ("llama", GROUPED | {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    ("llama", GROUPED | {"rope_parameters": LLAMA3}),
    ("llama", GROUPED | {"rope_parameters": YARN}),
    ("llama", GROUPED | {"rope_parameters": YARN | {"truncate": False, "attention_factor": 0.8}}),
    ("llama", GROUPED | {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("mistral", GROUPED | {"sliding_window": 5}),
    ("mixtral", GROUPED | {"sliding_window": 5}),
    ("qwen2", GROUPED),
    ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    ("granite", GROUPED | {"attention_multiplier": 0.1}),
    ("gemma", GROUPED | {"head_dim": 8}),
    ("gemma2", GROUPED | {"head_dim": 8, "sliding_window": 5, "attn_logit_softcapping": 0.5}),
]


def tiny_model(model_type, fields, auto=transformers.AutoModel):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **fields)
    model = auto.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if "norm" not in name.lower() and "ln_" not in name:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def tiny_batch():
    mask = torch.ones(3, 21, dtype=torch.int64)
    mask[1, 13:] = mask[2, :4] = 0
    return {"input_ids": torch.arange(63).reshape(3, 21) % 47 + 3, "attention_mask": mask}


def assert_same(found, expected, mask):
    """Padding has no right result. Elsewhere, float32 rounding is all that may differ."""
    tokens = np.asarray(mask, bool)
    assert np.abs(found - expected)[tokens].max() <= 1e-5 * np.abs(expected[tokens]).max()


def check_layers(run, checkpoint, traffic, mask):
    for number, (x, y) in enumerate(traffic):
        assert_same(load_layer(checkpoint, number)(x, attention_mask=mask), y, mask)
        assert_same(run(checkpoint, "--layer", number, input=x, attention_mask=mask), y, mask)


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not ...}))


@pytest.mark.parametrize(("model_type", "fields"), CONFIGS)
def test_config_fields_are_honoured(run, attention_traffic, model_type, fields):
    model, batch = tiny_model(model_type, fields), tiny_batch()
    model.save_pretrained("model")
    check_layers(run, "model", attention_traffic(model, **batch), batch["attention_mask"])


@pytest.mark.parametrize(
    ("model_type", "fields", "changes"),
    [
        ("llama", {}, {"rope_theta": 77.0, "rope_scaling": None}),
        ("llama", {}, {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("mixtral", {}, {}),
        ("qwen2", {}, {"sliding_window": 5, "max_window_layers": 0}),
        ("qwen2", {}, {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("gemma2", {"head_dim": 8}, {"sliding_window": 5, "attn_logit_softcapping": ...}),
    ],
)
def test_configs_of_older_transformers(
    run, tmp_path, attention_traffic, model_type, fields, changes
):
    tiny_model(model_type, GROUPED | fields).save_pretrained("model")
    edit_config(tmp_path / "model", rope_parameters=..., layer_types=..., **changes)
    model = transformers.AutoModel.from_pretrained("model", attn_implementation="eager")
    batch = tiny_batch()
    check_layers(run, "model", attention_traffic(model, **batch), batch["attention_mask"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("model_type", "fields"), [CONFIGS[1], ("gpt2", {}), ("llama", GROUPED)])
def test_sharded_prefixed_half_precision(
    run, tmp_path, attention_traffic, model_type, fields, dtype
):
    model = tiny_model(model_type, fields, transformers.AutoModelForCausalLM)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    batch = tiny_batch()
    traffic = attention_traffic(model, **batch)
    model.to(dtype).save_pretrained("model", max_shard_size="9KB")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    for checkpoint in ("model", "model/model.safetensors.index.json"):
        check_layers(run, checkpoint, traffic, batch["attention_mask"])

    for shard in tmp_path.glob("model/*.safetensors"):
        shard.unlink()
    assert "lacks the shard model-0" in run.error("model", "--layer", 0, input=traffic[0][0])


def test_state_dict_apart_from_its_config(run, attention_traffic):
    model, batch = tiny_model("llama", GROUPED), tiny_batch()
    model.config.save_pretrained("elsewhere")
    torch.save(model.state_dict(), "tuned.pt")
    (x, y), mask = attention_traffic(model, **batch)[1], batch["attention_mask"]
    assert "needs its config.json" in run.error("tuned.pt", "--layer", 1, "--heads", 4, input=x)
    for config in ("elsewhere", "elsewhere/config.json"):
        found = run("tuned.pt", "--layer", 1, "--config", config, input=x, attention_mask=mask)
        assert_same(found, y, mask)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("bert", {"model_type": "roformer"}, "model_type 'roformer'"),
        ("bert", {"num_attention_heads": 5}, "5 heads"),
        ("bert", {"num_attention_heads": "4"}, "num_attention_heads"),
        ("bert", {"is_decoder": "false"}, "is_decoder"),
        ("llama", {"model_type": "cohere"}, "model_type 'cohere'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"head_dim": 6}, "head_dim"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"full_attention": {}}}, "rope_parameters"),
        ("qwen3", {}, "k_norm"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(run, tmp_path, model_type, changes, cause):
    tiny_model(model_type, GROUPED).save_pretrained("model")
    edit_config(tmp_path / "model", **changes)
    assert cause in run.error("model", "--layer", 0, input=np.ones((2, 48), np.float32))


def test_the_layer_must_be_named(run):
    tiny_model("gpt2", {}).save_pretrained("model")
    x = np.ones((2, 48), np.float32)
    assert "2 attention layers; give --layer one of 0, 1" in run.error("model", input=x)
    assert "no layer 2" in run.error("model", "--layer", 2, input=x)
    assert "n_head 4" in run.error("model", "--layer", 0, "--heads", 2, input=x)
    by_name = run("model", "--layer", "h.1.attn", input=x)
    assert np.array_equal(by_name, run("model", "--layer", 1, input=x))


@pytest.mark.models
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "openai-community/gpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_every_layer_of_a_trained_model(run, attention_traffic, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    sentences = [
        "The keys to the old cabinet are on the table, next to a cup of cold coffee.",
        "It rained.",
        "Although the committee met twice in March, its members could not agree on a budget, "
        "and the vote was put off until after the summer.",
    ]
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation="eager", dtype=torch.float32
    )
    check_layers(run, name, attention_traffic(model, **batch), batch["attention_mask"])
