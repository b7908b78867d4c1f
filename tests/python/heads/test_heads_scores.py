"""Every score against its definition, worked out from the full float64 maps of eager attention."""

import copy
import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch

from multihead.heads import scan, score_tokens
from multihead.heads.probes import PASSAGE, agreement_sentences
from multihead.heads.treebank import read_treebank

MODELS = ["gpt2", "llama", "gemma2", "bert", "roberta", "albert"]


@torch.no_grad()
def full_maps(model, ids):
    """(all heads, queries, keys)"""
    maps = copy.deepcopy(model).double()(torch.tensor([ids]), output_attentions=True).attentions
    return torch.cat(maps, dim=1)[0].numpy()


def row_scores(row, i, ids, sinks):
    """What query i adds to each score. It adds nothing where the score does not apply."""
    visible = [j for j in range(len(ids)) if row[j] > 0]
    keys = {
        "previous": [j for j in visible if j == i - 1],
        "next": [j for j in visible if j == i + 1],
        "duplicate": [j for j in visible if j < i and ids[j] == ids[i]],
        "induction": [j for j in visible if 0 < j <= i and ids[j - 1] == ids[i]],
    }
    scores = {name: row[found].sum() for name, found in keys.items() if found}
    scores["distance"] = sum(row[j] * abs(i - j) for j in visible)
    if len(visible) > 1:
        entropy = -sum(row[j] * math.log(row[j]) for j in visible)
        scores["uniformity"] = entropy / math.log(len(visible))
    if 0 < len(seen := [j for j in visible if j in sinks]) < len(visible):
        scores |= {"sink": row[seen].sum(), "chance": len(seen) / len(visible)}
    return scores


def scores_by_definition(model, sequences, special_ids=()):
    rows = defaultdict(lambda: defaultdict(list))
    for ids in sequences:
        special = [i for i, id in enumerate(ids) if id in special_ids]
        for head, weights in enumerate(full_maps(model, ids)):
            for i in set(range(len(ids))) - set(special):
                for name, value in row_scores(weights[i], i, ids, special or [0]).items():
                    rows[name][head].append(value)
    means = {
        name: np.array([np.mean(by_head[head] or np.nan) for head in range(8)])
        for name, by_head in rows.items()
    }
    chance = means.pop("chance")
    return {"next": np.full(8, np.nan)} | means | {"sink": (means["sink"] - chance) / (1 - chance)}


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.float64, 1e-6)])
def test_token_scores(tiny, model_type, dtype, error):
    # Llama's eager softmax is float32 in any model, which sets the float64 bound.
    model, _ = tiny(model_type, max_position_embeddings=256)
    ids = np.random.default_rng(0).integers(3, 40, (2, 131))
    expected = scores_by_definition(model, ids.tolist())
    found = score_tokens(model.to(dtype), ids)
    assert found.keys() == expected.keys()
    for name, grid in found.items():
        np.testing.assert_allclose(grid, expected[name].reshape(2, 4), error, error, err_msg=name)


@pytest.mark.parametrize(("model_type", "room"), [("gpt2", 64), ("bert", 62), ("roberta", 60)])
def test_a_long_text_is_read_in_full(tiny, model_type, room):
    model, tokenizer = tiny(model_type)
    report = scan(model, tokenizer, text=PASSAGE, draw=False)

    ids = tokenizer(PASSAGE, add_special_tokens=False)["input_ids"]
    windows = [ids[first : first + room] for first in range(0, len(ids), room)]
    assert len(windows) > 2
    assert f"{len(ids)} tokens, all read, in {len(windows)} windows" in str(report)
    if not report.causal:
        windows = [[0, *window, 1] for window in windows]
    for name, expected in scores_by_definition(model, windows, special_ids=(0, 1)).items():
        found = np.array([head.scores[name] for head in report.heads], float)
        np.testing.assert_allclose(found, expected, 2e-5, 2e-5, err_msg=name)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
