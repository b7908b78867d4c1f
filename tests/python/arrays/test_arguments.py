"""Arrays as users really hold them give the ordinary result, and bad ones a clear error."""

import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multihead


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def field_of_records(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


VIEWS = {
    "fortran": np.asfortranarray,
    "tokens first": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "inner stride 2": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": unaligned,
    "odd byte strides": field_of_records,
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_equal_contiguous_copies(normal, view, dtype):
    q, k, v, mask = (normal(2, 3, 9, 9, dtype=dtype) for _ in range(4))
    lengths = np.array([[[4]], [[9]]], np.int32)
    expected = multihead.attention(q, k, v, mask=mask, kv_lens=lengths[:, 0, 0])
    out, weights = multihead.attention(
        *map(view, (q, k, v)), mask=view(mask), kv_lens=view(lengths)[:, 0, 0], return_weights=True
    )
    assert_array_equal(out, expected)
    assert out.dtype == weights.dtype == dtype


def test_heads_with_stride_zero(normal):
    q, k = normal(3, 5, 8), np.broadcast_to(normal(1, 5, 8), (3, 5, 8))
    assert_array_equal(multihead.attention(q, k, k), multihead.attention(q, k.copy(), k.copy()))


def test_lists_and_any_integers(normal):
    q = normal(2, 1, 3, 4, dtype=np.float64)
    expected = multihead.attention(q, q, q, kv_lens=np.array([1, 3]), causal=True, q_offset=1)
    for lengths in [1, 3], (1, 3), np.uint8([1, 3]), np.int16([1, 3]), np.uint64([1, 3]):
        options = {"kv_lens": lengths, "causal": np.True_, "q_offset": np.int16(1)}
        assert_array_equal(multihead.attention(q.tolist(), q, q, **options), expected)


def test_a_given_out_is_filled_even_where_it_is_an_input(normal):
    q, k, v = (normal(2, 70, 8) for _ in "qkv")
    expected = multihead.attention(q, k, v)
    assert multihead.attention(q, k, v, out=v) is v
    assert_array_equal(v, expected)


def test_a_float32_out_keeps_the_precision_of_the_sums(normal):
    q = normal(2, 5, 8, dtype=ml_dtypes.bfloat16)
    out = multihead.attention(q, q, q, out=np.empty(q.shape, np.float32))
    assert_array_equal(out.astype(q.dtype), multihead.attention(q, q, q))
    assert not np.array_equal(out, out.astype(q.dtype))


def test_empty_batches_and_lengths(normal):
    none = normal(0, 2, 3, 4)
    assert multihead.attention(none, none, none, kv_lens=[]).shape == none.shape
    out, lse = multihead.attention(normal(2, 3, 4), *[normal(2, 0, 4)] * 2, return_lse=True)
    assert_array_equal(out, np.zeros((2, 3, 4)))
    assert_array_equal(lse, np.full((2, 3), -np.inf))


X = np.ones((2, 4, 3, 8), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": X[..., :5]}, ValueError, "k has dim 5, but q has dim 8"),
        ({"k": X[:, :3], "v": X[:, :3]}, ValueError, "4 heads.*3 heads"),
        ({"k": X.astype(np.float64)}, ValueError, "k .*f64"),
        ({"q": X.astype(np.complex64)}, TypeError, "q cannot be complex64"),
        ({"q": "text"}, TypeError, "q cannot be <U4"),
        ({"q": None}, ValueError, "q is missing"),
        ({"q": X[0, 0, 0]}, ValueError, "q .*rank"),
        ({"q": X.reshape(1, 1, 1, 1, 1, *X.shape)}, ValueError, "q has 9 axes"),
        ({"mask": np.ones((3, 3), np.int64)}, ValueError, "mask .*integer.*bool"),
        ({"mask": np.ones((3, 3), np.uint8)}, TypeError, "mask cannot be uint8: use bool"),
        ({"mask": np.ones((3, 4), bool)}, ValueError, r"mask .*\(3, 4\)"),
        ({"kv_lens": [1, 4]}, ValueError, r"kv_lens\[1\] is 4"),
        ({"kv_lens": [1.5, 2]}, ValueError, "kv_lens .*f64"),
        ({"window": 3}, TypeError, r"window must be \(left, right\)"),
        ({"window": (1.5, 0)}, TypeError, r"window must be \(left, right\)"),
        ({"scale": "big"}, TypeError, "scale must be a number"),
        ({"q_offset": 2**70}, TypeError, "q_offset must be an integer of 64 bits"),
        ({"causal": np.ones((3, 3), bool)}, TypeError, "causal must be True or False"),
        ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
        ({"threads": 2**32}, TypeError, "threads must be"),
        ({"is_causal": True}, TypeError, "unexpected keyword argument 'is_causal'"),
        ({"statistics": True}, TypeError, "statistics must be a multihead.Probes"),
        ({"out": np.broadcast_to(X.copy(), X.shape)}, ValueError, "out is read-only"),
        ({"out": X.astype(X.dtype.newbyteorder())}, ValueError, "out must have native byte order"),
        ({"out": X.tolist()}, TypeError, "out must be a NumPy array"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(change, error, message):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(error, match=message):
        multihead.attention(**{"q": X, "k": X, "v": X, "out": out} | change)
    assert (out == 7).all()


def test_backward_refuses_dropout_without_its_seed():
    out, normalizer = multihead.attention(X, X, X, dropout=0.5, return_normalizer=True)
    with pytest.raises(ValueError, match="dropout needs a seed"):
        multihead.attention_backward(X, X, X, out, normalizer, out, dropout=0.5)


def test_calls_keep_no_references(normal):
    q, lengths, window = normal(2, 1, 3, 4), np.uint8([1, 2]), (777, 778)

    def count_after(calls):
        for _ in range(calls):
            multihead.attention(q, q, q, kv_lens=lengths, window=window, return_lse=True)
            with pytest.raises(ValueError):
                multihead.attention(q, q, q, kv_lens=lengths, mask=q)
        gc.collect()
        return sys.getallocatedblocks(), [*map(sys.getrefcount, (q, q.dtype, lengths, window[0]))]

    (blocks, references), (later_blocks, later_references) = count_after(10), count_after(1000)
    assert later_references == references
    assert later_blocks - blocks < 100


def test_other_threads_run_during_a_call(normal):
    q, out = normal(4, 2048, 64), np.zeros((4, 2048, 64), np.float32)
    options = {"out": out, "threads": 1}
    worker = threading.Thread(target=multihead.attention, args=(q, q, q), kwargs=options)
    seen_half_done = False
    worker.start()
    while worker.is_alive() and not seen_half_done:
        written = out[:, 0, 0] != 0
        seen_half_done = written.any() and not written.all()
    worker.join()
    assert seen_half_done


def test_many_threads_at_once(normal):
    inputs = [normal(2, 100 + i, 16) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, out in zip(inputs, pool.map(multihead.attention, *[inputs] * 3), strict=True):
            assert_array_equal(out, multihead.attention(x, x, x))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_result(normal):
    x = normal(4, 256, 32)
    expected = multihead.attention(x, x, x, threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(multihead.attention, (x, x, x), {"threads": 2})
        assert_array_equal(result.get(timeout=60), expected)


def test_settings(normal):
    default, x = multihead.get_num_threads(), normal(4, 200, 16)
    expected = multihead.attention(x, x, x)
    try:
        multihead.set_num_threads(3)
        multihead.release_memory()
        assert multihead.get_num_threads() == 3
        assert_allclose(multihead.attention(x, x, x), expected, rtol=0)
    finally:
        multihead.set_num_threads(None)
    assert multihead.get_num_threads() == default
    assert multihead.measure_peak("bfloat16") > 0
    with pytest.raises(ValueError, match="-1"):
        multihead.set_num_threads(-1)
    with pytest.raises((ValueError, NotImplementedError), match="portable"):
        multihead.set_isa("abacus")


def test_only_numpy_is_imported():
    folder = multihead.__path__[0] + "/.."
    code = "import sys, multihead; print({'torch', 'ml_dtypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True) == "set()\n"
