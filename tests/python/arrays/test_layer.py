"""multihead.MultiHeadAttention, and stepping it with a KVCache."""

import copy
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multihead
import oracle
from multihead import KVCache, MultiHeadAttention


@pytest.mark.parametrize("options", oracle.OPTIONS.values(), ids=oracle.OPTIONS)
def test_every_option_with_separate_inputs(normal, options):
    layer = MultiHeadAttention(
        10, 4, n_kv_heads=2, head_dim=3, kdim=6, vdim=5, bias=True, dtype=np.float64, seed=0
    )
    x, keys, values = (normal(2, *shape, dtype=np.float64) for shape in [(5, 10), (7, 6), (7, 5)])
    results = layer(
        x, key_input=keys, value_input=values, return_lse=True, return_weights=True, **options
    )
    expected = oracle.layer(layer.state_dict(), 4, x, keys, values, **options)
    for result, value in zip(results, expected, strict=True):
        assert_allclose(result, value, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(9, 32), (2, 9, 32), (2, 3, 9, 32)])
def test_the_plain_layer(normal, dtype, shape):
    layer = MultiHeadAttention(32, 4, dtype=dtype, seed=0)
    x, mask = normal(*shape, dtype=dtype), np.tri(9, dtype=bool)
    assert list(layer.state_dict()) == ["W_q.weight", "W_k.weight", "W_v.weight", "W_o.weight"]
    y = layer(x, mask)
    assert y.dtype == dtype
    expected = oracle.layer(layer.state_dict(), 4, x, mask=mask)[0]
    assert_allclose(y.astype(np.float64), expected, atol=4 * float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("positions", [None, [[5, 6, 7, 1000], [0, 0, 1, 2]]])
def test_rotary_positions(normal, interleaved, positions):
    frequencies = multihead.rotary_frequencies(6, base=1000)
    assert_allclose(frequencies, [1, 0.1, 0.01])
    layer = MultiHeadAttention(
        16, 2, rotary_frequencies=frequencies, rotary_interleaved=interleaved, seed=0
    )
    x = normal(2, 4, 16)
    expected = oracle.layer(
        layer.state_dict(), 2, x, None, None, frequencies, interleaved, positions
    )
    assert_allclose(layer(x, positions=positions), expected[0], atol=1e-6)


def test_statistics_of_a_layer(normal):
    layer, x = MultiHeadAttention(16, 2, seed=0), normal(3, 6, 16)
    _, weights, found = layer(x, return_weights=True, statistics=multihead.Probes())
    assert_allclose(found["next"], weights.diagonal(1, 2, 3).mean(-1), atol=1e-6)


def test_changed_weights_count_at_the_next_call(normal):
    state = MultiHeadAttention(8, 2, bias=["W_v"], seed=0).state_dict()
    state["W_q.weight"] = np.asfortranarray(state["W_q.weight"], np.float16)
    layer, x = MultiHeadAttention.from_state_dict(state, n_heads=2), normal(3, 8)
    layer(x)
    state["W_q.weight"] *= 3
    assert_allclose(layer(x), oracle.layer(state, 2, x)[0], atol=1e-6)
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_array_equal(twin(x), layer(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("W_k.weight"), "lacks W_k.weight"),
        (lambda state: state.update({"W_o.bias": np.ones(8)}), "no place for W_o.bias"),
        (lambda state: state.update({"W_o.weight": np.ones((8, 9))}), r"W_o.weight .*\(8, 9\)"),
    ],
)
def test_a_bad_state_dict_changes_nothing(normal, change, message):
    layer, other, x = MultiHeadAttention(8, 2, seed=0), MultiHeadAttention(8, 2), normal(3, 8)
    before, state = layer(x), other.state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state)
    assert_array_equal(layer(x), before)
    layer.load_state_dict(other.state_dict())
    assert_array_equal(layer(x), other(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_heads": 3}, r"d_model \(8\) is not a multiple of n_heads \(3\)"),
        ({"n_heads": 0}, "n_heads is 0"),
        ({"n_kv_heads": 3}, "not a multiple of n_kv_heads"),
        ({"bias": ["q"]}, r"bias names \['q'\]"),
    ],
)
def test_bad_sizes(arguments, message):
    with pytest.raises(ValueError, match=message):
        MultiHeadAttention(**{"d_model": 8, "n_heads": 4} | arguments)


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        ({}, 1e-6),
        ({"page_size": 4}, 1e-6),
        ({"dtype": np.float16}, 2**-10),
        ({"dtype": "bfloat16"}, 2**-7),
        ({"dtype": np.int8, "page_size": 3}, 2**-6),
    ],
)
def test_prefill_and_steps_equal_one_causal_pass(normal, kind, tolerance):
    frequencies = multihead.rotary_frequencies(8)
    layer = MultiHeadAttention(32, 4, n_kv_heads=2, rotary_frequencies=frequencies, seed=0)
    x, cache = normal(2, 10, 32), layer.new_cache(2, capacity=10, **kind)
    parts = [layer(x[:, :6], cache=cache, causal=True)]
    parts += [layer(x[:, i : i + 1], cache=cache) for i in range(6, 10)]
    expected = oracle.layer(layer.state_dict(), 4, x, frequencies=frequencies, causal=True)[0]
    assert_allclose(np.concatenate(parts, axis=1), expected, atol=tolerance)


