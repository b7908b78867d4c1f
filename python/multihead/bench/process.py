"""The contenders' processes, frozen between requests so that no idle thread pool can spin."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self


class Contender(NamedTuple):
    module: str  # in the contenders package
    needs: tuple[str, ...] = ()
    uses_openmp: bool = True


INTERFACES = {
    "c": Contender(""),
    "numpy": Contender("ours_numpy"),
    "torch": Contender("ours_torch", ("torch",)),
}
PEERS = {
    "pytorch": Contender("pytorch", ("torch",)),
    "flex": Contender("flex", ("torch",)),
    "onnxruntime": Contender("onnx_runtime", ("onnxruntime", "onnx"), uses_openmp=False),
    "openvino": Contender("open_vino", ("openvino",), uses_openmp=False),
}
CONTENDERS = PEERS | INTERFACES

# The other thread pools pin themselves. Two spinning threads woken on one core would take turns.
PINNED_OPENMP = {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}


def allowed_cpus() -> list[int]:
    """Empty on a system that cannot pin threads."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def missing_packages(contender: str) -> list[str]:
    return [package for package in CONTENDERS[contender].needs if not find_spec(package)]


class Crashed(Exception):
    """The process ended without an answer. The next request starts another."""


class Process:
    def __init__(self, command: list[str], folder: Path, environment: dict[str, str]) -> None:
        self._command, self._folder, self._environment = command, folder, environment
        self._process: subprocess.Popen[str] | None = None
        self.version = ""

    def ask(self, request: str) -> dict[str, Any]:
        process = self._process or self._start()
        assert process.stdin
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # reading the answer then finds out why
            os.write(process.stdin.fileno(), f"{request}\n".encode())
        answer = self._read(process)
        process.send_signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
            process.communicate()

    def _start(self) -> subprocess.Popen[str]:
        # Should we be killed, the kernel hangs up on a stopped process that has its own group.
        with (self._folder / "errors.txt").open("a") as errors:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                cwd=self._folder,
                env=self._environment,
                text=True,
                process_group=0,
            )
        self.version = self._read(self._process)["version"]
        return self._process

    def _read(self, process: subprocess.Popen[str]) -> dict[str, Any]:
        assert process.stdout
        if line := process.stdout.readline():
            return json.loads(line)
        status = process.wait()
        self.close()
        if status < 0:
            raise Crashed(signal.strsignal(-status))
        errors = (self._folder / "errors.txt").read_text(errors="replace")
        raise Crashed(errors.strip().rpartition("\n")[2])


class Pool:
    """A process for each path of each contender, started on demand, and the folder they share."""

    def __init__(self, driver: Path | None, environment: dict[str, str]) -> None:
        self._driver = driver and driver.resolve()
        search_path = os.pathsep.join(map(os.path.abspath, sys.path))  # workers run elsewhere
        self._environment = os.environ | environment | {"PYTHONPATH": search_path}
        self._temporary = TemporaryDirectory(prefix="multihead-bench-")
        self._processes: dict[tuple[str, int], Process] = {}
        self.folder = Path(self._temporary.name)

    def process(self, contender: str, path: int) -> Process:
        if (contender, path) not in self._processes:
            module, _, uses_openmp = CONTENDERS[contender]
            worker = [sys.executable, "-m", f"{__package__}.worker", module]
            command = worker if module else [str(self._driver), "serve"]
            environment = (PINNED_OPENMP if uses_openmp else {}) | self._environment
            self._processes[contender, path] = Process(command, self.folder, environment)
        return self._processes[contender, path]

    def peak_flops(self, dtype: str, threads: int) -> float:
        """Measured in a worker of its own, for its threads are pinned and then stopped."""
        return self.process("numpy", -1).ask(f"peak {dtype} {threads}")["flops"]

    @property
    def versions(self) -> dict[str, str]:
        return {name: p.version for (name, path), p in self._processes.items() if path == 0}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            process.close()
        self._temporary.cleanup()
