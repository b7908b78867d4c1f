"""Inputs on which other implementations have gone wrong, forward and backward."""

import math
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import multihead
from multihead.torch import attention, scaled_dot_product_attention


def trained(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def formula(q, k, v, bias=0):
    return (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v


def gradients(out, *inputs):
    weights = torch.linspace(-1, 1, out.numel(), dtype=out.dtype).view(out.shape)
    return torch.autograd.grad(out, inputs, weights)


@pytest.mark.parametrize("return_weights", [False, True])
def test_a_row_with_nothing_visible(return_weights):
    q, k, v = (trained(1, 2, 4, 8) for _ in "qkv")
    mask = torch.tensor([[False, True, True, True], [False] * 4])[:, None]
    results = attention(
        q, k, v, mask=mask, causal=True, return_lse=True, return_weights=return_weights
    )
    out, lse = results[:2]
    assert not out[0, 0, 0].any() and not out[0, 1].any()
    assert (lse[0, 1] == -math.inf).all()
    for gradient in torch.autograd.grad(results, (q, k, v), [*map(torch.ones_like, results)]):
        assert gradient.isfinite().all()
        assert not gradient[0, 1].any() and not gradient[0, 0, 0].any()


def test_first_tiles_hidden():
    x, band = torch.ones(1, 600, 8), torch.ones(600, 600).tril().triu(-9).log()
    assert_close(attention(x, x, x, mask=band), x)


def test_finite_minus_infinity():
    q, k, v = (trained(1, 1, 6, 8) for _ in "qkv")
    mask = torch.zeros(6, 6)
    mask[2] = torch.finfo(torch.float32).min
    out = attention(q, k, v, mask=mask)
    assert_close(out[0, 0, 2], v[0, 0].mean(0))
    assert_close(gradients(out, q, k, v), gradients(formula(q, k, v, mask), q, k, v))


@pytest.mark.parametrize(
    ("dtype", "dim", "q", "k"), [(torch.float32, 128, 20, -30), (torch.float16, 64, 100, 100)]
)
def test_extreme_scores_give_the_mean_of_v(dtype, dim, q, k):
    q, k = (torch.full((1, 5, dim), value, dtype=dtype) for value in (q, k))
    v = torch.randn(1, 5, dim, dtype=dtype)
    assert_close(attention(q, k, v), v.mean(1, keepdim=True).expand_as(v))


def test_half_sums_do_not_overflow():
    k = torch.full((1, 32768, 8), 4, dtype=torch.float16)
    assert (attention(torch.zeros_like(k[:, :1]), k, k) == 4).all()


def test_garbage_behind_the_mask():
    q, k, v = (trained(2, 2, 9, 8) for _ in "qkv")
    seen = torch.arange(9) % 3 != 1

    def results(hidden):
        keys, values = (x.detach().where(seen[:, None], hidden).requires_grad_() for x in (k, v))
        out = attention(q, keys, values, mask=seen)
        return out, *gradients(out, q, keys, values)

    assert_close(results(math.nan), results(0.0))


def test_nan_in_a_query_is_not_swallowed():
    q, k = torch.randn(1, 3, 8), torch.randn(1, 5, 8)
    q[0, 1, 0] = math.nan
    assert attention(q, k, k).isnan().all(-1).tolist() == [[False, True, False]]


def test_a_float32_bias_broadcasts_over_bfloat16_heads():
    q, k = trained(2, 3, 4, 8, dtype=torch.bfloat16), trained(2, 3, 5, 8, dtype=torch.bfloat16)
    bias = trained(2, 1, 4, 5)
    out, expected = (attention(q, k, k, mask=m) for m in (bias, bias.expand(2, 3, 4, 5).clone()))
    assert torch.equal(out, expected)
    assert_close(gradients(out, bias), gradients(expected, bias))


def test_causal_and_window_alignment():
    q, v = torch.zeros(8, 1), torch.arange(8.0)[:, None]
    out = scaled_dot_product_attention(q[:2], v[:5], v[:5], is_causal=True)
    assert out.flatten().tolist() == [0, 0.5]
    assert attention(q[:2], v[:5], v[:5], causal=True).flatten().tolist() == [1.5, 2]
    assert attention(q, v, v, window=(3, 0))[-1].item() == 5.5


def test_an_empty_batch_has_gradients():
    q, bias = trained(0, 2, 3, 4), trained(3, 3)
    attention(q, q, q, mask=bias).sum().backward()
    assert q.grad.shape == q.shape
    assert not bias.grad.any()


def test_only_the_bias_is_trainable():
    q, v, bias = torch.full((1, 2, 9, 64), 4.0), torch.randn(1, 2, 9, 64), trained(2, 9, 9)
    expected = gradients(formula(q.double(), -q.double(), v.double(), bias), bias)
    # Scores near -128 are 1.5e-5 apart in float32.
    found = gradients(attention(q, -q, v, mask=bias), bias)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_large_negative_masks_give_exact_zeros():
    x, mask = torch.randn(1, 512, 8), torch.where(torch.arange(512) < 32, 0, -1e30)
    assert not attention(x, x, x, mask=mask, return_weights=True)[1][..., 32:].any()
    assert torch.tensor(1e-39) * 2 > 0  # denormals still work for the caller


def test_backward_uses_the_dropout_mask_of_forward():
    q, k, v = (trained(2, 2, 150, 8, dtype=torch.float64) for _ in "qkv")
    out, weights = attention(q, k, v, causal=True, dropout=0.3, return_weights=True)
    hidden = torch.ones(150, 150).tril().log()
    expected = ((q @ k.mT / 8**0.5 + hidden).softmax(-1) * (weights != 0) / 0.7) @ v
    assert_close(out, expected)
    assert_close(gradients(out, q, k, v), gradients(expected, q, k, v))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_keeps_the_dropout_mask(reentrant):
    def step(wrap):
        torch.manual_seed(1)
        x = trained(1, 2, 70, 8)
        out = wrap(lambda x: attention(x, x, x, causal=True, dropout=0.4), x)
        out.square().sum().backward()
        return out, x.grad

    checkpointed = step(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_close(checkpointed, step(lambda f, x: f(x)), rtol=0, atol=0)


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.5])
def test_dropout_has_its_rate_and_no_pattern(rate):
    x = torch.zeros(2, 4, 128, 1)
    weights = torch.stack([attention(x, x, x, dropout=rate, return_weights=True)[1] for _ in "ab"])
    assert_close(weights.max(), torch.tensor(1 / 128 / (1 - rate)))
    dropped = ((weights == 0).double() - rate) / math.sqrt(rate * (1 - rate))
    five_sigma = 5 / math.sqrt(dropped.numel() / 2)
    assert abs(dropped.mean()) < five_sigma
    for axis in range(dropped.ndim):  # calls, sequences, heads, queries, keys
        assert abs((dropped * dropped.roll(1, axis)).mean()) < five_sigma


def test_dropout_follows_manual_seed_and_may_drop_all():
    def dropped(seed, rate=0.5):
        torch.manual_seed(seed)
        return scaled_dot_product_attention(x, x, x, dropout_p=rate)

    x = torch.randn(2, 9, 4)
    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))
    assert not dropped(1, rate=1.0).any()


MEMORY = """
import resource, torch
from multihead.torch import scaled_dot_product_attention as attend

def peak(length):
    x = torch.randn(length, 4, requires_grad=True)
    attend(x, x, x, is_causal=True, dropout_p=0.1).sum().backward()
    x, mask = x[None], torch.arange(length) < 300
    attend(x, x, x, mask)
    attend(x.expand(1, 1, 2, -1, -1), x, x, mask, enable_gqa=True)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

print(-peak(512) + peak(16384))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_memory_is_linear_at_any_rank():
    command = [sys.executable, "-c", MEMORY]
    megabytes = int(subprocess.check_output(command, cwd=multihead.__path__[0] + "/.."))
    assert megabytes < 32  # one boolean for each pair of tokens would take 256
