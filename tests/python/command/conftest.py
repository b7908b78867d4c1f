import numpy as np
import pytest
import torch

from multihead.cli import main


class Run:
    """`multihead run` in this process, in an empty folder. Keywords are arrays for its options."""

    def __init__(self, capsys):
        self.capsys = capsys

    def status(self, *words, **arrays):
        for name, array in arrays.items():
            np.save(f"{name}.npy", array)
            words += (f"--{name.replace('_', '-')}", f"{name}.npy")
        self.capsys.readouterr()
        return main(["run", "-o", "y.npy", *map(str, words)])

    def __call__(self, *words, **arrays):
        assert self.status(*words, **arrays) == 0, self.capsys.readouterr().err
        return np.load("y.npy")

    def error(self, *words, **arrays):
        """The one line of a failure, which must leave an earlier output as it was."""
        np.save("y.npy", [7])
        assert self.status(*words, **arrays) == 1
        assert np.load("y.npy").tolist() == [7]
        (line,) = self.capsys.readouterr().err.splitlines()
        return line


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Run(capsys)


@pytest.fixture
def attention_traffic():
    """Runs a transformers model, and gives the input and output of each layer's attention."""

    def record(model, **inputs):
        seen = {"first": [], "last": []}
        ends = {
            "first": ("attn.c_attn", "self.query", "q_lin", "q_proj"),
            "last": ("attn.c_proj", "attention.output.dense", "out_lin", "o_proj"),
        }
        hooks = [
            module.register_forward_hook(
                lambda _, args, out, end=end: seen[end].append((args[0].numpy(), out.numpy()))
            )
            for name, module in model.named_modules()
            for end, names in ends.items()
            if name.endswith(names)
        ]
        with torch.no_grad():
            model.eval()(**inputs)
        for hook in hooks:
            hook.remove()
        assert len(seen["first"]) == model.config.num_hidden_layers
        return [(x, y) for (x, _), (_, y) in zip(seen["first"], seen["last"], strict=True)]

    return record
