"""The two functions that are registered with transformers, called directly."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close
from transformers import AttentionInterface, masking_utils
from transformers.models.inkling2.modeling_inkling2 import Inkling2SlidingAttention
from transformers.models.llama.modeling_llama import LlamaAttention

from multihead.transformers import attention_forward, make_mask


def bare(module_class=torch.nn.Module, is_causal=True):
    module = module_class.__new__(module_class)
    torch.nn.Module.__init__(module)
    module.is_causal = is_causal
    return module


def mean_key_seen(queries, keys, mask=None, module=None, **arguments):
    """With q = 0 and row j of v equal to j, each query gets the mean index of the keys it sees."""
    q, k = torch.zeros(1, 1, queries, 4), torch.ones(1, 1, keys, 4)
    v = torch.arange(float(keys)).view(1, 1, keys, 1)
    out, _ = attention_forward(module or bare(), q, k, v, mask, **arguments)
    return pytest.approx(out.flatten().tolist())


def test_both_functions_are_registered():
    assert AttentionInterface()["multihead"] is attention_forward
    assert masking_utils.AttentionMaskInterface()["multihead"] is make_mask


def test_no_mask_means_what_it_does_for_sdpa():
    assert mean_key_seen(2, 5) == [0, 0.5]
    assert mean_key_seen(1, 5) == [2]
    assert mean_key_seen(2, 5, is_causal=False) == [2, 2]
    assert mean_key_seen(2, 5, module=bare(is_causal=False)) == [2, 2]


def test_sliding_window_counts_the_query_itself():
    expected = [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]
    mask = make_mask(1, 8, 8, mask_function=masking_utils.sliding_window_causal_mask_function(4))
    assert mean_key_seen(8, 8, sliding_window=4) == expected
    assert mean_key_seen(8, 8, mask, sliding_window=4) == expected
    assert mean_key_seen(1, 8, sliding_window=4) == [5.5]
    assert mean_key_seen(4, 4, sliding_window=2, is_causal=False) == [0.5, 1, 2, 2.5]


def test_a_callers_mask_decides_alone():
    mask = torch.tensor([[False, True, True], [True, False, True]])[None, None]
    assert mean_key_seen(2, 3, mask) == [1.5, 1]
    assert mean_key_seen(2, 3, torch.where(mask, 0, -1e30)) == [1.5, 1]


def test_a_write_to_the_mask_counts():
    mask = make_mask(1, 3, 3)
    mask[..., :2, :2] = 0
    assert mean_key_seen(3, 3, mask) == [0.5, 0.5, 1]


def test_the_mask_converts_like_a_tensor():
    expected = [[[[0, torch.finfo(torch.float32).min], [0, 0]]]]
    assert make_mask(1, 2, 2).tolist() == expected
    assert make_mask(1, 2, 2).numpy().tolist() == expected
    assert copy.deepcopy(make_mask(1, 2, 2)).tolist() == expected


def test_dropout_is_for_training_only():
    assert mean_key_seen(1, 5, dropout=1.0) == [0]
    assert mean_key_seen(1, 5, module=bare().eval(), dropout=1.0) == [2]


def test_one_set_of_queries_serves_a_batch():
    q, k, v = torch.randn(1, 2, 3, 4), torch.randn(5, 2, 6, 4), torch.randn(5, 2, 6, 4)
    out, _ = attention_forward(bare(is_causal=False), q, k, v, None)
    assert_close(out.transpose(1, 2), (q @ k.mT / 2).softmax(-1) @ v)


@pytest.mark.parametrize(
    "function",
    [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_causal_mask_function(1),
        masking_utils.sliding_window_causal_mask_function(3),
        masking_utils.sliding_window_bidirectional_mask_function(2),
        masking_utils.chunked_causal_mask_function(3, torch.zeros(1, dtype=torch.long)),
        masking_utils.and_masks(masking_utils.causal_mask_function, lambda b, h, i, j: j != 1),
    ],
)
def test_the_mask_is_eagers_whether_it_is_built_or_not(function):
    paddings = [None, torch.tensor([[1, 1, 1, 1, 0, 1, 1, 1]]).bool()]
    offsets = [(0, 0), (4, 0), (4, 2), (torch.tensor(2), 0), (torch.tensor(5), 1)]
    for queries, padding, (q_offset, kv_offset) in itertools.product([1, 3], paddings, offsets):
        arguments = (1, queries, 7, q_offset, kv_offset, function, padding)
        eager = masking_utils.eager_mask(*arguments)
        seen = (eager == 0)[0, 0].float()
        expected = (seen @ torch.arange(7.0) / seen.sum(1).clamp(min=1)).tolist()

        mask = make_mask(*arguments)
        assert mean_key_seen(queries, 7, mask) == expected
        assert torch.equal(mask, eager)


@pytest.mark.parametrize(
    ("module_class", "name"),
    [
        (LlamaAttention, "head_mask"),
        (LlamaAttention, "block_indices"),
        (torch.nn.Module, "temperature"),  # no eager attention says that it does not matter
        (Inkling2SlidingAttention, "sinks"),  # its eager attention reads them, one for each token
    ],
)
def test_an_argument_without_counterpart_is_refused_by_name(module_class, name):
    with pytest.raises(NotImplementedError, match=f"`{name}`"):
        mean_key_seen(1, 5, module=bare(module_class), **{name: torch.ones(1)})
    assert mean_key_seen(1, 5, module=bare(module_class), **{name: None}) == [2]


def test_a_keyword_that_eager_attention_ignores_is_ignored():
    assert mean_key_seen(1, 5, module=bare(LlamaAttention), token_type_ids=torch.ones(1)) == [2]


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="sliding_window"):
        mean_key_seen(2, 2, sliding_window=0)
    with pytest.raises(ValueError, match="cu_seq_lens_k"):
        mean_key_seen(2, 2, cu_seq_lens_q=torch.tensor([0, 2]))
