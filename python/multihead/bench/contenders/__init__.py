"""The libraries that are timed. Each module runs in a process of its own, and offers

VERSION: str
def paths(case: Case, inputs: Tensors) -> Paths

A path is one way to compute the case. Building it is not timed, and may raise to decline the case.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..cases import Array, Case
from ..data import Tensors, score_bias


@dataclass(frozen=True)
class Call:
    run: Callable[[], Any]  # the timed part
    outputs: Callable[[Any], Tensors]  # names what `run` returned
    prepare: Callable[[], None] = lambda: None  # runs before each call, untimed
    widened: bool = False  # the library swapped in its float32 operators


Paths: TypeAlias = dict[str, Callable[[], Call]]


def peer_mask(case: Case, inputs: Tensors) -> tuple[bool, Array | None]:
    """A peer's causal flag where that says it all, or else a bias in the case's dtype."""
    if case.mask == "causal" and case.q_len == case.kv_len and case.option != "alibi":
        return True, None
    bias = score_bias(case, inputs)
    dtype = inputs["x" if case.is_layer else "q"].dtype
    return False, None if bias is None else bias.astype(dtype, copy=False)
