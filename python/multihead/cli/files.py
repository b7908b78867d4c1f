"""The files that the command reads and writes."""

import errno
import os
import shutil
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .._files import reading
from .signals import handled_by


def read_array(path: Path) -> NDArray[Any]:
    """The array in a .npy file, in this machine's byte order."""
    with reading(path, "a .npy file written by numpy.save"), path.open("rb") as file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuses, before any long work, an output that cannot be written or would destroy a file."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        target = path.resolve()
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, "is a folder; name a file", str(path))
        if _is_stream(path):
            continue
        if target in taken:
            raise ValueError(f"{path} is named twice; writing it would overwrite the other use")
        if not target.parent.is_dir():
            raise FileNotFoundError(errno.ENOENT, "its folder does not exist", str(path))
        if not os.access(target.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "its folder is not writable", str(path))
        taken.add(target)


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` only once it is completely written."""
    if _is_stream(Path(path)):
        with open(path, "wb") as stream:
            yield stream
        return

    target = Path(path).resolve()
    partial = target.with_name(f".multihead-{os.urandom(8).hex()}.partial")

    def remove_and_stop(number: int, _frame: object) -> None:
        partial.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with handled_by(remove_and_stop, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        try:
            with partial.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, partial)
                yield file
            partial.replace(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
        finally:
            partial.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    """A device or pipe, such as /dev/stdout, which must be written to and not replaced."""
    return path.exists() and not path.is_file()
