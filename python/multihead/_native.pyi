from typing import Any

from numpy.typing import DTypeLike

__version__: str

class CacheFullError(ValueError): ...

def attention(q: Any, k: Any, v: Any, out: Any, options: dict[str, Any], /) -> Any: ...
def get_isa() -> str: ...  # the kernel set in use
def set_isa(name: str | None, /) -> None: ...  # None restores the default
def available_isas() -> tuple[str, ...]: ...  # best first
def measure_peak(dtype: DTypeLike = ..., /) -> float: ...  # FLOP/s; also takes "bfloat16"
def set_num_threads(threads: int | None, /) -> None: ...  # None or 0 restores the default
def get_num_threads() -> int: ...
def release_memory() -> None: ...