def test_patterns_hold_the_strongest_keys(tiny, model_type):
    model, tokenizer = tiny(model_type)
    text = "The café is quiet, 你好 🙂"
    pattern = scan(model, tokenizer, text=text).patterns[0]
    assert "".join(p for p, s in zip(pattern.pieces, pattern.special, strict=True) if not s) == text
    maps = full_maps(model, tokenizer(text)["input_ids"])
    np.testing.assert_allclose(pattern.weights, -np.sort(-maps), atol=2e-5)
    at_keys = np.where(pattern.keys < 0, 0, np.take_along_axis(maps, pattern.keys, -1))
    np.testing.assert_allclose(pattern.weights, at_keys, atol=2e-5)


def test_a_uniform_head_is_uniform_and_no_sink(tiny):
    model, tokenizer = tiny("llama")
    model.model.layers[1].self_attn.q_proj.weight.data[8:16] = 0
    report = scan(model, tokenizer, draw=False)
    assert [head.name for head in report.heads if head.labels] == ["1.1"]
    assert report["1.1"].labels == ["uniform"]
    assert report["1.1"].scores["uniformity"] == pytest.approx(1, abs=1e-5)
    assert report["1.1"].scores["sink"] == pytest.approx(0, abs=1e-5)
    # 32 random tokens fit twice, and query i of the second copy gives each key 1 / (i + 1).
    by_chance = np.mean([1 / (i + 1) for i in range(32, 64)])
    assert report["1.1"].scores["induction"] == pytest.approx(by_chance, abs=1e-6)
    assert scan(model, tokenizer, text="the the the", draw=False)["1.1"].labels == []


def arcs_by_definition(model, tokenizer, sentences, causal):
    """For each relation, whether each head found each arc, and the arcs' offsets."""
    found, offsets = defaultdict(list), defaultdict(Counter)
    for words, arcs in sentences:
        ids, pieces = [0], []
        for number, word in enumerate(words):
            word_ids = tokenizer(" " * bool(number) + word, add_special_tokens=False)["input_ids"]
            pieces.append(range(len(ids), len(ids) + len(word_ids)))
            ids += word_ids
        maps = full_maps(model, ids if causal else [*ids, 1])
        for relation, *pair in arcs:
            query, key = sorted(pair, reverse=True) if causal else pair
            row = maps[:, pieces[query]].mean(1)
            by_word = np.stack([row[:, span].sum(1) for span in pieces], 1)
            by_word[:, query] = -1
            found[relation].append(by_word.argmax(1) == key)
            offsets[relation][key - query] += 1
    return {relation: np.mean(hits, 0) for relation, hits in found.items()}, offsets


@pytest.mark.parametrize("model_type", ["llama", "bert"])
@pytest.mark.parametrize("generated", [False, True])
def test_relations(tiny, treebank, model_type, generated):
    model, tokenizer = tiny(model_type)
    report = scan(model, tokenizer, conllu=None if generated else treebank, draw=False)
    sentences = agreement_sentences() if generated else read_treebank(treebank)
    accuracies, offsets = arcs_by_definition(model, tokenizer, sentences, model_type == "llama")

    assert {relation.name for relation in report.relations} == accuracies.keys()
    for relation in report.relations:
        name, expected = relation.name, accuracies[relation.name]
        assert [(h.relations | h.scores)[name] for h in report.heads] == pytest.approx(expected)
        assert relation.head == report.heads[expected.argmax()].name == report.ranked(name)[0].name
        assert relation.baseline == max(offsets[name].values()) / offsets[name].total()
    if generated:
        assert report.relations[0].baseline <= 0.25


def test_treebank_arcs(treebank):
    first, second, _ = read_treebank(treebank)
    assert first.words == ["The", "lighthouse", "keepers", "do", "n't", "climb", "stairs", "."]
    assert {("nsubj", 2, 5), ("subject_verb", 2, 5), ("obj", 6, 5)} < set(first.arcs)
    assert second.arcs == [("det", 0, 1), ("nsubj", 1, 3), ("cop", 2, 3)]


