"""multihead.distributed on 2, 3 and 4 ranks against one process.

The ranks share a seed, so each can make the whole problem and check its own part of the result.
"""

import copy
import os
import re
import socket
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile
from torch.testing import assert_close

import multihead
import multihead.distributed
from multihead.distributed import HeadParallelAttention, ring_attention
from multihead.torch import MultiHeadAttention, attention
from ranks import HANG_SECONDS, LOOPBACK, check_on_ranks, run_ranks

pytestmark = pytest.mark.distributed

EXACT = {"atol": 1e-11, "rtol": 1e-11}
UNEVEN = [70, 0, 131, 1]  # tokens on each rank


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=torch.float64).to(dtype).requires_grad_()


def with_gradients(function, q, k, v, grad_out, **options):
    out = function(q, k, v, **options)
    return out, *torch.autograd.grad(out, (q, k, v), grad_out)


def slice_of(lengths, rank):
    return slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))


def problem(queries, keys, dtype=torch.float64):
    """q, k, v and grad_out, with grouped heads and a value dim of its own."""
    shapes = [(4, queries, 8), (2, keys, 8), (2, keys, 5), (4, queries, 5)]
    return [randn(2, *shape, dtype=dtype) for shape in shapes]


def own_rows(tensors, *tokens):
    return [x[:, :, rows] for x, rows in zip(tensors, tokens, strict=True)]


