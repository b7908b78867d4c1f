"""multihead.torch.MultiHeadAttention."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import multihead
import oracle
from multihead.torch import MultiHeadAttention, Probes


class PlainLayer(nn.Module):
    """The layer as people write it."""

    def __init__(self, d_model, n_heads):
        super().__init__()
        self.n_heads = n_heads
        linears = (nn.Linear(d_model, d_model, bias=False) for _ in range(4))
        self.W_q, self.W_k, self.W_v, self.W_o = linears

    def forward(self, x, mask=None):
        q, k, v = (
            projection(x).unflatten(-1, (self.n_heads, -1)).transpose(1, 2)
            for projection in (self.W_q, self.W_k, self.W_v)
        )
        out = functional.scaled_dot_product_attention(q, k, v, mask)
        return self.W_o(out.transpose(1, 2).flatten(2))


def twins():
    ours, plain = MultiHeadAttention(32, 4), PlainLayer(32, 4)
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def results(layer, x, *inputs, **keywords):
    x = x.detach().requires_grad_()
    y = layer(x, *inputs, **keywords)
    y += 1  # as a residual connection may
    trained = [x, *(p for p in layer.parameters() if p.requires_grad)]
    return y, torch.autograd.grad(y.square().mean(-1).sum(), trained)


@pytest.mark.parametrize(
    "mask", [None, torch.ones(9, 9).tril().bool(), torch.linspace(-2, 2, 18).view(2, 1, 1, 9)]
)
def test_it_equals_the_plain_layer(mask, library_calls):
    (ours, plain), x = twins(), torch.randn(2, 9, 32)
    assert_close(results(ours, x, mask), results(plain, x, mask))
    with torch.inference_mode():
        assert_close(ours(x, mask), plain(x, mask))
    assert library_calls == ["layer_forward", "layer_backward", "layer_forward"]


def test_the_numpy_layer_loads_its_state_dict():
    plain, x = PlainLayer(32, 4).bfloat16(), torch.randn(2, 9, 32)
    layer = multihead.MultiHeadAttention(32, 4)
    layer.load_state_dict(dict(plain.named_parameters()))
    assert_close(torch.from_numpy(layer(x.numpy())), plain.float()(x))


def test_one_seed_gives_the_plain_layers_weights():
    states = []
    for kind in MultiHeadAttention, PlainLayer:
        torch.manual_seed(3)
        states.append(kind(16, 2).state_dict())
    assert_close(*states, rtol=0, atol=0)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight  # adapters often show the frozen weight
        self.down, self.up = nn.Linear(32, 2), nn.Linear(2, 32)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


CHANGES = {
    "hook": lambda m: m.W_q.register_forward_hook(lambda module, inputs, y: 3 * y),
    "pre-hook": lambda m: m.W_o.register_forward_pre_hook(lambda module, inputs: inputs[0].tanh()),
    "backward hook": lambda m: m.W_v.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "parametrized": lambda m: parametrizations.spectral_norm(m.W_k),
    "replaced": lambda m: setattr(m, "W_v", LowRank(m.W_v)),
    "patched forward": lambda m: setattr(m.W_k, "forward", lambda x: x @ m.W_k.weight),
    "new data": lambda m: m.W_q.weight.data.mul_(2),
    "tied": lambda m: setattr(m.W_k, "weight", m.W_q.weight),
    "frozen": lambda m: m.W_k.requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_projection_counts(change, library_calls):
    (ours, plain), x = twins(), torch.randn(2, 9, 32)
    ours(x)
    for layer in ours, plain:
        torch.manual_seed(1)
        change(layer)
    assert_close(results(ours, x), results(plain, x))
    assert library_calls[-1].endswith("backward")


def test_a_global_hook_sees_the_projections():
    layer, seen = MultiHeadAttention(8, 2), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(torch.randn(3, 8))
    assert seen == [*layer.children(), layer]


def rich_layer(**keywords):
    sizes = {"n_kv_heads": 2, "head_dim": 4, "bias": True}
    return MultiHeadAttention(6, 4, dtype=torch.float64, **sizes, **keywords)


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("options", oracle.OPTIONS.values(), ids=oracle.OPTIONS)
def test_every_option_with_separate_inputs(options, hooked):
    layer = rich_layer(kdim=5, vdim=3)
    if hooked:
        layer.W_q.register_forward_hook(lambda *_: None)
    x, keys, values = (torch.randn(2, *shape).double() for shape in [(5, 6), (7, 5), (7, 3)])
    found = layer(
        x, key_input=keys, value_input=values, return_lse=True, return_weights=True, **options
    )
    expected = oracle.layer(layer.state_dict(), 4, x, keys, values, **options)
    assert_close(found, [*map(torch.tensor, expected)])


ROTARY = {"rotary_frequencies": [1.0, 0.1]}
SETTINGS = {
    "self": ({}, {"causal": True, "kv_lens": [3, 5]}),
    "cross": ({}, {"key_input": (2, 7, 6), "mask": (4, 5, 7), "sinks": (4,)}),
    "values apart": ({"vdim": 3}, {"value_input": (2, 5, 3), "gates": (4,)}),
    "three inputs": ({"kdim": 2}, {"key_input": (2, 7, 2), "value_input": (2, 7, 2)}),
    "dropout": ({"dropout": 0.3}, {"seed": 4}),
    "rotary": (ROTARY, {"window": [2, 0]}),
    "rotary cross": (ROTARY, {"key_input": (2, 7, 6), "kv_lens": [6, 7]}),
    "rotary packed": (ROTARY, {"x": (5, 6), "q_starts": [0, 2, 5], "kv_starts": [0, 2, 5]}),
    "positions": (
        {"rotary_frequencies": [0.5], "rotary_interleaved": True},
        {"positions": [[4, 0, 9, 2, 2]]},
    ),
}


def as_function(settings):
    """The layer as a function of all that is differentiable. A tuple stands for a tensor."""
    layer, options = rich_layer(**settings[0]), {"x": (2, 5, 6)} | settings[1]
    shapes = {name: shape for name, shape in options.items() if isinstance(shape, tuple)}
    inputs = [torch.randn(shape).double().requires_grad_() for shape in shapes.values()]
    parameters = dict(layer.named_parameters())

    def apply(*tensors):
        state = dict(zip(parameters, tensors[len(shapes) :], strict=True))
        keywords = options | dict(zip(shapes, tensors, strict=False))
        keywords |= {"return_lse": True, "return_weights": True}
        return torch.func.functional_call(layer, state, (), keywords)

    return apply, [*inputs, *parameters.values()]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_gradcheck(settings):
    apply, inputs = as_function(settings)
    assert gradcheck(apply, inputs, fast_mode=True)
    assert_close(torch.func.vjp(apply, *inputs)[0], apply(*inputs))


def test_second_derivatives():
    assert gradgradcheck(*as_function(SETTINGS["rotary"]), fast_mode=True)


def test_trainable_rotary_frequencies():
    frequencies = nn.Parameter(torch.tensor([1.0, 0.1], dtype=torch.float64))
    assert gradcheck(*as_function(({"rotary_frequencies": frequencies}, {})), fast_mode=True)


def test_dropout_acts_in_training_only():
    layer, x = MultiHeadAttention(16, 2, dropout=0.5), torch.randn(2, 9, 16)
    assert not torch.equal(layer(x), layer(x))
    layer.eval()
    assert torch.equal(layer(x), layer(x))


def test_steps_with_a_cache_equal_one_causal_pass():
    layer, x = MultiHeadAttention(16, 4, n_kv_heads=2, **ROTARY), torch.randn(2, 6, 16)
    cache = multihead.KVCache(2, layer.n_kv_heads, layer.head_dim, capacity=6)
    with pytest.raises(NotImplementedError, match="no_grad"):
        layer(x, cache=cache)
    with torch.no_grad():
        steps = [layer(part, cache=cache, causal=True) for part in x.split([4, 1, 1], dim=1)]
    assert_close(torch.cat(steps, 1), layer(x, causal=True))


def test_statistics():
    layer, x = MultiHeadAttention(16, 2), torch.randn(3, 6, 16)
    y, weights, found = layer(x, return_weights=True, statistics=Probes())
    assert_close(y, layer(x))
    assert_close(found["next"].float(), weights.diagonal(1, 2, 3).mean(-1))


def test_copies_and_casts():
    layer, x = MultiHeadAttention(16, 2, **ROTARY), torch.randn(2, 9, 16)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.equal(twin(x), layer(x))
    assert layer.bfloat16().rotary_frequencies.tolist() == [1.0, 0.1]
    assert layer.to("meta")(x.bfloat16().to("meta"), causal=True).shape == x.shape
