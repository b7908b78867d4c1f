"""Times the CUDA back end beside each of PyTorch's fused ones, after checking every result.

Times are wall-clock over a queue of calls, so they include each side's work on the host.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.benchmark import Timer

from multihead.bench.cases import Case
from multihead.bench.check import TOLERANCE
from multihead.bench.data import input_shapes, visible_pairs
from multihead.torch import cuda

Inputs = dict[str, Tensor]
Attend = Callable[[Case, Inputs], Tensor]

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
SIZES = ("4,32,32,4096,4096,64", "4,16,16,4096,4096,128", "4,8,8,4096,4096,256")
MASKS = ("padding", "window-256", "documents-8", "bias")
SHAPES = [
    *(
        f"{op},{sizes},{mask}"
        for op in ("forward", "backward")
        for sizes in SIZES
        for mask in ("none", "causal", *(MASKS if sizes.endswith("128") else ()))
    ),
    "forward,1,32,8,8192,8192,128,causal",
    "forward,1,32,8,1,32768,128,none",
    "forward,64,32,8,1,4096,128,none",
]


def make_inputs(case: Case, device: str) -> Inputs:
    """In training, a bias is trained too."""
    torch.manual_seed(0)
    shapes = input_shapes(case)
    if case.mask == "bias":
        shapes["mask"] = (1, case.heads, case.q_len, case.kv_len)
    inputs = {
        name: torch.randn(shape, dtype=DTYPES[case.dtype], device=device).requires_grad_(
            case.is_training and name != "d_out"
        )
        for name, shape in shapes.items()
    }
    if case.mask not in ("none", "causal", "bias"):
        inputs["mask"] = torch.from_numpy(visible_pairs(case, case.positions)).to(device)
    return inputs


def ours(case: Case, x: Inputs) -> Tensor:
    return cuda.attention(
        x["q"], x["k"], x["v"], mask=x.get("mask"), causal=case.mask == "causal", q_offset=0
    )


def pytorch(case: Case, x: Inputs) -> Tensor:
    q, k, v, causal = x["q"], x["k"], x["v"], case.mask == "causal"
    return scaled_dot_product_attention(
        q, k, v, x.get("mask"), is_causal=causal, enable_gqa=case.heads > case.kv_heads
    )


def results(case: Case, inputs: Inputs, attend: Attend) -> Inputs:
    """The output and, in training, the gradients under the names of their inputs."""
    out = attend(case, inputs)
    trained = {name: x for name, x in inputs.items() if x.requires_grad}
    gradients = torch.autograd.grad(out, [*trained.values()], inputs["d_out"]) if trained else ()
    return {"out": out.detach(), **dict(zip(trained, gradients, strict=True))}


def last_kv_head(case: Case, tensors: Inputs) -> Inputs:
    return {name: x[:, -max(x.shape[1] // case.kv_heads, 1) :] for name, x in tensors.items()}


def expected_results(case: Case, inputs: Inputs) -> Inputs:
    """The formula in f64, for one KV head: it needs the whole L x L matrix."""
    sample = {
        name: x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        for name, x in last_kv_head(case, inputs).items()
    }
    with sdpa_kernel(SDPBackend.MATH):
        return results(case, sample, pytorch)


def measure(case: Case, inputs: Inputs, attend: Attend, expected: Inputs, seconds: float) -> float:
    for name, got in last_kv_head(case, results(case, inputs, attend)).items():
        error = float((got - expected[name]).norm() / expected[name].norm())
        if not error <= TOLERANCE[case.dtype]:
            raise ArithmeticError(f"{case.shape}: {name} has a relative error of {error:.2g}")
    timer = Timer("run()", globals={"run": lambda: results(case, inputs, attend)})
    return timer.blocked_autorange(min_run_time=seconds).median


def compare(case: Case, device: str, seconds: float) -> list[str]:
    """One row of the table. A wrong result of ours ends the run."""
    inputs = make_inputs(case, device)
    expected = expected_results(case, inputs)
    own = measure(case, inputs, ours, expected, seconds)
    cells, times = [], []
    for name, backend in PEERS.items():
        try:
            # The warnings say why a back end declines.
            with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):
                times.append(measure(case, inputs, pytorch, expected, seconds))
            cells.append(f"{times[-1] * 1e3:.3f}")
        except ArithmeticError as error:
            print(f"{name}: {error}", file=sys.stderr)
            cells.append("wrong")
        except RuntimeError:
            cells.append("declines")
    ratio = f"{min(times) / own:.2f}" if times else "-"
    shape = case.shape.rsplit(",", 3)[0]
    return [shape, f"{own * 1e3:.3f}", f"{case.flops / own / 1e12:.1f}", *cells, ratio]


def parse_case(shape: str) -> Case:
    case = Case.parse(shape)
    masks = ("none", "causal", "bias", "padding", "dense-causal", "window", "documents")
    if case.is_layer or case.mask_kind not in masks or shape.count(",") > 7:
        raise argparse.ArgumentTypeError(f"only the core is timed, with a mask out of {masks}")
    return case


def main(arguments: Sequence[str] | None = None, device: str = "cuda") -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, help=f"such as {SHAPES[0]}")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each time in the table")
    options = parser.parse_args(arguments)

    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{name}, PyTorch {torch.__version__}, {options.dtype}, milliseconds\n")
    header = ["case", "multihead", "TFLOP/s", *PEERS, "best peer / ours"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for case in options.cases or map(parse_case, SHAPES):
        row = compare(replace(case, dtype=options.dtype), device, options.seconds)
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
