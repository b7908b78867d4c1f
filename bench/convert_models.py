"""Times whole PyTorch models with and without multihead.torch.convert.

python bench/convert_models.py            training steps and inference, short and long inputs
python bench/convert_models.py --memory   extra memory of forward and backward with dropout
"""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from multihead.torch import convert, scaled_dot_product_attention

D_MODEL, HEADS, LAYERS = 256, 8, 2
MEGABYTE = 2**20


class Case(NamedTuple):
    model: str
    batch: int
    length: int


CASES = [
    Case(model, batch, length)
    for model in ("encoder", "padded encoder", "encoder-decoder")
    for batch, length in ((1, 16), (16, 32), (2, 512), (1, 2048))
    if batch > 1 or model != "padded encoder"
]


def build(case: Case, dropout: float) -> tuple[nn.Module, dict[str, Tensor]]:
    """A model with PyTorch's usual proportions, and its inputs."""
    whole = nn.Transformer(D_MODEL, HEADS, LAYERS, LAYERS, 4 * D_MODEL, dropout, batch_first=True)
    source, target = torch.randn(2, case.batch, case.length, D_MODEL)
    if case.model == "encoder":
        return whole.encoder, {"src": source}
    if case.model == "padded encoder":
        lengths = torch.linspace(case.length / 4, case.length, case.batch)
        padding = torch.arange(case.length) >= lengths[:, None]
        return whole.encoder, {"src": source, "src_key_padding_mask": padding}
    causal = nn.Transformer.generate_square_subsequent_mask(case.length)
    return whole, {"src": source, "tgt": target, "tgt_mask": causal}


def inference(model: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    model.eval()
    return torch.inference_mode()(lambda: model(**inputs))


def training_step(model: nn.Module, inputs: dict[str, Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)
    target = torch.randn_like(inputs["src"])

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(**inputs), target).backward()
        optimizer.step()

    return step


def median_milliseconds(calls: list[Callable[[], object]], seconds: float) -> list[float]:
    """Takes turns between the calls, so that a change in the machine's speed meets them all."""
    for call in calls:
        call()
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
    return [1e3 * statistics.median(taken) for taken in times]


def compare(cases: list[Case], tasks: list[str], dropout: float, seconds: float) -> None:
    print(
        f"float32, d_model {D_MODEL}, {HEADS} heads, {LAYERS} layers a stack, dropout {dropout}, "
        f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}\n\n"
        "| Model | Batch x tokens | Task | PyTorch, ms | Converted, ms | Ratio |\n"
        "|---|---|---|---|---|---|"
    )
    for case in cases:
        original, inputs = build(case, dropout)
        models = original, convert(copy.deepcopy(original))
        outputs = [inference(model, inputs)() for model in models]
        torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
        for task in tasks:
            prepare = inference if task == "inference" else training_step
            theirs, ours = median_milliseconds([prepare(m, inputs) for m in models], seconds)
            print(
                f"| {case.model} | {case.batch} x {case.length} | {task} "
                f"| {theirs:.2f} | {ours:.2f} | {theirs / ours:.2f} |",
                flush=True,
            )


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * int(next(line for line in lines if line.startswith(field)).split()[1])


def measure_memory(length: int = 32768, heads: int = 2, dim: int = 64) -> None:
    def train(q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> tuple[Tensor, ...]:
        inputs = [x.requires_grad_() for x in (q, k, v)]
        out = scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        return out, *torch.autograd.grad(out, inputs, grad_out)

    train(*(torch.randn(1, 1, 8, dim) for _ in range(4)))  # loads autograd's code
    operands = [torch.randn(1, heads, length, dim) for _ in range(4)]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident_bytes("VmRSS")
    results = train(*operands)
    extra = resident_bytes("VmHWM") - before - sum(x.nbytes for x in results)
    print(
        f"forward and backward with dropout, {length} causal tokens, {heads} heads of {dim}: "
        f"{extra / MEGABYTE:.1f} MB beyond the tensors and their gradients"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--memory", action="store_true", help="measure memory instead (Linux)")
    parser.add_argument("--task", choices=["inference", "training"], help="default: both")
    parser.add_argument("--max-tokens", type=int, default=2048, help="skip longer inputs")
    parser.add_argument("--dropout", type=float, default=0.1, help="default: PyTorch's, 0.1")
    parser.add_argument("--seconds", type=float, default=1.0, help="least time for each row")
    args = parser.parse_args()
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", message=".*nested tensors")
    if args.memory:
        measure_memory()
    else:
        cases = [case for case in CASES if case.length <= args.max_tokens]
        tasks = [args.task] if args.task else ["inference", "training"]
        compare(cases, tasks, args.dropout, args.seconds)


if __name__ == "__main__":
    main()
