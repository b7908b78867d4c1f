"""A checkpoint as named arrays, whichever files hold them. Only what is asked for is read."""

import json
import os
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._files import WEIGHT_SUFFIXES, first_line, is_hub_name, read_text, reading

Location: TypeAlias = str | os.PathLike[str]
Readers: TypeAlias = dict[str, Callable[[], NDArray[Any]]]

_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Checkpoint:
    """A weights file, an index of shards, a folder or a model on the Hugging Face hub."""

    def __init__(self, location: Location, config: Location | None = None) -> None:
        self.name = os.fspath(location)
        self.files: list[Path] = []
        self._location = location
        weights = self._find_weights()
        self.files.append(weights)
        self._readers = self._open_index(weights) if weights.suffix == ".json" else _open(weights)

        config_file = _fetch(location, "config.json") if config is None else _find_config(config)
        self.config: dict[str, Any] = _read_json(config_file) if config_file else {}
        self.files += filter(None, [config_file])

    @property
    def tensor_names(self) -> list[str]:
        return list(self._readers)

    def read(self, name: str) -> NDArray[Any]:
        if name not in self._readers:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        return self._readers[name]()

    def _find_weights(self) -> Path:
        path = Path(self._location)
        if path.is_file():
            return path
        for name in _USUAL_NAMES:
            if found := _fetch(self._location, name):
                return found
        # A leading dot marks such litter as macOS's "._model.safetensors".
        others = sorted(file for file in path.glob("[!.]*") if file.suffix in WEIGHT_SUFFIXES)
        if len(others) == 1:
            return others[0]
        if others:
            names = ", ".join(file.name for file in others[:4])
            raise ValueError(
                f"{self.name} has several weights files ({names}) and no {_USUAL_NAMES[1]}: "
                "name one of them"
            )
        raise ValueError(f"{self.name} has no weights: none of {', '.join(_USUAL_NAMES)}")

    def _open_index(self, index: Path) -> Readers:
        shards = _read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise ValueError(f"{index} is not an index of shards: it has no valid weight_map")

        @cache
        def open_shard(shard: str) -> Readers:
            path = _fetch(self._location, shard)
            if path is None:
                raise ValueError(f"{self.name} lacks the shard {shard}, which its index names")
            self.files.append(path)
            return _open(path)

        def read(name: str) -> NDArray[Any]:
            readers = open_shard(shards[name])
            if name not in readers:
                raise ValueError(f"{shards[name]} lacks {name}, which the index places there")
            return readers[name]()

        return {name: partial(read, name) for name in shards}


def _fetch(location: Location, name: str) -> Path | None:
    """The file `name` of a hub model, of a folder or beside a file, if there is one."""
    if not is_hub_name(location):
        path = Path(location)
        path = (path if path.is_dir() else path.parent) / name
        return path if path.exists() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(os.fspath(location), name))
    except errors.LocalEntryNotFoundError as error:
        if name in _USUAL_NAMES[:-1]:
            return None  # offline, the cache may hold the weights under a later name
        raise ValueError(
            f"{location} is no file or folder here, and the Hugging Face hub did not give it: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.GatedRepoError as error:
        raise ValueError(f"{location} is gated: accept its terms, then `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise ValueError(f"{location} is no file, folder or public Hugging Face model") from error


def _find_config(location: Location) -> Path:
    found = Path(location) if os.path.isfile(location) else _fetch(location, "config.json")
    if found is None:
        raise ValueError(f"{location} has no config.json")
    return found


def _read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    with reading(path, "a JSON object"):
        return {**json.loads(text)}


def _open(path: Path) -> Readers:
    if path.suffix == ".npz":
        return _open_npz(path)
    with path.open("rb") as file:
        starts_like_safetensors = file.read(9)[8:] == b"{"
    if starts_like_safetensors or path.suffix not in (*WEIGHT_SUFFIXES[2:], ".pkl", ".tar"):
        return _open_safetensors(path)
    return _open_torch(path)


def _open_npz(path: Path) -> Readers:
    def read(name: str) -> NDArray[Any]:
        with reading(path, "an .npz archive"), np.load(path) as archive:
            array = archive[name]
        if array.dtype.kind != "f":
            raise _not_float(name, array.dtype)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    with reading(path, "an .npz archive"), np.load(path) as archive:
        return {name: partial(read, name) for name in archive}


def _open_safetensors(path: Path) -> Readers:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    from safetensors import safe_open

    with reading(path, "a safetensors file"):
        file = safe_open(path, "numpy")

    def read(name: str) -> NDArray[Any]:
        if (dtype := file.get_slice(name).get_dtype()) not in ("F32", "BF16", "F16", "F64"):
            raise _not_float(name, dtype)
        return file.get_tensor(name)

    return {name: partial(read, name) for name in file.keys()}  # noqa: SIM118 (it is no dict)


def _open_torch(path: Path) -> Readers:
    with reading(path, "a state dict written by torch.save"), warnings.catch_warnings():
        try:
            import torch
        except ModuleNotFoundError as error:
            raise ImportError(f"reading {path} needs PyTorch: pip install torch") from error

        warnings.simplefilter("ignore")
        if not zipfile.is_zipfile(path):
            raise ValueError("it is cut short, or has the format from before PyTorch 1.6")
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                "it holds more than tensors, and loading that could run code; "
                "save `model.state_dict()` instead"
            ) from error

    def read(name: str, tensor: torch.Tensor) -> NDArray[Any]:
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise _not_float(name, tensor.dtype)
        return (tensor.float() if tensor.itemsize == 2 else tensor).numpy(force=True)

    return {
        name: partial(read, name, leaf) for name, leaf in _leaves(saved) if torch.is_tensor(leaf)
    }


def _leaves(saved: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Training code nests the state dict, as in {"model": ..., "optimizer": ...}."""
    if isinstance(saved, Mapping):
        for key, value in saved.items():
            yield from _leaves(value, f"{name}.{key}" if name else str(key))
    else:
        yield name, saved


def _not_float(name: str, dtype: object) -> ValueError:
    return ValueError(f"{name} has the dtype {dtype}; quantized weights are not supported")
