"""What is measured: the listed workloads, and how much work each holds."""

import csv
import re
from dataclasses import dataclass, fields
from importlib.resources import files
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

DTYPE_BYTES = {"f32": 4, "bf16": 2, "f16": 2}
SOFTCAP = 5.0

_SHAPE = re.compile(
    r"(forward|backward|layer|layer-backward|step)(,[1-9]\d*){6}"
    r"(,(none|causal|lengths|padding|dense-causal|random|bias|(local|window|documents)-[1-9]\d*)"
    r"(,0(\.\d+)?(,(heads|tokens)-first(,(plain|softcap|alibi|sinks))?)?)?)?"
)

# A backward pass does five matrix products where the forward does two.
CORE_TRAINING_COST = 3.5
PROJECTION_TRAINING_COST = 3


@dataclass(frozen=True)
class Case:
    """One problem, in one dtype, on a number of threads.

    op: `forward` is the core and `layer` the bias-free layer of width heads * head_dim.
        `backward` and `layer-backward` are forward plus backward. `step` is the layer on the
        last q_len of kv_len tokens, with the others in a cache.
    mask: `none`, or one of the options `causal`, `local-N` (causal, N keys) and `lengths` (spread
        evenly from a quarter to all of the keys). The others are arrays: `padding` (as
        `lengths`), `dense-causal`, `window-N` (as `local-N`), `documents-N` (causal within N
        equal parts), `random` (half visible) and `bias` (a float for every head and pair).
    layout: the order of q, k and v in memory, `heads-first` or `tokens-first`.
    option: `plain`, `softcap`, `alibi` or `sinks`.
    """

    op: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    mask: str = "none"
    dropout: float = 0.0
    layout: str = "heads-first"
    option: str = "plain"
    name: str = ""
    family: str = ""
    dtype: str = "f32"
    threads: int = 1

    @classmethod
    def parse(cls, shape: str, **others: Any) -> "Case":
        """The inverse of `shape`. Fields from `mask` on may be left out."""
        if not _SHAPE.fullmatch(shape):
            raise ValueError(f"{shape!r} is not a shape such as forward,1,12,12,99,99,64,causal")
        types: list[Any] = [field.type for field in fields(cls)]
        values = (convert(text) for convert, text in zip(types, shape.split(","), strict=False))
        return cls(*values, **others)

    def __post_init__(self) -> None:
        problems = {
            "heads is not a multiple of kv_heads": self.heads % self.kv_heads,
            "a layer needs q_len = kv_len": "layer" in self.op and self.q_len != self.kv_len,
            "q_len is more than kv_len": self.q_len > self.kv_len and self.is_causal,
            "a step needs the mask causal": self.op == "step" and self.mask != "causal",
            "options are for the core only": self.is_layer and self.option != "plain",
            "dropout is for training only": self.dropout and not self.is_training,
            "sinks are for forward only": self.is_training and self.option == "sinks",
            "alibi cannot go with lengths": self.option == "alibi" and self.mask == "lengths",
        }
        for problem, found in problems.items():
            if found:
                raise ValueError(f"{self.shape}: {problem}")

    @property
    def shape(self) -> str:
        """The problem in one word, which the C driver also takes."""
        sizes = f"{self.batch},{self.heads},{self.kv_heads},{self.q_len},{self.kv_len}"
        rest = f"{self.head_dim},{self.mask},{self.dropout:g},{self.layout},{self.option}"
        return f"{self.op},{sizes},{rest}"

    @property
    def is_layer(self) -> bool:
        return self.op not in ("forward", "backward")

    @property
    def is_training(self) -> bool:
        return self.op.endswith("backward")

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def mask_kind(self) -> str:
        return self.mask.rstrip("-0123456789")

    @property
    def mask_size(self) -> int:
        return int(self.mask.rpartition("-")[2])

    @property
    def is_causal(self) -> bool:
        return self.mask_kind in ("causal", "local", "dense-causal", "window", "documents")

    @property
    def has_mask_array(self) -> bool:
        return self.mask_kind not in ("none", "causal", "local", "lengths")

    @property
    def positions(self) -> Array:
        """The key position of each query: the last query meets the last key."""
        return np.arange(self.kv_len - self.q_len, self.kv_len)

    @property
    def lengths(self) -> Array:
        shortest = max(self.kv_len // 4, 1)
        return shortest + (self.kv_len - shortest) * np.arange(self.batch) // max(self.batch - 1, 1)

    @property
    def slopes(self) -> Array:
        return np.exp2(-8 * np.arange(1, self.heads + 1) / self.heads).astype(np.float32)

    def visible_keys(self, positions: Array) -> tuple[Array, Array]:
        """The first visible key and the one past the last, each (batch or 1, queries or 1)."""
        first, end = np.zeros((1, 1), np.int64), positions[None] + 1
        match self.mask_kind:
            case "causal" | "dense-causal":
                return first, end
            case "local" | "window":
                return np.maximum(end - self.mask_size, 0), end
            case "documents":
                document = (end - 1) * self.mask_size // self.kv_len
                return -(-document * self.kv_len // self.mask_size), end
            case "lengths" | "padding":
                return first, self.lengths[:, None]
        return first, first + self.kv_len

    @property
    def weight_count(self) -> int:
        return self.is_layer * 2 * self.width * (self.width + self.kv_heads * self.head_dim)

    @property
    def flops(self) -> float:
        """The arithmetic of the visible pairs and of the projections, less padding's k and v."""
        first, end = self.visible_keys(self.positions)
        tokens = self.batch * self.q_len
        pairs = float((end - first).mean()) * tokens * (0.5 if self.mask == "random" else 1)
        core, projections = 4 * pairs * self.width, 2 * self.weight_count * tokens
        if "layer" in self.op and self.mask in ("lengths", "padding"):
            padding = tokens - int(self.lengths.sum())
            projections -= 4 * self.width * self.kv_heads * self.head_dim * padding
        if self.is_training:
            return CORE_TRAINING_COST * core + PROJECTION_TRAINING_COST * projections
        return core + projections

    @property
    def bytes_to_read(self) -> int:
        """Keys, values and weights: what bounds decoding."""
        cache = 2 * self.batch * self.kv_heads * self.kv_len * self.head_dim
        return (cache + self.weight_count) * DTYPE_BYTES[self.dtype]


def workloads() -> list[Case]:
    _, *rows = csv.reader(files(__package__).joinpath("workloads.csv").read_text().splitlines())
    return [Case.parse(",".join(shape), name=name, family=family) for name, family, *shape in rows]
