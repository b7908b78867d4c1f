"""`multihead run`: one attention layer of a checkpoint, applied to an array."""

import argparse
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import multihead

from ..checkpoints import load_layer
from .files import check_outputs, read_array, whole_file

_ARRAYS = ("input", "attention_mask", "mask", "key_input", "value_input")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a safetensors file, a PyTorch state dict, a model folder or a Hugging Face model "
        "name; without one, a built-in example runs",
    )
    add("--layer", metavar="N", help="the layer's number, from 0, or its module's name")
    add("-i", "--input", type=Path, metavar="X.npy", help="hidden states, (batch, length, width)")
    add("-o", "--output", type=Path, metavar="Y.npy", help="default: print the result")
    add(
        "--attention-mask",
        type=Path,
        metavar="M.npy",
        help="(batch, length), as a tokenizer gives it: 1 for a token and 0 for padding",
    )
    add(
        "--mask",
        type=Path,
        metavar="M.npy",
        help="broadcast to (batch, heads, queries, keys); boolean: True attends; float: added",
    )
    add("--causal", action="store_true", help="hide later tokens, as GPT-2 and Llama always do")
    add("--key-input", type=Path, metavar="K.npy", help="for cross-attention; default: the input")
    add("--value-input", type=Path, metavar="V.npy", help="default: the key input")
    add("--heads", type=int, metavar="N", help="the number of heads, if no config gives it")
    add(
        "--config",
        help="a config.json, or a folder or model name that has one; default: the one beside "
        "the weights",
    )


def run(args: argparse.Namespace) -> int:
    paths = {name: path for name in _ARRAYS if (path := getattr(args, name))}
    if args.checkpoint is None:
        if paths or args.causal or (args.layer, args.heads, args.config) != (None, None, None):
            raise ValueError("name a CHECKPOINT; the built-in example takes no option but -o")
        check_outputs([args.output], [])
        y = _run_example()
    else:
        y = _run_checkpoint(args, paths)

    if args.output:
        with whole_file(args.output) as file:
            # Given only `write`, NumPy saves in pieces, and Ctrl-C acts between them.
            np.lib.format.write_array(SimpleNamespace(write=file.write), y)
        print(f"wrote {args.output}: {y.dtype} {y.shape}", file=sys.stderr)
    elif args.checkpoint is not None:
        print(y)
    return 0


def _run_checkpoint(args: argparse.Namespace, paths: dict[str, Path]) -> NDArray[Any]:
    if "input" not in paths:
        raise ValueError("give the hidden states to run the layer on: --input x.npy")
    arrays = {name: read_array(path) for name, path in paths.items()}
    check_outputs([args.output], paths.values())
    layer = load_layer(args.checkpoint, args.layer, heads=args.heads, config=args.config)
    check_outputs([args.output], layer.files)
    y = layer(arrays.pop("input"), causal=args.causal, **arrays)
    print(layer, file=sys.stderr)
    return y


def _run_example() -> NDArray[Any]:
    layer = multihead.MultiHeadAttention(512, 8, seed=0)
    x = np.random.default_rng(0).standard_normal((2, 256, 512), np.float32)
    y: NDArray[Any] = layer(x, causal=True)
    start = time.perf_counter()
    layer(x, causal=True)
    seconds = time.perf_counter() - start
    error = np.abs(y - layer(x.astype(np.float64), causal=True)).max()

    print("A causal layer with 8 heads of size 64 and random weights")
    print(f"input    {x.dtype} {x.shape}")
    print(f"output   {y.dtype} {y.shape}, starting {np.array2string(y[0, 0, :4], precision=4)}")
    print(f"error    {error:.1e} against float64")
    print(
        f"time     {seconds * 1e3:.1f} ms on {multihead.get_isa()} kernels, "
        f"{multihead.get_num_threads()} threads"
    )
    print("\nNext: multihead run openai-community/gpt2 --layer 0 --input x.npy -o y.npy")
    return y
