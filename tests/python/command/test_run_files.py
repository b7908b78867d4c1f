"""`multihead run` on PyTorch's own layers, and on files as people save them or break them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

PLAIN = ("plain.safetensors", "--heads", 4)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 548105171\n"


class PlainLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("W_q", "W_k", "W_v", "W_o"):
            self.add_module(name, torch.nn.Linear(32, 32, bias=False))

    @torch.no_grad()
    def forward(self, x, mask=None):
        x, mask = torch.as_tensor(x), None if mask is None else torch.as_tensor(mask)
        q, k, v = (W(x).unflatten(-1, (4, 8)).transpose(1, 2) for W in list(self.children())[:3])
        heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return self.W_o(heads.transpose(1, 2).flatten(2)).numpy()


@pytest.fixture
def plain(run):
    torch.manual_seed(0)
    layer = PlainLayer()
    save_file(layer.state_dict(), "plain.safetensors")
    return layer


@pytest.fixture
def x():
    return np.random.default_rng(0).standard_normal((2, 7, 32), np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-6)
    assert found.shape == expected.shape


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.pt", torch.save),
        ("w.ckpt", lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path)),
        ("w.bin", lambda state, path: torch.save({f"module.{n}": state[n] for n in state}, path)),
        ("w.npz", lambda state, path: np.savez(path, **state)),
        ("my wéights", save_file),
        ("misnamed.bin", save_file),
        ("folder/any.safetensors", save_file),
    ],
)
def test_ways_to_save_weights(run, plain, x, name, save):
    Path(name).parent.mkdir(exist_ok=True)
    save(plain.state_dict(), name)
    assert_close(run(name.partition("/")[0], "--heads", 4, input=x), plain(x))


def test_heads_are_never_guessed(run, plain, x):
    assert "--heads" in run.error("plain.safetensors", input=x)
    assert "5 heads" in run.error("plain.safetensors", "--heads", 5, input=x)
    Path("config.json").write_text('{"model_type": "gpt2", "n_head": 2}')
    assert "--heads" in run.error("plain.safetensors", input=x)
    Path("config.json").write_text('{\r\n"n_heads": 4}', encoding="utf-8-sig")
    assert_close(run("plain.safetensors", input=x), plain(x))
    Path("config.json").write_text('{"num_heads": 4, "causal": true}')
    assert_close(run("plain.safetensors", input=x), plain(x, np.tri(7, dtype=bool)))
    Path("config.json").write_text('{"num_heads": 4, "add_zero_attn": true}')
    assert "add_zero_attn" in run.error("plain.safetensors", input=x)
    Path("config.json").write_text('{"n_heads": 4')
    assert "config.json is damaged" in run.error("plain.safetensors", input=x)


@pytest.mark.parametrize(
    "change",
    [np.asfortranarray, lambda x: x.astype(np.float64), lambda x: x.astype(">f4")],
)
def test_ways_to_save_the_input(run, plain, x, change):
    found = run(*PLAIN, input=change(x))
    assert_close(found, plain(x))
    assert found.dtype.name == change(x).dtype.name


def test_input_with_no_batch_axis_or_no_tokens(run, plain, x):
    assert_close(run(*PLAIN, input=x[0]), plain(x)[0])
    keep = np.arange(7) < 5
    assert_close(run(*PLAIN, input=x[0], attention_mask=keep), plain(x, keep[None])[0])
    assert run(*PLAIN, input=x[:, :0]).shape == (2, 0, 32)


def test_masks_combine(run, plain, x):
    keep, causal = np.arange(7) < [[7], [4]], np.tri(7, dtype=bool)
    both = keep[:, None, None] & causal
    bias = np.random.default_rng(1).standard_normal((4, 7, 7), np.float32)
    assert_close(run(*PLAIN, "--causal", input=x), plain(x, causal))
    for dtype in (bool, np.int64, np.float32):
        found = run(*PLAIN, input=x, mask=causal, attention_mask=keep.astype(dtype))
        assert_close(found, plain(x, both))
    found = run(*PLAIN, "--causal", input=x, mask=bias, attention_mask=keep)
    assert_close(found, plain(x, np.where(both, bias, -np.inf)))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"input": np.ones((2, 7), np.int64)}, "int64"),
        ({"input": np.ones((2, 32, 7), np.float32)}, "(2, 32, 7)"),
        ({"input": np.array([None])}, "input.npy"),
        ({"mask": np.ones((7, 7), np.int64)}, "--attention-mask"),
        ({"mask": np.ones((2, 7), bool)}, "--attention-mask"),
        ({"mask": np.ones((2, 7, 7), bool)}, "four axes"),
        ({"mask": np.tri(7)}, "save it as bool"),
        ({"mask": np.ones((6, 6), bool)}, "mask"),
        ({"mask": np.ones((6, 6), bool), "attention_mask": np.ones((2, 7))}, "(6,6)"),
        ({"attention_mask": np.ones((2, 6))}, "(2, 6)"),
        ({"attention_mask": np.full((2, 7), -1e4)}, "only 1"),
    ],
)
def test_bad_arrays(run, plain, x, arrays, cause):
    assert cause in run.error(*PLAIN, **({"input": x} | arrays))


@pytest.mark.parametrize("name", ["plain.safetensors", "plain.pt", "plain.npz", "x.npy"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: LFS_POINTER, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html>\n<html>", "web page"),
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: data[:5], "damaged"),
        (lambda data: b"\xff" * 16 + data[16:], "damaged"),
        (None, "No such file"),
    ],
)
def test_broken_files(run, plain, x, name, damage, cause):
    torch.save(plain.state_dict(), "plain.pt")
    np.savez("plain.npz", **plain.state_dict())
    np.save("x.npy", x)
    if damage:
        Path(name).write_bytes(damage(Path(name).read_bytes()))
    else:
        Path(name).unlink()
    line = run.error("plain.pt" if name == "x.npy" else name, "--heads", 4, "--input", "x.npy")
    assert name in line
    assert cause in line


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"W_v.weight": None}, "lacks the tensor W_v.weight"),
        ({"W_q.weight": None}, "no attention layer in a known layout"),
        ({"W_q.lora_A.weight": torch.ones(2, 32)}, "W_q.lora_A.weight"),
        ({"W_k.weight": torch.ones(32, 32, dtype=torch.int8)}, "quantized"),
        ({"W_k.weight": torch.ones(32, 32).to(torch.float8_e4m3fn)}, "quantized"),
        ({"W_k.weight": torch.ones(32)}, "W_k.weight"),
        ({"W_o.weight": torch.ones(32, 20)}, "20 columns"),
    ],
)
def test_weights_that_are_not_the_layer(run, plain, x, changes, cause):
    state = plain.state_dict() | changes
    save_file({name: state[name] for name in state if state[name] is not None}, PLAIN[0])
    assert cause in run.error(*PLAIN, input=x)


def test_a_pickled_model_is_not_run(run, x):
    torch.save(torch.nn.MultiheadAttention(32, 4), "whole.pt")
    assert "state_dict()" in run.error("whole.pt", "--heads", 4, input=x)
    torch.save({}, "old.pth", _use_new_zipfile_serialization=False)
    assert "before PyTorch 1.6" in run.error("old.pth", "--heads", 4, input=x)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 5, "vdim": 9}])
def test_torch_multihead_attention(run, x, options):
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(32, 4, batch_first=True, **options).requires_grad_(False)
    for parameter in module.parameters():
        parameter.normal_(std=0.1)
    torch.save(module.state_dict(), "mha.pt")
    k, v = torch.randn(2, 5, module.kdim), torch.randn(2, 5, module.vdim)
    keep = torch.arange(5) < torch.tensor([[5], [2]])
    expected, _ = module(torch.from_numpy(x), k, v, key_padding_mask=~keep)
    found = run("mha.pt", "--heads", 4, input=x, key_input=k, value_input=v, attention_mask=keep)
    assert_close(found, expected.numpy())


def test_torch_transformer_and_bias_kv(run, x):
    torch.manual_seed(0)
    model = torch.nn.Transformer(32, 4, 2, 1, 8, batch_first=True).eval().requires_grad_(False)
    torch.save(model.state_dict(), "model.pt")
    assert "encoder.layers.0.self_attn" in run.error("model.pt", "--layer", 0, input=x)
    expected, _ = model.encoder.layers[1].self_attn(*[torch.from_numpy(x)] * 3)
    assert_close(run("model.pt", "--layer", 1, "--heads", 4, input=x), expected.numpy())

    torch.save(torch.nn.MultiheadAttention(32, 4, add_bias_kv=True).state_dict(), "kv.pt")
    assert "bias_k" in run.error("kv.pt", "--heads", 4, input=x)


def test_output_never_replaces_an_input(run, plain, x):
    assert "overwrite" in run.error(*PLAIN, "-o", "input.npy", input=x)
    assert "overwrite" in run.error(*PLAIN, "-o", "./plain.safetensors", input=x)
    assert "does not exist" in run.error(*PLAIN, "-o", "nowhere/y.npy", input=x)
    assert "is a folder" in run.error(*PLAIN, "-o", ".", input=x)
    assert_close(run(*PLAIN, "--input", "input.npy"), plain(x))


def test_output_keeps_its_link_and_permissions(run, plain, x):
    Path("private.npy").touch(0o600)
    Path("y.npy").symlink_to("private.npy")
    run(*PLAIN, input=x)
    assert_close(np.load("private.npy"), plain(x))
    assert os.stat("private.npy").st_mode & 0o777 == 0o600
    assert sorted(os.listdir()) == ["input.npy", "plain.safetensors", "private.npy", "y.npy"]
