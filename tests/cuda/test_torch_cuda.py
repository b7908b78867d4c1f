"""multihead.torch.cuda, on the library that MULTIHEAD_CUDA_LIBRARY names.

The stand-in's "device" is the host, so with it the same calls run on CPU tensors.
"""

import ctypes
import os
import runpy
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import multihead.torch as mt
from multihead.torch import cuda

LIBRARY = os.environ.get("MULTIHEAD_CUDA_LIBRARY", "")
COMPARE = Path(__file__).parents[2] / "bench/cuda/compare.py"


@pytest.fixture
def device(monkeypatch):
    if not LIBRARY:
        pytest.skip("`make test-cuda` builds the library and runs this")
    torch.manual_seed(0)
    if "standin" not in Path(LIBRARY).name:
        return "cuda"

    @contextmanager
    def default_stream(device):
        yield 0
        assert ctypes.CDLL(LIBRARY).cudaStreamSynchronize(None) == 0

    monkeypatch.setattr(cuda, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(cuda, "_stream_on", default_stream)
    return "cpu"


def trained(attention, inputs, **options):
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out, lse = attention(**inputs, **options, return_lse=True)
    loss = (out * torch.linspace(-1, 1, out.shape[-1], device=out.device)).sum() + lse.mean()
    return [x.double().cpu() for x in (out, lse, *torch.autograd.grad(loss, [*inputs.values()]))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": (9, 2), "softcap": 4.0, "kv_lens": [70, 41]},
        {"dropout": 0.3, "seed": 5, "alibi": [0.1, 0.2, 0.0, 0.05]},
    ],
)
def test_results_and_gradients_match_the_cpu_in_f64(device, dtype, options):
    inputs = {
        "q": torch.randn(2, 35, 4, 24).to(dtype).transpose(1, 2),
        "k": torch.randn(2, 2, 70, 24).to(dtype),
        "v": torch.randn(1, 2, 70, 16).to(dtype),
        "mask": torch.randn(4, 35, 70).to(dtype),
        "sinks": torch.randn(4),
    }
    got = trained(cuda.attention, {n: x.to(device) for n, x in inputs.items()}, **options)
    expected = trained(mt.attention, {n: x.double() for n, x in inputs.items()}, **options)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    for a, b in zip(got, expected, strict=True):
        assert (a - b).abs().max() <= tolerance * b.abs().max()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **(kwargs or {}))


def test_both_passes_run_on_the_cuda_library(device, monkeypatch):
    called, address_of = set(), cuda._address_of
    monkeypatch.setattr(cuda, "_address_of", lambda name: called.add(name) or address_of(name))
    q = torch.randn(2, 5, 8, device=device, requires_grad=True)
    cuda.attention(q, q, q).sum().backward()
    assert called == {"attention", "attention_backward", "last_error"}


def test_it_compiles_and_follows_autocast_and_the_seed(device):
    q = torch.randn(1, 2, 9, 8, device=device, requires_grad=True)

    def run(attention):
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            out = attention(q, q, q, causal=True, dropout=0.5)
        return out, *torch.autograd.grad(out.sum(), q)

    eager = run(cuda.attention)
    assert eager[0].dtype == torch.bfloat16
    compiled = run(torch.compile(cuda.attention, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(compiled, eager, rtol=0, atol=0)


def test_errors_name_their_cause(device):
    q = torch.randn(1, 2, 4, 8, device=device)
    with pytest.raises(NotImplementedError, match="q has dtype f64"):
        cuda.attention(q.double(), q.double(), q.double())
    with pytest.raises(ValueError, match="k has dim 4"):
        cuda.attention(q, q[..., :4], q)
    with pytest.raises(ValueError, match="mask is on meta"):
        cuda.attention(q, q, q, mask=torch.empty(4, 4, device="meta"))
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.vmap(cuda.attention)(q, q, q)
    assert cuda.attention(q, q, q, kv_lens=[5]).isnan().all()


def test_the_benchmark_checks_and_times_each_case(device, capsys):
    shapes = ["backward,2,2,2,16,16,8,bias", "forward,2,4,2,16,16,8,window-4"]
    runpy.run_path(str(COMPARE))["main"]([*shapes, "--seconds=0.01"], device)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0][2:] for row in rows] == shapes
    assert all(float(row[1]) > 0 for row in rows)


def test_the_benchmark_stops_at_a_wrong_result(device, monkeypatch):
    monkeypatch.setattr(cuda, "attention", lambda q, k, v, **options: q)
    with pytest.raises(ArithmeticError, match="out has a relative error"):
        runpy.run_path(str(COMPARE))["main"](["forward,1,1,1,8,8,8"], device)


def test_cpu_tensors_are_refused():
    q = torch.ones(1, 2, 4)
    with pytest.raises(ValueError, match="not on a GPU"):
        cuda.attention(q, q, q)


def test_a_missing_library_says_how_to_build_it(monkeypatch, tmp_path):
    monkeypatch.setenv("MULTIHEAD_CUDA_LIBRARY", str(tmp_path / "missing.so"))
    with pytest.raises(ImportError, match="MHA_CUDA=ON"):
        cuda._address_of.__wrapped__("attention")


def test_only_the_explicit_call_takes_cuda_tensors_from_pytorch():
    def operators_of(attention):
        with FakeTensorMode(), Recorder() as recorder:
            q = torch.empty(1, 2, 16, 8, device="cuda")
            assert attention(q, q, q).shape == q.shape
        return [name for name in recorder.names if name.startswith("multihead::")]

    assert operators_of(mt.scaled_dot_product_attention) == []
    assert operators_of(mt.attention) == []
    assert operators_of(cuda.attention) == ["multihead::cuda_attention"]
