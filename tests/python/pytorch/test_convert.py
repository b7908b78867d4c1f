"""multihead.torch.convert: nn.MultiheadAttention keeps its whole interface and runs here."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

from multihead.torch import ConvertedAttention, convert

pytestmark = pytest.mark.filterwarnings(
    "ignore:Support for mismatched", "ignore:.*nested tensors", "ignore:enable_nested_tensor"
)


def twins(model):
    for parameter in model.parameters():
        if parameter.ndim == 1:  # PyTorch starts biases at zero, which would hide a lost one
            parameter.data += torch.randn_like(parameter) / 4
    return convert(copy.deepcopy(model)), model


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    flags = ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    config = {name: draw(st.booleans()) for name in flags}
    sharing = draw(st.sampled_from(["self", "memory", "values apart", "apart", "narrow"]))
    widths = {"kdim": 5, "vdim": 7} if sharing == "narrow" else {}
    module = nn.MultiheadAttention(12, 3, dtype=torch.float64, **config, **widths)

    batch = draw(st.sampled_from([(), (1,), (2,)]))
    queries, keys = 4, 4 if sharing in ("self", "values apart") else 6

    def tokens(length, width):
        shape = (*batch, length, width) if config["batch_first"] else (length, *batch, width)
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def mask(*shapes):
        kind, shape = draw(st.sampled_from([None, bool, float])), draw(st.sampled_from(shapes))
        if kind is float:
            return torch.randn(shape, dtype=torch.float64, requires_grad=True)
        return kind and (torch.rand(shape) < 0.4) & (torch.arange(keys) > 0)

    query = tokens(queries, 12)
    key = query if sharing in ("self", "values apart") else tokens(keys, module.kdim)
    value = key if sharing in ("self", "memory") else tokens(keys, module.vdim)
    keywords = {name: draw(st.booleans()) for name in ("need_weights", "average_attn_weights")}
    keywords["key_padding_mask"] = mask((*batch, keys))
    keywords["attn_mask"] = mask((queries, keys), (3 * (batch or (1,))[0], queries, keys))
    if draw(st.integers(0, 3)) == 0:
        keywords.update(is_causal=True, attn_mask=torch.ones(queries, keys).triu(1).bool())
    return module.train(draw(st.booleans())), (query, key, value), keywords


@settings(max_examples=200)
@given(calls())
def test_the_whole_interface(call):
    module, inputs, keywords = call

    def results(module):
        outputs = module(*inputs, **keywords)
        loss = sum(x.square().sum() for x in outputs if x is not None)
        tensors = [*inputs, *module.parameters(), *keywords.values()]
        trained = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad]
        with torch.no_grad():
            inferred = module(*inputs, **keywords)
        return outputs, inferred, torch.autograd.grad(loss, trained)

    assert_close(*map(results, twins(module)))


def test_the_model_keeps_its_parameters_hooks_and_state():
    model, seen = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2)}), []
    model.attention.register_forward_hook(lambda *_: seen.append("hook"))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert convert(convert(model)) is model
    assert isinstance(model.attention, ConvertedAttention)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    y, _ = model.attention(*[torch.randn(5, 3, 8)] * 3)
    assert y.is_contiguous()
    assert seen == ["hook"]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("masks", ["none", "padding", "scattered padding", "float", "both"])
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_encoder_in_eval_mode_runs_here(masks, batch_first, activation, library_calls):
    layer = nn.TransformerEncoderLayer(16, 4, 32, 0.0, activation, batch_first=batch_first)
    ours, theirs = twins(nn.TransformerEncoder(layer, 2))
    x = torch.randn((3, 7, 16) if batch_first else (7, 3, 16))
    padding = torch.arange(7) >= torch.tensor([[6], [2], [5]])
    keywords = {
        "none": {},
        "padding": {"src_key_padding_mask": padding},
        "scattered padding": {"src_key_padding_mask": padding.roll(3, 1)},
        "float": {"mask": torch.randn(7, 7)},
        "both": {"mask": torch.ones(7, 7).triu(1).bool(), "src_key_padding_mask": padding},
    }[masks]
    # PyTorch's own eval path reads a float mask as a boolean one.
    theirs.train(masks == "float")
    with torch.no_grad():
        assert_close(ours.eval()(x, **keywords), theirs(x, **keywords))
    assert library_calls == ["layer_forward"] * 2


def test_what_a_hook_captures_is_not_overwritten():
    layer, captured = convert(nn.TransformerEncoderLayer(8, 2, 8)).eval(), []
    layer.linear1.register_forward_hook(lambda module, inputs, y: captured.append(y))
    with torch.no_grad():
        layer(torch.randn(5, 8))
    assert (captured[0] < 0).any()


def test_a_row_with_nothing_visible_is_not_nan():
    module, x = convert(nn.MultiheadAttention(8, 2)), torch.randn(3, 2, 8, requires_grad=True)
    y, weights = module(x, x, x, key_padding_mask=torch.tensor([[True] * 3, [False] * 3]))
    assert not weights[0].any() and not y[:, 0].any()
    assert torch.autograd.grad(y.sum() + weights.sum(), x)[0].isfinite().all()


def test_returned_weights_show_the_dropout():
    module, x = convert(nn.MultiheadAttention(8, 2, dropout=0.5)), torch.randn(40, 8)
    assert 0.4 < (module(x, x, x, average_attn_weights=False)[1] == 0).float().mean() < 0.6
    assert module.eval()(x, x, x, average_attn_weights=False)[1].all()


class Scaled(nn.MultiheadAttention):
    def forward(self, x):
        return 2 * super().forward(x, x, x)[0]


def test_a_subclass_keeps_its_forward(library_calls):
    (ours, theirs), x = twins(Scaled(8, 2)), torch.randn(5, 8)
    for module in ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert isinstance(module, Scaled)
        assert_close(module(x), theirs(x))
    assert library_calls == ["layer_forward"] * 3


def test_parametrized_weights_count_and_can_be_removed(library_calls):
    module, x = nn.MultiheadAttention(8, 2), torch.randn(5, 8)
    parametrizations.orthogonal(module, "in_proj_weight")
    ours, theirs = twins(module)
    assert_close(ours(x, x, x), theirs(x, x, x))
    parametrize.remove_parametrizations(ours, "in_proj_weight")
    assert_close(ours(x, x, x), theirs(x, x, x))
    assert library_calls == ["layer_forward"] * 2


def test_copies_stay_converted(library_calls):
    layer, x = convert(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)), torch.randn(2, 5, 8)
    with torch.no_grad():
        for twin in copy.deepcopy(layer.eval()), pickle.loads(pickle.dumps(layer)):
            assert torch.equal(twin(x), layer(x))
    assert library_calls == ["layer_forward"] * 4


@pytest.mark.parametrize(
    "change",
    [
        {"attn_mask": torch.zeros(1, 5)},
        {"attn_mask": torch.zeros(2, 5, 5)},
        {"attn_mask": torch.zeros(5, 5).long()},
        {"key_padding_mask": torch.zeros(1, 5).bool()},
        {"key": torch.zeros(5, 1, 8), "value": torch.zeros(5, 1, 8)},
        {"value": torch.zeros(4, 3, 8)},
        {"query": torch.zeros(5, 3, 6)},
        {"is_causal": True},
    ],
)
def test_what_pytorch_refuses_is_refused_in_its_words(change):
    x, errors = torch.zeros(5, 3, 8), []
    for module in twins(nn.MultiheadAttention(8, 2)):
        with pytest.raises((AssertionError, RuntimeError)) as caught:
            module(**{"query": x, "key": x, "value": x} | change)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_a_transformer_follows_the_same_loss_curve(library_calls):
    transformer = nn.Transformer(32, 4, 1, 1, 64, dropout=0.0, batch_first=True)
    model = nn.ModuleList(
        [nn.Embedding(12, 32), nn.Embedding(8, 32), transformer, nn.Linear(32, 12)]
    )
    causal = nn.Transformer.generate_square_subsequent_mask(8)
    batches = torch.randint(1, 12, (60, 16, 8))

    def curve(model):
        tokens, places, transformer, readout = model
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
        for source in batches:  # the task is to copy the source
            target = nn.functional.pad(source[:, :-1], (1, 0))
            inputs = (tokens(ids) + places.weight for ids in (source, target))
            logits = readout(transformer(*inputs, tgt_mask=causal))
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), source.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    ours, theirs = map(curve, twins(model))
    assert library_calls.count("layer_backward") == 3 * len(batches)
    assert theirs[-1] < 0.8 * theirs[0]
    assert_close(ours, theirs, rtol=1e-3, atol=0)
