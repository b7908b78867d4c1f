"""multihead.attention and its relatives give the formula's results for every option."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multihead
import oracle

each_option = pytest.mark.parametrize("options", oracle.OPTIONS.values(), ids=oracle.OPTIONS)


@pytest.fixture
def qkv(normal):
    shapes = (2, 4, 5, 6), (2, 2, 7, 6), (2, 2, 7, 3)
    return [normal(*shape, dtype=np.float64) for shape in shapes]


@each_option
def test_every_option(qkv, options):
    results = multihead.attention(*qkv, return_lse=True, return_weights=True, **options)
    for result, expected in zip(results, oracle.attention(*qkv, **options), strict=True):
        assert_allclose(result, expected, atol=1e-12)
    assert_array_equal(multihead.attention(*qkv, **options), results[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_dtype_on_every_kernel_set(qkv, dtype):
    q, k, v = (x.astype(dtype) for x in qkv)
    expected, expected_lse, _ = oracle.attention(q, k, v)
    try:
        for isa in multihead.available_isas():
            multihead.set_isa(isa)
            assert multihead.get_isa() == isa
            out, lse = multihead.attention(q, k, v, return_lse=True)
            assert (out.dtype, lse.dtype) == (dtype, np.float32)
            tolerance = 4 * float(ml_dtypes.finfo(dtype).eps)
            assert_allclose(out.astype(np.float64), expected, atol=tolerance)
            assert_allclose(lse, expected_lse, atol=tolerance)
    finally:
        multihead.set_isa(None)


def test_none_means_the_default(qkv):
    nothing = dict.fromkeys(multihead.Options.__annotations__)
    assert_array_equal(multihead.attention(*qkv, **nothing), multihead.attention(*qkv))


def test_any_number_of_batch_axes(normal):
    q, k, v = normal(3, 2, 2, 4, 8), normal(2, 1, 6, 8), normal(2, 1, 6, 8)
    out = multihead.attention(q, k, v)
    assert_allclose(out, oracle.attention(q, k, v)[0], atol=1e-6)
    one_head, lse = multihead.attention(q[1, 1, 0], k[1, 0], v[1, 0], return_lse=True)
    assert_allclose(one_head, out[1, 1, 0], atol=1e-6)
    assert lse.shape == (4,)


def test_packed_sequences_are_as_if_alone(normal):
    starts = [0, 0, 1, 1, 2, 9]
    q, k, v = normal(2, 9, 4), normal(2, 9, 4), normal(2, 9, 4)
    out = multihead.attention(q, k, v, q_starts=starts, kv_starts=starts, causal=True)
    for part in map(slice, starts, starts[1:]):
        expected = oracle.attention(q[:, part], k[:, part], v[:, part], causal=True)[0]
        assert_allclose(out[:, part], expected, atol=1e-6)


def test_paged_int8_storage(normal):
    q, table = normal(2, 2, 1, 4), np.array([[3, 0], [1, 2]])
    k, v = ((40 * normal(4, 2, 3, 4).clip(-3, 3)).astype(np.int8) for _ in "kv")
    k_scales, v_scales = abs(normal(4, 2, 3)) / 40, abs(normal(4, 2, 3)) / 40
    out, weights = multihead.attention(
        q,
        k,
        v,
        block_table=table,
        kv_lens=[5, 2],
        k_scales=k_scales,
        v_scales=v_scales,
        return_weights=True,
    )
    k, v = (
        (pages * scales[..., None])[table].swapaxes(1, 2).reshape(2, 2, 6, 4)
        for pages, scales in ((k, k_scales), (v, v_scales))
    )
    expected, _, expected_weights = oracle.attention(q, k, v, kv_lens=[5, 2])
    assert_allclose(out, expected, atol=1e-5)
    assert_allclose(weights, expected_weights[..., :5], atol=1e-5)


def test_dropout_follows_its_seed(qkv):
    q, k, v = qkv
    out, weights = multihead.attention(q, k, v, dropout=0.5, seed=2**64 - 1, return_weights=True)
    assert_allclose(out, weights @ v.repeat(2, axis=1), atol=1e-12)
    assert_array_equal(multihead.attention(q, k, v, dropout=0.5, seed=2**64 - 1), out)
    unseeded = [multihead.attention(q, k, v, dropout=0.5) for _ in range(2)]
    assert not np.array_equal(*unseeded)


def test_weights_of_chosen_heads_and_queries(qkv):
    q, k, v = qkv
    expected = oracle.attention(q, k, v, causal=True)[2]
    chosen = multihead.attention_weights(q, k, heads=[3, 0], queries=range(1, 4), causal=True)
    assert_allclose(chosen, expected[:, [3, 0], 1:4], atol=1e-12)
    assert_allclose(multihead.attention_weights(q, k, causal=True), expected, atol=1e-12)


def test_statistics_agree_with_the_whole_weights(normal):
    q, k, v = (normal(1, 3, 8, 4, dtype=np.float64) for _ in "qkv")
    probes = multihead.Probes(
        tokens=[0, 1, 2, 3] * 2,
        counted=np.arange(8) != 1,
        sink_keys=np.arange(8) == 2,
        pair_keys=[[0, -1]] * 8,
        top=2,
    )
    out, found = multihead.attention(q, k, v, causal=True, statistics=probes)
    expected, _, weights = oracle.attention(q, k, v, causal=True)
    assert_allclose(out, expected, atol=1e-12)
    assert_allclose(found["previous"], weights.diagonal(-1, 2, 3)[..., 1:].mean(-1))
    assert_allclose(found["duplicate"], weights.diagonal(-4, 2, 3).mean(-1))
    assert_allclose(found["induction"], weights.diagonal(-3, 2, 3)[..., 1:].mean(-1))
    assert_allclose(found["sink"], weights[..., 2:, 2].mean(-1))
    assert_array_equal(found.counts[..., multihead.STATISTICS.index("duplicate")], [[4] * 3])
    assert_allclose(found.pair_weights, weights[..., :2] * [1, 0])
    assert_array_equal(found.top_keys[..., 0], weights.argmax(-1))
    assert_allclose(found.top_weights, -np.sort(-weights)[..., :2])
    assert multihead.attention(q, k, None, statistics=multihead.Probes())[0] is None


def test_merging_parts_of_the_keys_gives_the_whole(qkv):
    q, k, v = qkv
    first, second = (
        multihead.attention(q, k[:, :, part], v[:, :, part], return_normalizer=True)
        for part in (slice(3), slice(3, None))
    )
    multihead.merge(*first, *second)
    assert_allclose(first[0], oracle.attention(q, k, v)[0], atol=1e-12)


def test_backward_matches_differences(qkv, normal):
    q, k, v = qkv
    inputs = {"q": q, "k": k[0], "v": v[0]}  # k and v broadcast over the batch
    inputs |= {"mask": normal(5, 7, dtype=np.float64), "sinks": normal(4, dtype=np.float64)}
    *results, normalizer = multihead.attention(
        **inputs, return_lse=True, return_weights=True, return_normalizer=True
    )
    given = [normal(*result.shape, dtype=np.float64) for result in results]
    gradients = multihead.attention_backward(
        **inputs,
        out=results[0],
        normalizer=normalizer,
        weights=results[2],
        grad_out=given[0],
        grad_lse=given[1],
        grad_weights=given[2],
        return_mask_grad=True,
        return_sinks_grad=True,
    )

    def loss(name, step):
        results = oracle.attention(**inputs | {name: inputs[name] + step})
        return sum(map(np.vdot, results, given))

    for name, gradient in gradients._asdict().items():
        step = 1e-6 * normal(*inputs[name].shape, dtype=np.float64)
        assert gradient.shape == step.shape
        assert_allclose(np.vdot(gradient, step), (loss(name, step) - loss(name, -step)) / 2, 1e-6)