def test_heads_are_picked_on_one_treebank_and_scored_on_the_other(tiny, treebank, tmp_path):
    model, tokenizer = tiny("bert")
    dev, test = tmp_path / "dev.conllu", tmp_path / "test.conllu"
    for path, part in zip((dev, test), treebank.read_text("utf-8").split("\n\n", 1), strict=True):
        path.write_text(part, "utf-8")
    picked, scored = (scan(model, tokenizer, conllu=path, draw=False) for path in (dev, test))
    report = scan(model, tokenizer, conllu=dev, held_out=test, draw=False)
    assert [head.scores for head in report.heads] == [head.scores for head in scored.heads]
    for relation in report.relations:
        assert relation.head == picked.ranked(relation.name)[0].name
        head = scored[relation.head]
        assert relation.accuracy == (head.relations | head.scores)[relation.name]
    det = next(relation for relation in report.relations if relation.name == "det")
    assert (det.pairs, det.offset, det.baseline) == (2, 2, 0)


@torch.no_grad()
def loss_by_transformers(model, ids, masked):
    if not masked:
        return model(ids, labels=ids).loss.item()
    total, positions = 0, torch.arange(ids.shape[1])
    for phase in range(7):
        chosen = (positions % 7 == phase) & (ids > 1)
        loss = model(ids.masked_fill(chosen, 2), labels=ids.masked_fill(~chosen, -100)).loss
        total += loss.item() * chosen.sum().item()
    return total / (ids.shape[1] - 2)


@pytest.mark.parametrize(
    ("model_type", "output"),
    [
        ("llama", "model.layers.{}.self_attn.o_proj"),
        ("bert", "bert.encoder.layer.{}.attention.output.dense"),
    ],
)
def test_ablation_equals_zeroing_the_heads_output_weights(tiny, model_type, output):
    model, tokenizer = tiny(model_type)
    text = PASSAGE[:80]
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    trials = scan(model, tokenizer, text=text, ablate=["0.1", "0.1,1.3"], draw=False).ablations

    whole = loss_by_transformers(model, ids, model_type == "bert")
    for trial, (layer, head) in zip(trials, [(0, 1), (1, 3)], strict=True):
        model.get_submodule(output.format(layer)).weight.data[:, 8 * head : 8 * head + 8] = 0
        ablated = loss_by_transformers(model, ids, model_type == "bert")
        assert abs(ablated - whole) > 1e-3
        assert (trial.loss, trial.ablated_loss) == pytest.approx((whole, ablated), abs=2e-5)
        assert trial.change == pytest.approx(ablated - whole, abs=2e-5)


def test_the_model_is_given_back_as_it_was(tiny):
    model, tokenizer = tiny("gpt2")
    expected = scan(model, tokenizer, draw=False)
    model.train().transformer.h[0].eval()
    assert scan(model, tokenizer, draw=False) == expected
    with pytest.raises(ValueError, match=r"no head 0\.4"):
        scan(model, tokenizer, ablate="0.4")
    assert model.config._attn_implementation == "eager"
    assert not any("forward" in vars(module) for module in model.modules())
    assert [block.training for block in model.transformer.h] == [False, True]


def test_bad_arguments(tiny):
    model, tokenizer = tiny("gpt2")
    with pytest.raises(ValueError, match="65 tokens exceed"):
        score_tokens(model, [5] * 65)
    with pytest.raises(ValueError, match="450 embeddings"):
        score_tokens(model, [5, 450])
    with pytest.raises(ValueError, match="tokenizer"):
        scan(model)
    with pytest.raises(ValueError, match="no loss"):
        scan(model.transformer, tokenizer, ablate="0.0")
    with pytest.raises(TypeError, match="string"):
        scan(model, tokenizer, ablate=[1.10])
