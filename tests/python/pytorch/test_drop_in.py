"""multihead.torch.scaled_dot_product_attention beside PyTorch's."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as theirs
from torch.testing import assert_close

from multihead.torch import scaled_dot_product_attention as ours


def with_gradients(attend, inputs, grad_out, **keywords):
    inputs = [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = attend(*inputs, **keywords)
    trained = [x for x in inputs if x is not None and x.requires_grad]
    return [out, *torch.autograd.grad(out, trained, grad_out.to(out.dtype))]


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch = draw(st.lists(st.integers(1, 2), max_size=2))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    queries, keys = (draw(st.sampled_from([1, 2, 7, 16, 33, 65, 130])) for _ in range(2))
    dim = draw(st.sampled_from([1, 6, 32, 40, 64]))
    value_dim = draw(st.sampled_from([dim, dim, 5]))

    def operand(heads, length, width):
        if draw(st.booleans()):
            return torch.randn(*batch, length, heads, width).transpose(-2, -3)
        return torch.randn(*batch, heads, length, width)

    q = operand(kv_heads * group, queries, dim)
    k, v = operand(kv_heads, keys, dim), operand(kv_heads, keys, value_dim)
    kind = draw(st.sampled_from(["none", "causal", "bool", "float"]))
    shape = [size if draw(st.booleans()) else 1 for size in q.shape[:-1]] + [keys]
    mask = {"bool": torch.rand(shape) < 0.7, "float": torch.randn(shape)}.get(kind)
    scale = draw(st.sampled_from([None, 0.3]))
    keywords = {"is_causal": kind == "causal", "scale": scale, "enable_gqa": group > 1}
    return (q, k, v, mask), torch.randn(*q.shape[:-1], value_dim), keywords


def cast(tensors, dtype):
    return [x.to(dtype) if x is not None and x.is_floating_point() else x for x in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@given(problems())
def test_error_is_at_most_twice_pytorchs(dtype, problem):
    inputs, grad_out, keywords = problem
    inputs, grad_out = cast(inputs, dtype), grad_out.to(dtype)
    with sdpa_kernel(SDPBackend.MATH):
        exact = with_gradients(theirs, cast(inputs, torch.float64), grad_out, **keywords)
    our_results = with_gradients(ours, inputs, grad_out, **keywords)
    their_results = with_gradients(theirs, inputs, grad_out, **keywords)
    for our, their, truth in zip(our_results, their_results, exact, strict=True):
        assert (our.shape, our.dtype) == (their.shape, their.dtype)
        few_ulp = 4 * torch.finfo(dtype).eps * truth.abs().max().clamp(min=1)
        assert (our - truth).abs().max() <= 2 * (their - truth).abs().max() + few_ulp


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    parameters = inspect.signature(ours).parameters.values()
    assert [p.name for p in parameters] == [a.name for a in schema]
    assert [p.default for p in parameters][3:] == [a.default_value for a in schema][3:]


@pytest.mark.parametrize(
    ("q", "k", "v", "grouped"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((2, 3), (), (), False),
        ((), (2, 3), (2, 3), False),
        ((2, 3), (2, 1), (2, 1), False),
        ((1, 3), (2, 1), (3,), False),
        ((2, 1), (1, 3), (2, 1), False),
        ((2, 6), (1, 2), (1, 2), True),
        ((1, 6), (2, 3), (2, 3), True),
        ((2, 6), (2, 2), (2, 3), True),
        ((2, 1, 2, 1, 1, 2, 1, 2),) * 3 + (False,),
        ((2, 1, 1, 1, 1, 2, 2), (2, 1), (2, 1), False),
        ((2, 3), (2, 3), (2, 1), False),
        ((2, 3), (2, 1), (2, 3), False),
        ((0, 2), (0, 2), (0, 2), False),
    ],
)
def test_batch_axes_broadcast_as_in_pytorch(q, k, v, grouped):
    shapes = (*q, 4, 8), (*k, 5, 8), (*v, 5, 6), (*q[:-1], *[1] * len(q[-1:]), 4, 5)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    expected = theirs(*inputs, enable_gqa=grouped)
    assert_close(ours(*inputs, enable_gqa=grouped), expected)
    if expected.numel():
        grad_out = torch.randn_like(expected)
        both = (with_gradients(f, inputs, grad_out, enable_gqa=grouped) for f in (ours, theirs))
        assert_close(*both)


def test_grouped_heads_need_their_flag():
    q, k = torch.randn(1, 4, 3, 8), torch.randn(1, 2, 3, 8)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours(q, k, k)


@pytest.mark.parametrize("variant", ["causal_upper_left", "causal_lower_right"])
def test_causal_bias(variant, library_calls):
    from torch.nn.attention import bias

    q, k, mask = torch.randn(2, 2, 3, 8), torch.randn(2, 2, 7, 8), getattr(bias, variant)(3, 7)
    assert_close(ours(q, k, k, mask), theirs(q, k, k, mask))
    assert library_calls
    with pytest.raises(ValueError, match="CausalBias should not be used with causal"):
        ours(q, k, k, mask, is_causal=True)


def test_it_can_replace_pytorchs_function(monkeypatch):
    x = torch.randn(3, 2, 5, 8)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    assert ours(*[x.to("meta")] * 3).shape == x.shape


def test_lazy_negation_and_lazy_zeros():
    q, k = torch.randn(2, 5, 8), torch.randn(2, 5, 8, dtype=torch.complex64).conj().imag
    assert k.is_neg()
    assert_close(ours(q, k, k), ours(q, k.resolve_neg(), k.resolve_neg()))
    zeros = torch._efficientzerotensor(q.shape)
    assert_close(ours(zeros, q, q), q.mean(1, keepdim=True).expand_as(q))


def test_a_subclass_keeps_its_own_behaviour():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs)
            return 2 * result if function is theirs else result

    q = torch.randn(2, 5, 8)
    assert_close(ours(q.as_subclass(Doubling), q, q).as_subclass(torch.Tensor), 2 * theirs(q, q, q))


def test_jagged_tensors_go_to_pytorch():
    parts = [torch.randn(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    for out, part in zip(ours(x, x, x).unbind(), parts, strict=True):
        assert_close(out, ours(*[part.transpose(0, 1)] * 3))


def test_heads_join_without_a_copy():
    q = torch.randn(2, 5, 3, 4, 8)[:, :, 0].transpose(1, 2)
    for trained in False, True:
        assert ours(q.detach().requires_grad_(trained), q, q).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": torch.ones(2, 3, 5)}, ValueError, "k has dim 5, but q has dim 4"),
        ({"key": torch.ones(2, 3, 4).double()}, ValueError, "k .*f64"),
        ({"attn_mask": torch.ones(3, 3).long()}, ValueError, "mask .*integer"),
        ({"attn_mask": torch.ones(3, 3).byte()}, TypeError, "mask cannot be torch.uint8"),
        ({"dropout_p": -0.1}, ValueError, "dropout is -0.1"),
        ({"query": torch.ones(4)}, ValueError, "q .*rank"),
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_a_bad_argument_is_named(change, error, message, trained):
    x = torch.ones(2, 3, 4, requires_grad=trained)
    with pytest.raises(error, match=message):
        ours(**{"query": x, "key": x, "value": x} | change)
