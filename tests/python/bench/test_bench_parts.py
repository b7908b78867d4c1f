"""The benchmark's arithmetic and checks. Nothing here depends on speed."""

from dataclasses import replace

import numpy as np
import pytest

import multihead
from multihead.bench.cases import Case, workloads
from multihead.bench.check import Checker
from multihead.bench.data import load_inputs, make_inputs, save, visible_pairs
from multihead.bench.race import Entry
from multihead.bench.report import render
from multihead.bench.results import Result, Run, goal
from multihead.bench.sweep import sweep

BY_NAME = {case.name: case for case in workloads()}


@pytest.mark.parametrize(
    ("name", "flops"),
    [
        ("bert-512", 4 * 2 * 768 * 512 * 512),
        ("gpt2", 4 * 768 * 1024 * 1025 // 2),
        ("window", 4 * 512 * (4096 * 256 - 256 * 255 // 2)),
        ("documents", 4 * 512 * 8 * 512 * 513 // 2),
        ("short-layer", 4 * 768 * 16 * 16 + 8 * 16 * 768 * 768),
        ("bert-layer", 4 * 768 * 128 * 637 + 4 * (8 * 128 + 637) * 768 * 768),
        ("layer-train", 3.5 * 4 * 4 * 512 * 256 * 257 / 2 + 3 * 8 * 4 * 256 * 512 * 512),
    ],
)
def test_only_visible_pairs_count_as_work(name, flops):
    assert BY_NAME[name].flops == pytest.approx(flops)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ("forward,1,1,1,2,5,8,dense-causal", ["11110", "11111"]),
        ("forward,1,1,1,4,4,8,window-2", ["1000", "1100", "0110", "0011"]),
        ("forward,1,1,1,5,5,8,documents-2", ["10000", "11000", "11100", "00010", "00011"]),
        ("forward,3,1,1,9,8,8,padding", ["11000000", "11111000", "11111111"]),
    ],
)
def test_masks(shape, rows):
    case = Case.parse(shape)
    visible = visible_pairs(case, case.positions).reshape(-1, case.kv_len)
    assert ["".join(str(int(key)) for key in row) for row in visible] == rows


def test_inputs_keep_their_layout_through_files(tmp_path):
    case = Case.parse("forward,2,4,2,5,7,3,bias,0,tokens-first")
    inputs = make_inputs(case)
    save(case, inputs, tmp_path, "in")
    loaded = load_inputs(case, tmp_path)
    assert loaded["k"].swapaxes(1, 2).flags.c_contiguous
    np.testing.assert_equal(loaded, inputs)


def test_the_sweep_is_seeded_and_covers_everything():
    cases = sweep(210, seed=1, threads=4)
    assert cases == sweep(210, seed=1, threads=4) != sweep(210, seed=2, threads=4)
    kinds = {"op": 5, "mask_kind": 10, "option": 4, "layout": 2, "dtype": 3, "threads": 2}
    assert {name: len({getattr(case, name) for case in cases}) for name in kinds} == kinds
    assert min(case.kv_len for case in cases) == 1
    assert max(case.kv_len for case in cases) > 15000
    assert min(case.head_dim for case in cases) == 8
    assert max(case.head_dim for case in cases) > 450
    assert all(Case.parse(case.shape).shape == case.shape for case in cases)


def test_the_check_finds_wrong_outputs():
    case = Case.parse("forward,3,4,2,70,70,16,causal")
    inputs = make_inputs(case)
    right = multihead.attention(**inputs, causal=True)
    checker = Checker(case, inputs)
    assert "relative error" in checker.fault({"out": multihead.attention(**inputs)})
    assert "relative error" in checker.fault({"out": right.astype(np.float16)})
    assert checker.fault({"out": right}) is None
    for value in 9, np.nan:
        outside_the_sample = right.copy()
        outside_the_sample[0, 0, 1, 0] = value
        assert "differs" in checker.fault({"out": outside_the_sample})


@pytest.mark.parametrize(("rate", "passes"), [(0, False), (0.1, True), (0.6, False)])
def test_the_check_finds_missing_dropout(rate, passes):
    case = Case.parse("backward,1,2,2,64,64,16,none,0.1")
    inputs = make_inputs(case)
    qkv, options = [inputs[name] for name in "qkv"], {"dropout": rate, "seed": 1}
    out, normalizer = multihead.attention(*qkv, return_normalizer=True, **options)
    d = multihead.attention_backward(*qkv, out, normalizer, inputs["d_out"], **options)
    outputs = {"out": out, "d_q": d.q, "d_k": d.k, "d_v": d.v}
    assert (Checker(case, inputs).fault(outputs) is None) == passes


def result_with_limit_of_one_second(*entries):
    case = replace(BY_NAME["vit"], dtype="bf16")
    return Result(case, list(entries), peak=case.flops, bandwidth=None)


def test_a_wrong_or_widened_peer_does_not_set_the_ratio():
    result = result_with_limit_of_one_second(
        Entry("pytorch", rounds=[7, 6]),
        Entry("onnxruntime", rounds=[1], fault="out is wrong"),
        Entry("openvino", rounds=[3], widened=True),
        Entry("numpy", rounds=[2]),
    )
    assert (result.ratio(), result.ratio(widened=True)) == (3, 1.5)

    versions = dict.fromkeys((entry.contender for entry in result.entries), "1")
    run = Run("A CPU", "avx2", versions, None, [result])
    assert Run.from_json(run.to_json()) == run
    text = " ".join(render(run).split())
    assert "| dense | 3.3 | 6.00 | 3.30 | missed: 3.00 |" in text
    assert "| vit | 2000 | 6000 | fault | (3000) | 3.00 | 50% FMA |" in text
    assert "ONNX Runtime: out is wrong" in text


def test_a_target_past_the_limit_becomes_a_share_of_the_limit():
    results = [result_with_limit_of_one_second(Entry("pytorch", rounds=[s])) for s in (1, 4)]
    assert goal(1.9, results) == 1.9
    assert goal(3, results) == pytest.approx(0.85 * 2)


def test_reading_bounds_a_step():
    case = BY_NAME["llama-step"]
    result = Result(case, [], peak=1e12, bandwidth=1e9)
    assert result.is_memory_bound
    assert result.limit == pytest.approx(2 * 8 * 4096 * 128 * 4 / 1e9)
