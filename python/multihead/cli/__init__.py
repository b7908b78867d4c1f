"""The `multihead` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from .signals import handled_by

# Name: the module, the extra that installs what it imports, and a summary.
COMMANDS = {
    "info": ("multihead.cli.info", None, "show the CPU, the kernels and the threads in use"),
    "run": (
        "multihead.cli.run",
        "checkpoints",
        "apply one attention layer of a checkpoint to an array",
    ),
    "heads": ("multihead.cli.heads", "heads", "show what each head of a trained model does"),
    "bench": ("multihead.bench", None, "time the kernels beside other libraries"),
}

_USER_ERRORS = (ValueError, OSError, NotImplementedError, MemoryError, ImportError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    chosen = words[0] if words and words[0] in COMMANDS else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not be printable

    # Python's own handler would wait for a running C call to return.
    with handled_by(signal.SIG_DFL, signal.SIGINT):
        try:
            parser = _build_parser(chosen)
            args = parser.parse_args(words)
            if chosen is None:
                parser.print_help()
                return 0
            status: int = import_module(COMMANDS[chosen][0]).run(args)
            sys.stdout.flush()
            return status
        except BrokenPipeError:
            # The reader, such as `head`, has left. Python flushes once more at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except _USER_ERRORS as error:
            print(f"multihead {chosen}: {_describe(error, chosen)}", file=sys.stderr)
            return 1


def _build_parser(chosen: str | None) -> argparse.ArgumentParser:
    """Imports only the chosen subcommand, so that the others cost no time."""
    parser = _Parser(prog="multihead", description="Fast multi-head attention for CPUs.")
    parser.add_argument("--version", action="version", version=f"multihead {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (module, _, summary) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if name == chosen:
            import_module(module).add_arguments(subparser)
    return parser


def _describe(error: Exception, command: str | None) -> str:
    """The cause, on one line."""
    extra = COMMANDS[command][1] if command else None
    if isinstance(error, ModuleNotFoundError) and error.name and extra:
        return f"this needs the package {error.name}: pip install 'multihead[{extra}]'"
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    return " ".join(str(error).split())
