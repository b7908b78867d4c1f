"""`multihead heads`: what each head of a trained model does."""

import argparse
import json
import sys
from pathlib import Path

from .._files import is_hub_name, read_text
from .files import check_outputs, whole_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a causal or encoder text model: a Hugging Face name or a folder (default: GPT-2)",
    )
    add("--text", action="append", default=[], help="score this text, not the built-in probes")
    add("--file", action="append", default=[], type=Path, help="the same for a UTF-8 file")
    add("--conllu", type=Path, metavar="FILE", help="score every relation of this treebank")
    add(
        "--held-out",
        type=Path,
        metavar="FILE",
        help="pick the heads on --conllu, and score them on this treebank",
    )
    add(
        "--ablate",
        action="append",
        default=[],
        metavar="L.H",
        help="the change in loss without this head, or without several, as in 5.1,6.9; "
        "repeat the option for more trials",
    )
    add(
        "--window",
        type=int,
        metavar="N",
        help="a longer text runs in windows of N tokens (default: the context, up to 4096)",
    )
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--html", type=Path, metavar="FILE", help="write an interactive page that works offline")
    add("--png", type=Path, metavar="FILE", help="write a picture")
    add("--json", action="store_true", help="print every score as JSON")
    add("-q", "--quiet", action="store_true", help="show no progress")


def run(args: argparse.Namespace) -> int:
    # What needs no model is checked first, as importing transformers takes seconds.
    texts = _texts(args.text, args.file)
    treebanks = [path for path in (args.conllu, args.held_out) if path]
    check_outputs([args.html, args.png], [*args.file, *treebanks])
    for path in treebanks:
        path.stat()
    if args.model is not None:
        is_hub_name(args.model)

    import huggingface_hub
    import transformers

    from ..heads import DEFAULT_MODEL, scan

    transformers.logging.set_verbosity_error()
    huggingface_hub.logging.set_verbosity_error()
    if args.quiet or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    report = scan(
        args.model or DEFAULT_MODEL,
        text=texts or None,
        conllu=args.conllu,
        held_out=args.held_out,
        ablate=args.ablate,
        window=args.window,
        dtype=args.dtype,
        draw=args.html is not None,
        progress=not args.quiet,
    )

    if args.html:
        with whole_file(args.html) as file:
            file.write(report.to_html().encode())
    if args.png:
        with whole_file(args.png) as file:
            report.to_figure().savefig(file, format="png")
    print(json.dumps(report.to_dict(), indent=1) if args.json else report)
    return 0


def _texts(typed: list[str], files: list[Path]) -> dict[str, str]:
    """The texts by title. A title does not tell the readers of a report where a file lies."""
    titled = [("the text", text) for text in typed] + [(f.name, read_text(f)) for f in files]
    if len(dict(titled)) < len(titled):
        titled = [(f"{title} ({number})", text) for number, (title, text) in enumerate(titled, 1)]
    return {title: text.rstrip() for title, text in titled}  # editors add newlines
