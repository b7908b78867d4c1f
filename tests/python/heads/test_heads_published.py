"""Trained models show the heads that others have published."""

import json
import os
from pathlib import Path

import pytest

from multihead.cli import main
from multihead.heads import scan

pytestmark = pytest.mark.models

# From the notebooks of TransformerLens.
GPT2_HEADS = {
    "previous": {"4.11": 0.99, "3.7": 0.53, "6.8": 0.50, "2.2": 0.48},
    "duplicate": {"0.5": 0.70, "3.0": 0.68},
    "induction": {"5.1": 0.93, "6.9": 0.93, "5.5": 0.93, "7.10": 0.90, "7.2": 0.85},
}


def test_gpt2(capsys):
    assert main(["heads", "--json", "--ablate", ",".join(GPT2_HEADS["induction"])]) == 0
    found = json.loads(capsys.readouterr().out)
    heads = {f"{head['layer']}.{head['head']}": head for head in found["heads"]}
    for score, published in GPT2_HEADS.items():
        ranked = sorted(heads, key=lambda name: -heads[name]["scores"][score])
        assert set(ranked[: len(published)]) == published.keys()
        for name, value in published.items():
            assert heads[name]["scores"][score] == pytest.approx(value, abs=0.05)
            assert score in heads[name]["labels"]
    assert heads[ranked[5]]["scores"]["induction"] == pytest.approx(0.48, abs=0.05)
    on_repeats = found["ablations"][0]
    assert on_repeats["ablated_loss"] > 2 * on_repeats["loss"]


def test_bert_on_a_treebank(tmp_path):
    treebank = Path(os.environ.get("MULTIHEAD_DATA", ""), "ud-english-ewt/en_ewt-ud-dev.conllu")
    if not treebank.exists():
        pytest.skip("MULTIHEAD_DATA does not hold the English Web Treebank")
    sample = tmp_path / "sample.conllu"
    sample.write_text("\n\n".join(treebank.read_text("utf-8").split("\n\n")[::12]), "utf-8")
    report = scan("google-bert/bert-base-uncased", conllu=sample, draw=False)
    # The heads of Clark et al. 2019, found there on another corpus.
    for relation, head in {"nsubj": "7.1", "obj": "7.9", "det": "7.10"}.items():
        assert report[head] in report.ranked(relation)[:3]


def test_grouped_heads():
    report = scan("HuggingFaceTB/SmolLM2-135M-Instruct", draw=False)
    assert len(report.heads) == 30 * 9
    assert report.ranked("previous")[0].scores["previous"] > 0.6
    assert report.ranked("induction")[0].scores["induction"] > 0.6