def test_prompts_of_unequal_length(normal):
    layer, x = MultiHeadAttention(8, 2, seed=0), normal(2, 5, 8)
    cache = layer.new_cache(2, capacity=8)
    layer(x[:, :4], cache=cache, counts=[2, 4], causal=True)
    y, weights = layer(np.stack([x[0, 2:3], x[1, 4:5]]), cache=cache, return_weights=True)
    expected = layer(x, causal=True)
    assert_allclose(y[:, 0], [expected[0, 2], expected[1, 4]], atol=1e-6)
    assert cache.lengths.tolist() == [3, 5]
    assert weights.shape == (2, 2, 1, 5)


def test_append_truncate_and_reorder(normal):
    q, k, v = normal(2, 4, 1, 8), normal(2, 2, 9, 8), normal(2, 2, 9, 3)
    cache = KVCache(2, 2, 8, capacity=12, value_dim=3, page_size=4)
    cache.append(k, v, counts=[9, 6])
    assert_allclose(cache.attention(q), oracle.attention(q, k, v, kv_lens=[9, 6])[0], atol=1e-6)
    cache.truncate([5, 6])
    cache.reorder([0, 0])
    cache.append(k[:, :, 8:], v[:, :, 8:])
    k, v = (np.concatenate([x[[0, 0], :, :5], x[:, :, 8:]], axis=2) for x in (k, v))
    results = cache.attention(q, softcap=1.0, return_lse=True, return_weights=True)
    for result, expected in zip(results, oracle.attention(q, k, v, softcap=1.0), strict=True):
        assert_allclose(result, expected, atol=1e-6)


def test_a_refused_change_leaves_the_cache_as_it_was(normal):
    cache, k = KVCache(1, 1, 4, capacity=5), normal(1, 1, 3, 4)
    cache.append(k, k)
    before = cache.attention(k)
    with pytest.raises(multihead.CacheFullError):
        cache.append(k, k)
    with pytest.raises(ValueError, match="sources"):
        cache.reorder([1])
    with pytest.raises(ValueError, match="lengths"):
        cache.truncate(4)
    assert cache.lengths.tolist() == [3]
    assert_array_equal(cache.attention(k), before)


def test_views_of_a_cache_are_read_only_and_outlive_it(normal):
    cache, k = KVCache(1, 2, 4, capacity=3), normal(1, 2, 3, 4)
    contents = cache.contents
    cache.append(k, -k)
    del cache
    gc.collect()
    assert_array_equal(contents.v, -k)
    assert contents.k_scales is None
    with pytest.raises(ValueError, match="read-only"):
        contents.block_table[0, 0] = 7


def test_a_cache_too_large_for_memory():
    with pytest.raises((MemoryError, ValueError), match=r"bytes|large|overflow"):
        KVCache(2**20, 2**10, 2**10, capacity=2**20)