def ring_equals_one_process(rank, ranks):
    def check(whole, queries, keys, striped=False, **options):
        local = own_rows(whole, queries, keys, keys, queries)
        found = with_gradients(ring_attention, *local, striped=striped, **options)
        expected = with_gradients(attention, *whole, **options, q_offset=0)
        assert_close(list(found), own_rows(expected, queries, queries, keys, keys), **EXACT)

    for lengths in ([64] * ranks, UNEVEN[:ranks], UNEVEN[::-1][:ranks], [0] * ranks):
        total, tokens = sum(lengths), slice_of(lengths, rank)
        for causal in (False, True):
            whole, stripe = problem(total, total), slice(rank, None, ranks)
            options = {"kv_lens": [total // 3, 0], "scale": 0.9, "softcap": 2.0}
            check(whole, tokens, tokens, causal=causal)
            check(whole, tokens, tokens, causal=causal, **options)
            check(whole, stripe, stripe, striped=True, causal=causal, **options)

    cross = problem(3 * ranks, sum(UNEVEN[:ranks]))
    check(cross, slice_of([3] * ranks, rank), slice_of(UNEVEN, rank))


def ring_is_as_precise_as_one_process(rank, ranks):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        whole, tokens = problem(50 * ranks, 50 * ranks, dtype), [slice_of([50] * ranks, rank)] * 4
        exact = with_gradients(attention, *(x.double() for x in whole), causal=True)
        single = with_gradients(attention, *whole, causal=True)
        found = with_gradients(ring_attention, *own_rows(whole, *tokens), causal=True)
        rows = zip(found, own_rows(single, *tokens), own_rows(exact, *tokens), strict=True)
        for ours, one, truth in rows:
            assert ours.dtype == dtype
            assert (ours - truth).norm() <= 1.5 * (one - truth).norm()
    with torch.autocast("cpu", torch.bfloat16):
        assert ring_attention(*problem(4, 4, torch.float32)[:3]).dtype == torch.bfloat16


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("check", [ring_equals_one_process, ring_is_as_precise_as_one_process])
def test_ring(check, ranks):
    check_on_ranks(ranks, check)


def ring_dropout(rank, ranks):
    # With q = 0 and one-hot values, the output is this rank's rows of the weights.
    q, k = torch.zeros(1, 40, 4), torch.ones(1, 40, 4)
    v = torch.eye(40 * ranks)[None, 40 * rank : 40 * (rank + 1)].requires_grad_()
    weights = ring_attention(q, k, v, dropout=0.25)
    (grad_v,) = torch.autograd.grad(weights, v, torch.ones_like(weights))
    column_sums = weights.detach().sum(dim=(0, 1))
    dist.all_reduce(column_sums)
    assert_close(grad_v[0, :, 0], column_sums[40 * rank : 40 * (rank + 1)])
    return [tuple(block.flatten().tolist()) for block in (weights == 0).split(40, dim=-1)]


def test_ring_dropout_differs_for_each_pair_of_ranks_and_reaches_backward():
    blocks = [block for rows in run_ranks(2, ring_dropout) for block in rows]
    assert len(set(blocks)) == 4
    assert all(0.2 < sum(block) / len(block) < 0.3 for block in blocks)


def ring_costs(rank, ranks):
    """The most bytes in this rank's tensors at once, and the query-key pairs of each step."""
    pairs, forward = [], multihead.torch.attention_forward

    def counting(q, k, v, **options):
        visible = torch.arange(q.shape[-2]) + 1 + options.get("q_offset", 0)
        pairs.append(int(visible.clamp(max=k.shape[-2]).sum()))
        return forward(q, k, v, **options)

    multihead.distributed._ring.attention_forward = counting
    local = [randn(1, 2, 1024 // ranks, 32) for _ in range(4)]
    with profile(profile_memory=True) as run:
        with_gradients(ring_attention, *local, causal=True)
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
    return int(changes.cumsum(0).max()), [count for count in pairs if count]


def test_ring_divides_memory_and_causal_work():
    (peaks_of_two, _), (peaks, steps) = (
        zip(*run_ranks(n, ring_costs), strict=True) for n in (2, 4)
    )
    assert 0 < max(peaks) < 0.65 * max(peaks_of_two)
    pairs = torch.tensor(steps)
    assert pairs.sum() == 1024 * 1025 // 2
    assert pairs.max() < 1.01 * pairs.min()


def layer_equals_one_process(rank, ranks):
    rotary = {"rotary_frequencies": multihead.rotary_frequencies(4), "head_dim": 6}
    for heads, settings, cross in [
        (4, {}, False),
        (10, {"n_kv_heads": 5, "bias": True, **rotary}, False),
        (6, {"n_kv_heads": 2, "bias": True, "head_dim": 3, "kdim": 7}, True),
        (5, {"n_kv_heads": 1, "bias": ["W_v", "W_o"]}, False),
    ]:
        whole = MultiHeadAttention(20, heads, dtype=torch.float64, **settings)
        split = HeadParallelAttention(20, heads, dtype=torch.float64, **settings)
        split.load_state_dict(whole.state_dict())
        assert_close(split.state_dict(), whole.state_dict(), atol=0, rtol=0)
        assert split.local.W_q.weight.shape[0] < whole.W_q.weight.shape[0]

        inputs = {"x": randn(2, 9, 20), "sinks": randn(heads)}
        inputs["mask"] = randn(2, 1, 1, 11) if cross else randn(heads, 9, 9)
        inputs |= {"key_input": randn(2, 11, 7)} if cross else {}
        grad_y, results = randn(2, 9, 20), []
        for layer in (whole, split):
            y = layer(**inputs, causal=True, alibi=[0.1 * head for head in range(heads)])
            tensors = [*inputs.values(), *layer.parameters()]
            gradients = torch.autograd.grad(y, tensors, grad_y)
            with torch.no_grad():  # a step of descent shows the weights' gradients
                for parameter, gradient in zip(
                    layer.parameters(), gradients[len(inputs) :], strict=True
                ):
                    parameter -= gradient
                results.append((y, gradients[: len(inputs)], layer.state_dict(), layer(**inputs)))
        assert_close(*results, atol=1e-9, rtol=1e-9)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_layer(ranks):
    check_on_ranks(ranks, layer_equals_one_process)


def layer_in_a_model(rank, ranks):
    torch.manual_seed(rank)
    settings = {"n_kv_heads": 1, "bias": True}
    model = torch.nn.Sequential(HeadParallelAttention(16, 4, **settings, dropout=0.5)).eval()
    plain = torch.nn.Sequential(MultiHeadAttention(16, 4, **settings))
    state = copy.deepcopy(model).state_dict()
    plain.load_state_dict(state)
    assert len(state["0.W_q.weight"].unique(dim=0)) == 16  # no two ranks start alike
    assert 0.2 < state["0.W_o.weight"].abs().max() <= 0.25

    torch.manual_seed(0)
    x = torch.randn(2, 5, 16)
    assert_close(model(x), plain(x))
    with torch.no_grad():
        cache = multihead.KVCache(2, len(model[0].kv_heads), 4, capacity=8)
        steps = [model[0](part, causal=True, cache=cache) for part in x.split([4, 1], dim=1)]
        assert_close(torch.cat(steps, dim=1), plain[0](x, causal=True))

    seeds = []
    model[0].local.register_forward_pre_hook(
        lambda *call: seeds.append(call[2]["seed"]), with_kwargs=True
    )
    assert not torch.allclose(model.train()(x), plain(x))

    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.W_q\.weight"):
        model.load_state_dict(state | {"0.W_q.weight": torch.zeros(32, 16)})
    del state["0.W_o.bias"]
    assert model.load_state_dict(state, strict=False) == (["0.W_o.bias"], [])
    return seeds[0]


def test_layer_starts_saves_steps_and_drops_like_a_whole_one():
    seeds = run_ranks(3, layer_in_a_model)
    assert len(set(seeds)) == 3
    assert "died" not in seeds


def in_a_subgroup(rank, ranks):
    group = dist.new_group([1, 2])
    whole, x = problem(10, 10), torch.randn(3, 8)
    if rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            ring_attention(*whole[:3], group=group)
        return
    tokens = [slice_of([7, 3], rank - 1)] * 4
    found = with_gradients(ring_attention, *own_rows(whole, *tokens), group=group, causal=True)
    assert_close(list(found), own_rows(with_gradients(attention, *whole, causal=True), *tokens))
    split, plain = HeadParallelAttention(8, 2, group=group), MultiHeadAttention(8, 2)
    plain.load_state_dict(split.state_dict())
    assert_close(split(x), plain(x))


def test_the_callers_group_is_used():
    check_on_ranks(3, in_a_subgroup)


def disagreements(rank, ranks):
    odd = rank == ranks - 1
    x = torch.ones(2, 6, 4)
    layer = HeadParallelAttention(4, 4)

    def ring(odd_one=x, **options):
        return ring_attention(*[odd_one if odd else x] * 3, **options)

    for message, call in [
        (r"disagree on q.*\(2, length, 4\).*\(4, length, 2\)", lambda: ring(x.view(4, 6, 2))),
        ("disagree on q.*float32.*float64", lambda: ring(x.double())),
        ("disagree on causal", lambda: ring(causal=odd)),
        ("disagree on scale", lambda: ring(scale=1.0 + odd)),
        ("disagree on kv_lens", lambda: ring(kv_lens=3 + odd)),
        ("disagree on requires_grad", lambda: ring(x.clone().requires_grad_())),
        ("`striped` tokens", lambda: ring(x[:, :2], striped=True)),
        ("6 keys but 5 values", lambda: ring_attention(x, x, x[:, odd:])),
        ("5 queries and 6 keys", lambda: ring_attention(x[:, odd:], x, x, causal=True)),
        ("length axis", lambda: ring_attention(x[0, 0], x, x)),
        ("dim", lambda: ring_attention(x, x[..., :3], x)),
        ("disagree on the call", lambda: layer.state_dict() if odd else ring()),
        ("disagree on x", lambda: layer(x.view(3, 4, 4) if odd else x)),
        ("disagree on mask", lambda: layer(x, torch.ones(6, 6) if odd else None)),
        ("mask has 2 heads", lambda: layer(x, torch.ones(2, 6, 6))),
        ("disagree on the layer", lambda: HeadParallelAttention(24, 8 if odd else 4)),
        ("no head", lambda: HeadParallelAttention(4, 1)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="return_weights"):
        layer(x, return_weights=True)
    assert_close(ring(), x)  # the group is still in step


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_disagreement_is_an_error_on_every_rank(ranks):
    check_on_ranks(ranks, disagreements)


def one_rank_fails(rank, ranks, step, dies):
    x = randn(2, 8, 6)
    HeadParallelAttention(6, 3, dtype=x.dtype)(x).sum().backward()  # all ranks are warm, and here
    group = dist.new_group(timeout=timedelta(seconds=HANG_SECONDS / 4 if dies else 3))
    layer = HeadParallelAttention(6, 3, group=group, dtype=x.dtype)

    def fail(*arguments, **options):
        if dies:
            os._exit(1)
        raise InterruptedError  # and then stays alive, and silent

    if rank == 1 and step == "layer":
        layer.local.forward = fail
    elif rank == 1:
        setattr(multihead.distributed._ring, step, fail)
    start = time.monotonic()
    with pytest.raises(InterruptedError if rank == 1 else RuntimeError):
        y = layer(x) if step == "layer" else ring_attention(x, x, x, group=group, causal=True)
        y.sum().backward()
    return time.monotonic() - start < HANG_SECONDS / 3


@pytest.mark.parametrize(
    ("step", "dies"),
    [
        ("merge", True),
        ("attention_backward", True),
        ("layer", True),
        ("merge", False),
        ("layer", False),
    ],
)
def test_a_lost_rank_is_an_error_on_the_others(step, dies):
    assert run_ranks(3, one_rank_fails, step, dies) == [True, "died" if dies else True, True]


RUN_AND_LIST_THREADS = """
import pathlib, runpy, sys
runpy.run_path(sys.argv[1], run_name="__main__")
print([name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")])
"""


def test_the_example_learns_under_torchrun_and_leaves_no_thread(tmp_path):
    root = Path(__file__).parents[2]
    (tmp_path / "run.py").write_text(RUN_AND_LIST_THREADS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port)]
    package_folder = str(Path(multihead.__file__).parents[1])
    result = subprocess.run(
        [*command, tmp_path / "run.py", root / "examples/ring_training.py"],
        env=os.environ | LOOPBACK | {"PYTHONPATH": package_folder},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    first, *_, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert first > 2
    assert last < 0.05
    assert "gloo" not in result.stdout
