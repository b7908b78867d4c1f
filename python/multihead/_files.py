"""Errors about users' files and model names, worded once for the command and the Python calls."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WEIGHT_SUFFIXES = (".safetensors", ".npz", ".pt", ".pth", ".bin", ".ckpt")


def check_content(path: Path, may_be_html: bool = False) -> None:
    """Refuses a file that only stands where the real one should be."""
    if not path.is_file():
        return  # opening it names the cause, and a pipe must not be read twice
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError(f"{path} is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")
    if not may_be_html and start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ValueError(f"{path} is a web page, not the file itself: download the raw file")


@contextmanager
def reading(path: Path, expected: str, may_be_html: bool = False) -> Iterator[None]:
    """Turns whatever a file library raises into one error that names the file."""
    check_content(path, may_be_html)
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"{path} is damaged or is not {expected}: {first_line(error)}") from error


def read_text(path: str | os.PathLike[str]) -> str:
    with reading(Path(path), "UTF-8 text", may_be_html=True):
        text = Path(path).read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds NUL bytes, as UTF-16 does")
    return text


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """False for a path that exists. A mistyped path is an error, and is not sent to the hub."""
    if os.path.exists(name):
        return False
    if (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)
        and not name.endswith((*WEIGHT_SUFFIXES, ".json", ".npy"))
    ):
        return True
    raise FileNotFoundError(errno.ENOENT, "No such file or folder", os.fspath(name))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
