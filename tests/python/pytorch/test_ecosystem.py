"""Compilers, autocast, threads and worker processes."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import multihead.torch as mt


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "multihead":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def trained(*shape):
    return torch.randn(shape, requires_grad=True)


def core_call():
    q, k, v = trained(2, 5, 4, 8).transpose(1, 2), trained(1, 2, 7, 8), trained(1, 2, 7, 3)
    options = {"mask": trained(5, 7), "sinks": trained(4), "window": (3, None), "dropout": 0.2}
    return mt.attention(q, k, v, return_lse=True, return_weights=True, **options)[0]


def layer_call():
    layer = mt.MultiHeadAttention(8, 2, n_kv_heads=1, bias=True, rotary_frequencies=[0.5])
    return layer(trained(2, 5, 8), key_input=trained(2, 7, 8), causal=True, kv_lens=[6, 7])


@pytest.mark.parametrize("call", [core_call, layer_call])
def test_opcheck(call):
    with Recorder() as recorder:
        call().sum().backward()
    assert len(recorder.calls) == 2
    for (operator, args), differentiable in zip(recorder.calls, (True, False), strict=True):

        def leaf(x, differentiable=differentiable):
            return x.detach().requires_grad_(differentiable and x.requires_grad)

        args = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, args)
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = mt.MultiHeadAttention(16, 4, n_kv_heads=2, rotary_frequencies=[1.0, 0.1])
        self.converted = mt.convert(nn.MultiheadAttention(16, 2))
        self.sinks = nn.Parameter(torch.randn(2))

    def forward(self, x):
        x = self.layer(x, causal=True)
        x = self.converted(x, x, x, key_padding_mask=x[:, :, 0].T > 9, need_weights=False)[0]
        q = x.unflatten(-1, (2, 8)).transpose(1, 2)
        q = mt.scaled_dot_product_attention(q, q[:, :1], q[:, :1], is_causal=True)
        return mt.attention(q, q, q, sinks=self.sinks, window=(2, None), return_lse=True)


def results(model, x):
    out, lse = model(x)
    return out, lse, torch.autograd.grad(out.square().sum() + lse.sum(), [*model.parameters()])


def test_compile_with_dynamic_shapes(library_calls):
    model = Everything()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in (5, "default"), (9, "fail_on_recompile"):
        x = torch.randn(3, length, 16)
        expected = results(model, x)
        library_calls.clear()
        with torch.compiler.set_stance(stance):
            assert_close(results(compiled, x), expected)
        assert len(library_calls) == 8


def test_inductor_accepts_the_strides_that_the_operators_promise():
    # No arithmetic outside our operators, so that no C++ is compiled.
    def attend(x, k):
        return mt.scaled_dot_product_attention(x.transpose(1, 2), k, k, is_causal=True)

    x, k, grad_out = trained(2, 5, 3, 8), torch.randn(2, 3, 7, 8), torch.randn(2, 3, 5, 8)
    outs = attend(x, k), torch.compile(attend, fullgraph=True)(x, k)
    assert_close(*((out, torch.autograd.grad(out, x, grad_out)) for out in outs))


def test_compiled_dropout_draws_a_new_mask_for_each_call():
    def twice(x):
        return [mt.attention(x, x, x, dropout=0.5) for _ in range(2)]

    x, compiled = torch.randn(2, 9, 4), torch.compile(twice, fullgraph=True, backend="aot_eager")
    torch.manual_seed(1)
    expected = twice(x) + twice(x)
    torch.manual_seed(1)
    assert_close(compiled(x) + compiled(x), expected)
    assert not torch.equal(*expected[:2])


def test_a_graph_exported_for_inference_can_still_be_trained():
    model, x = Everything(), torch.randn(3, 5, 16)
    with torch.no_grad():
        program = torch.export.export(model, (x,))
    assert "multihead.layer" in str(program.graph)
    x = torch.randn(3, 5, 16)
    assert_close(results(program.module(), x), results(model, x))


def test_a_trace_is_no_constant():
    model, x = Everything(), torch.randn(3, 5, 16)
    with torch.no_grad():
        assert_close(make_fx(model)(torch.randn(3, 5, 16))(x), model(x))


def test_shapes_without_data():
    with FakeTensorMode():
        q = torch.empty(2, 4, 9, 8)
        assert mt.attention(q, q, q[..., :3], return_weights=True)[0].shape == (2, 4, 9, 3)
    out, lse = Everything().to("meta")(torch.empty(3, 5, 16, device="meta"))
    assert (out.shape, lse.shape) == ((3, 2, 5, 8), (3, 2, 5))


def test_selective_checkpointing():
    model, x = Everything(), torch.randn(3, 5, 16)
    kept = [torch.ops.multihead.attention.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, kept)
    expected = results(model, x)
    model.forward = partial(
        checkpoint.checkpoint, model.forward, use_reentrant=False, context_fn=contexts
    )
    assert_close(results(model, x), expected)


def test_autocast():
    layer, x = mt.MultiHeadAttention(16, 2, bias=True), trained(2, 9, 16)
    narrow = copy.deepcopy(layer).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y, out = layer(x), mt.scaled_dot_product_attention(x, x.bfloat16(), x)
        assert out.dtype == functional.scaled_dot_product_attention(x, x, x).dtype
        assert mt.attention(*[x.double()] * 3).dtype == torch.float64
        assert mt.convert(nn.MultiheadAttention(16, 2))(x, x, x)[0].dtype == torch.bfloat16
        with torch.no_grad():
            assert torch.equal(layer(x), y)
    assert torch.equal(out, mt.attention(*[x.bfloat16()] * 3))
    assert torch.equal(y, narrow(x.bfloat16()))
    y.sum().backward()
    narrow(x.bfloat16()).sum().backward()
    assert_close(layer.W_q.weight.grad, narrow.W_q.weight.grad.float())


def test_any_number_of_threads_gives_the_same_bits():
    layer, x, found = mt.MultiHeadAttention(64, 4, n_kv_heads=1), torch.randn(2, 300, 64), []
    default = torch.get_num_threads()
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            y = layer(x, causal=True, dropout=0.1, seed=0)
            found.append((y, torch.autograd.grad(y, [*layer.parameters()], x)))
    finally:
        torch.set_num_threads(default)
    assert_close(*found, rtol=0, atol=0)


class Attended(torch.utils.data.Dataset):
    def __init__(self):
        self.inputs = torch.randn(2, 4, 256, 32)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return mt.attention(*[self.inputs[index]] * 3, threads=2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_data_loader_workers_after_a_threaded_call():
    data = Attended()
    expected = [data[0], data[1]]
    workers = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert_close([*torch.utils.data.DataLoader(data, None, **workers)], expected, rtol=0, atol=0)
