"""multihead.torch.attention: values and derivatives for every option, by every route."""

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import multihead.torch as mt
import oracle
from multihead.torch import _composite
from multihead.torch._operators import normalize_options

OPTIONS = oracle.OPTIONS | {
    "dropout": {"dropout": 0.3, "seed": 5, "causal": True},
    "packed": {
        "q_starts": [0, 2, 2, 5],
        "kv_starts": [0, 3, 4, 7],
        "causal": True,
        "sinks": np.linspace(-1, 1, 12).reshape(3, 4),
        "gates": np.linspace(0, 2, 12).reshape(3, 4),
    },
    "packed dropout": {"q_starts": [0, 2, 5], "kv_starts": [0, 4, 7], "dropout": 0.3, "seed": 1},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def problem(options, trained=("mask", "sinks")):
    """Returns a function of the differentiable inputs that gives out, lse and weights, and them."""
    batch = 1 if "q_starts" in options else 2
    shapes = {"q": (4, 5, 3), "k": (2, 7, 3), "v": (2, 7, 2)}
    inputs = {n: torch.randn(batch, *shape, dtype=torch.float64) for n, shape in shapes.items()}
    for name in trained:
        if name in options and options[name].dtype != bool:
            inputs[name] = torch.tensor(options[name])

    def attend(*tensors):
        given = options | dict(zip(inputs, tensors, strict=True))
        out, lse, weights = mt.attention(**given, return_lse=True, return_weights=True)
        return out, lse.clamp(min=-1e3), weights  # differences of -inf would be NaN

    return attend, [x.requires_grad_() for x in inputs.values()]


@pytest.mark.parametrize("options", oracle.OPTIONS.values(), ids=oracle.OPTIONS)
def test_values(options):
    attend, inputs = problem(options)
    out, lse, weights = oracle.attention(*(x.detach() for x in inputs[:3]), **options)
    expected = [torch.tensor(x) for x in (out, lse.clip(-1e3), weights)]
    assert_close(attend(*inputs), expected)
    with torch.no_grad():
        assert_close(attend(*inputs), expected)
        assert_close(mt.attention(*inputs[:3], **options), expected[0])


@each_option
def test_gradcheck(options, library_calls):
    assert gradcheck(*problem(options), fast_mode=True)
    assert "attention_backward" in library_calls


@each_option
@pytest.mark.parametrize("frozen", [None, 0, 2])
def test_the_shortcut_gives_the_gradients_of_the_general_route(options, frozen, library_calls):
    options = {
        name: torch.tensor(value) if isinstance(value, list | np.ndarray) else value
        for name, value in options.items()
    }
    inputs = [x.requires_grad_(i != frozen) for i, x in enumerate(problem(options, ())[1])]
    trained = [x for x in inputs if x.requires_grad]
    short = mt.attention(*inputs, **options).square().sum()
    general = mt.attention(*inputs, **options, return_lse=True)[0].square().sum()
    expected = torch.autograd.grad(general, trained)
    assert_close(torch.autograd.grad(short, trained, retain_graph=True), expected, rtol=0, atol=0)
    assert library_calls == ["try_attention", "attention", "attention_backward", "try_backward"]
    assert_close(torch.autograd.grad(short, trained, create_graph=True), expected)


def test_a_scale_that_wants_a_gradient_is_refused():
    x = torch.randn(2, 5, 4)
    with pytest.raises(TypeError, match="scale must be a number"):
        mt.attention(x, x, x, scale=torch.tensor(0.5, requires_grad=True))


@pytest.mark.parametrize("name", ["all at once", "packed"])
def test_gradcheck_of_every_element(name):
    assert gradcheck(*problem(OPTIONS[name], trained=("mask", "sinks", "gates")))


def test_trainable_slopes():
    assert gradcheck(*problem(OPTIONS["all at once"], trained=("alibi",)), fast_mode=True)


@each_option
def test_differentiable_gradients_equal_the_plain_ones(options):
    attend, inputs = problem(options)
    outputs = attend(*inputs)
    given = [torch.randn_like(x) for x in outputs]
    plain = torch.autograd.grad(outputs, inputs, given, retain_graph=True)
    assert_close(torch.autograd.grad(outputs, inputs, given, create_graph=True), plain)


@pytest.mark.parametrize("name", ["boolean mask", "all at once", "dropout"])
def test_second_derivatives(name):
    assert gradgradcheck(*problem(OPTIONS[name]), fast_mode=True)


def test_gradient_penalty_when_one_tensor_is_q_k_and_v():
    x = torch.randn(2, 5, 4, dtype=torch.float64, requires_grad=True)

    def penalty_gradient(attend):
        (slope,) = torch.autograd.grad(attend(x, x, x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    expected = penalty_gradient(lambda q, k, v: (q @ k.mT / 2).softmax(-1) @ v)
    assert_close(penalty_gradient(mt.attention), expected)


def test_forward_mode_and_batched_gradients():
    attend, inputs = problem(OPTIONS["all at once"])
    assert gradcheck(attend, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)


@each_option
def test_torch_func_gives_the_same_values(options):
    attend, inputs = problem(options)
    assert_close(torch.func.vjp(attend, *inputs)[0], attend(*inputs))


@pytest.mark.parametrize(
    "name", sorted(oracle.OPTIONS.keys() - {"softcap", "sinks", "gates", "all at once"})
)
def test_the_call_made_for_other_devices_gives_the_same_values(name):
    q, k, v = problem({})[1]
    options = normalize_options(OPTIONS[name], q)
    out = _composite._fused(q, k, v, _composite.Places(5, 7, options, q.device), options)
    assert_close(out, mt.attention(q, k, v, **OPTIONS[name]))


def test_paged_keys_have_no_gradient():
    q, pages = torch.randn(2, 2, 1, 4, requires_grad=True), torch.randn(2, 2, 7, 4)
    out = mt.attention(q, pages, pages, block_table=[[1], [0]], kv_lens=[3, 7])
    with pytest.raises(NotImplementedError, match="block_table"):
        out.sum().backward()


def test_vmap_of_grad():
    x = torch.randn(3, 2, 5, 4)

    def loss(x):
        return mt.attention(x, x, x, causal=True).square().sum()

    (expected,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    assert_close(torch.vmap(torch.func.grad(loss))(x), expected)


@pytest.mark.parametrize("used", [0, 1, 2])
def test_one_output_alone_carries_the_gradient(used):
    attend, inputs = problem(OPTIONS["float mask"])
    assert gradcheck(lambda *tensors: attend(*tensors)[used], inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(1, 2, 7, 3), (2, 7, 3), (7, 3)])
def test_keys_and_values_that_broadcast(shape):
    shapes = (2, 4, 5, 3), shape, shape
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert gradcheck(mt.attention, inputs, fast_mode=True)


def test_changing_an_input_before_backward_is_an_error():
    q, mask = torch.randn(2, 5, 4, requires_grad=True), torch.ones(5, 5, dtype=torch.bool)
    out = mt.attention(q, q, q, mask=mask)
    mask[0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_statistics_beside_gradients():
    q = torch.randn(1, 2, 6, 4, requires_grad=True)
    out, weights, found = mt.attention(q, q, q, return_weights=True, statistics=mt.Probes(top=1))
    assert out.requires_grad
    assert_close(found["previous"], weights.diagonal(-1, 2, 3).mean(-1).double(), atol=1e-6, rtol=0)
    assert_close(found.top_keys[..., 0].long(), weights.argmax(-1))
    with torch.no_grad():
        same_out, same = mt.attention(q, q, q, statistics=mt.Probes())
    assert_close((same_out, same.means), (out, found.means), equal_nan=True)
    assert_close(mt.attention_weights(q, q, heads=[1], queries=[4, 0]), weights[:, 1:, [4, 0]])


def test_parts_of_the_keys_add_up_to_the_whole():
    q, k, v = (torch.randn(2, 2, 8, 4, requires_grad=True) for _ in "qkv")
    expected, grad_out = mt.attention(q, k, v, causal=True), torch.randn(2, 2, 8, 4)
    parts = [
        ((q, k[:, :, start : start + 4], v[:, :, start : start + 4]), {"q_offset": -start})
        for start in (0, 4)
    ]
    whole, other = (mt.attention_forward(*qkv, causal=True, **offset) for qkv, offset in parts)
    mt.merge(*whole, *other)
    assert_close(whole[0], expected)
    a, b = (
        mt.attention_backward(*qkv, *whole, grad_out, causal=True, **offset)
        for qkv, offset in parts
    )
    gradients = a.q + b.q, torch.cat([a.k, b.k], 2), torch.cat([a.v, b.v], 2)
    assert_close(gradients, torch.autograd.grad(expected, (q, k, v), grad_out))
