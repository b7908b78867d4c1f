"""`multihead heads`: its options, its outputs, and what it refuses."""

import json
import os
from pathlib import Path

import pytest
import transformers
from PIL import Image

from multihead.cli import main
from multihead.heads import scan

TEXT = "The café is quiet.\nThe café is quiet, they say.\n"


@pytest.fixture(autouse=True)
def saved_model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in tiny("gpt2"):
        part.save_pretrained("model")


@pytest.fixture
def scores(capsys):
    def run(*words):
        assert main(["heads", "model", "--json", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


@pytest.fixture
def error(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["heads", "--html", "report.html", *map(str, words)]) == 1
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1), err
        assert not Path("report.html").exists()
        return err

    return run


def test_json_is_the_python_result(scores):
    found = scores("--ablate", "1.2")
    assert found == scan("model", ablate="1.2").to_dict()
    assert [(h["layer"], h["head"]) for h in found["heads"]] == [divmod(i, 4) for i in range(8)]
    for head in found["heads"]:
        assert isinstance(head["labels"], list)
        for name in ("previous", "duplicate", "induction", "uniformity", "subject_verb"):
            assert 0 <= head["scores"][name] <= 1
        assert head["scores"]["next"] is None


def test_summary_page_and_picture(capsys, tmp_path, treebank):
    words = ["--conllu", treebank, "--ablate", "0.0,1.1", "--html", "r.html", "--png", "r.png"]
    assert main(["heads", str(tmp_path / "model"), *map(str, words)]) == 0
    out, err = capsys.readouterr()
    for shown in ("model: 8 heads in 2 layers", "induction:", "best fixed offset", "nsubj"):
        assert shown in out
    assert "without 0.0, 1.1: loss" in out
    assert "sentences:" in err
    assert str(tmp_path) not in Path("r.html").read_text("utf-8")
    with Image.open("r.png") as picture:
        assert picture.format == "PNG"
        assert len(picture.getcolors(1 << 24)) > 100
    assert sorted(os.listdir()) == ["model", "r.html", "r.png", "small.conllu"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_from_any_editor(scores, treebank, encoding, newline):
    expected = scores("--text", TEXT, "--conllu", treebank)
    Path("text.txt").write_text(f"{TEXT} \n\n", encoding, newline=newline)
    Path("saved.conllu").write_text(treebank.read_text("utf-8").strip(), encoding, newline=newline)
    assert scores("--file", "text.txt", "--conllu", "saved.conllu")["heads"] == expected["heads"]


def test_every_text_counts(scores):
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "same.txt").write_text("x")
    found = scores("--text", "x", "--text", "x", "--file", "a/same.txt", "--file", "b/same.txt")
    assert found["sources"]["sink"] == "4 texts, 4 tokens"
    assert found["heads"][0]["scores"]["previous"] is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("latin-1"), "UTF-8"),
        (TEXT.encode("utf-16"), "UTF-8"),
        ("plain".encode("utf-16-le"), "UTF-16"),
        (b"", "empty"),
        (b" \n", "empty"),
    ],
)
def test_unreadable_text(error, content, cause):
    Path("text.txt").write_bytes(content)
    line = error("model", "--file", "text.txt")
    assert "text.txt" in line
    assert cause in line


def test_a_web_page_is_a_text_too(scores):
    Path("page.html").write_text("<!doctype html><p>The ship</p>")
    assert scores("--file", "page.html")["sources"]["sink"].startswith("page.html")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace("\n\n", "\n"), "word 9 has the id 1"),
        (lambda text: text.replace("\t4\tcop", "\t9\tcop"), "sentence 2"),
        (lambda text: text.replace("\t4\tcop", "\t_\tcop"), "head of word 3 is missing"),
        (lambda text: text[: text.index("ADJ")], "word 4 has only"),
        (lambda text: text.replace("\t", ","), "not CoNLL-U"),
        (lambda text: "# only a comment\n", "no dependency arcs"),
        (lambda text: text.replace("rocks", "é" * 40), "past the limit of 64"),
    ],
)
def test_broken_treebank(error, treebank, change, cause):
    treebank.write_text(change(treebank.read_text("utf-8")), "utf-8")
    line = error("model", "--conllu", treebank)
    assert treebank.name in line
    assert cause in line


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--ablate", "5"], "LAYER.HEAD"),
        (["--ablate", "2.0"], "no head 2.0"),
        (["--window", 65], "context of 64"),
        (["--window", 0], "too short"),
        (["--text", ""], "empty"),
        (["--text", "caf\udce9"], "Unicode"),
        (["--file", "absent.txt"], "absent.txt"),
        (["--held-out", "model/config.json"], "pick the heads"),
        (["--png", "report.html"], "twice"),
    ],
)
def test_bad_options(error, words, cause):
    assert cause in error("model", *words)


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [("t5", "encoder-decoder"), ("vit", "not a text model"), ("mpnet", "attention interface")],
)
def test_unsupported_models_are_refused_before_their_weights_are_needed(error, model_type, cause):
    transformers.AutoConfig.for_model(model_type).save_pretrained("other")
    assert cause in error("other")


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}


@pytest.mark.parametrize(
    ("model_type", "fields", "cause"),
    [
        ("mamba", TINY, "no layer that uses"),
        ("diffllama", TINY, "more than once"),
        ("clip", {"text_config": TINY, "vision_config": TINY}, "cannot be run on text"),
    ],
)
def test_models_that_prove_unsupported_when_run(error, model_type, fields, cause):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    transformers.AutoModel.from_config(config).save_pretrained("other")
    assert cause in error("other")


def test_incomplete_models(error, tiny):
    encoder, tokenizer = tiny("bert")
    encoder.bert.save_pretrained("base")
    assert "tokenizer" in error("base")
    tokenizer.save_pretrained("base")
    assert "as a language model" in error("base", "--ablate", "0.0")

    assert "not a model folder" in error("model/model.safetensors")
    assert "No such file or folder" in error("./absent")
    weights = Path("model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:5000])
    assert "cannot load model" in error("model")
    weights.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "Git LFS pointer" in error("model")
